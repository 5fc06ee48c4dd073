import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application

from agentdebug import memory

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "agentdebug.settings")
application = get_wsgi_application()
memory.tune()

if settings.EMBEDDED_WORKER:
    from agentdebug.celery import start_embedded_worker
    from agentdebug.runs.clock import start_clock

    start_embedded_worker()
    start_clock()
