import gc
import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "agentdebug.settings")
application = get_wsgi_application()
# Decoding a thread makes many short-lived objects and no cycles. By default, collecting takes a fifth of a page's time.
gc.freeze()
gc.set_threshold(20_000)

if settings.EMBEDDED_WORKER:
    from agentdebug.celery import start_embedded_worker
    from agentdebug.runs.clock import start_clock

    start_embedded_worker()
    start_clock()
