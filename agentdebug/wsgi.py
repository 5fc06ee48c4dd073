import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application

from agentdebug.core import gc_tuning

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "agentdebug.settings")
application = get_wsgi_application()
gc_tuning.tune()

embedded_worker = None
if settings.EMBEDDED_WORKER:
    from agentdebug.runs.worker import WorkerProcess

    embedded_worker = WorkerProcess()
    embedded_worker.start()
