"""The WSGI application, for `agentdebug serve` and for any other WSGI server."""

import io
import os
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from django.conf import settings
from django.core.wsgi import get_wsgi_application

from agentdebug.core import gc_tuning

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "agentdebug.settings")
_django = get_wsgi_application()
gc_tuning.tune()


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    from agentdebug.runs.worker import embedded_worker

    embedded_worker()  # not on import: a server may fork after that, and threads do not follow
    if "chunked" in environ.get("HTTP_TRANSFER_ENCODING", "").lower() and environ.get("wsgi.input_terminated"):
        # Django takes a body without a length for an empty one, and gunicorn gives a chunked body no length.
        body = environ["wsgi.input"].read(settings.DATA_UPLOAD_MAX_MEMORY_SIZE + 1)
        environ.update({"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))})
    return _django(environ, start_response)
