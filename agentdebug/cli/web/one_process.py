"""Serves the dashboard from the command's own process, with waitress."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.conf import settings
from django.core.signals import request_finished
from waitress.server import create_server

from agentdebug.cli import shutdown
from agentdebug.core import priority

THREADS = 8
_QUIET_SECONDS = 0.25  # for a request that is still arriving, and an answer that is still leaving


class _Traffic:
    """Wraps the application, and knows whether any request is being answered."""

    def __init__(self, application: WSGIApplication) -> None:
        self._application = application
        self._busy_threads: set[int] = set()
        self._last_answer = 0.0
        request_finished.connect(self._finished)  # unlike a return, it waits for the end of a download

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        self._busy_threads.add(threading.get_ident())
        environ.pop("wsgi.file_wrapper", None)  # or another thread would finish a request for a file
        return self._application(environ, start_response)

    def _finished(self, **_: Any) -> None:
        self._last_answer = time.monotonic()
        self._busy_threads.discard(threading.get_ident())

    def wait_until_quiet(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._last_answer = time.monotonic()
        while (now := time.monotonic()) < deadline and (self._busy_threads or now < self._last_answer + _QUIET_SECONDS):
            time.sleep(0.02)


def serve(listener: socket.socket, drain_seconds: int, announce: Callable[[], None]) -> NoReturn:
    """Answers requests until the process is asked to stop. Without a broker, it runs the worker too."""
    from agentdebug.runs.worker import embedded_worker
    from agentdebug.wsgi import application

    priority.switch_often()
    stop, traffic, worker = shutdown.Stop(), _Traffic(application), embedded_worker()
    server = create_server(
        traffic,
        sockets=[listener],
        threads=THREADS,
        ident="agentdebug",
        connection_limit=500,
        # Past these two, waitress would move a body to a temporary file, and it may hold an encrypted thread's values.
        # A connection still keeps only one request, and one reply or the 16 MB by which a download may run ahead.
        inbuf_overflow=sys.maxsize,
        outbuf_overflow=sys.maxsize,
        max_request_body_size=settings.DATA_UPLOAD_MAX_MEMORY_SIZE + 1,  # the least that it refuses
        asyncore_use_poll=True,
        clear_untrusted_proxy_headers=False,  # our own middleware decides whom to believe
    )
    threading.Thread(target=server.run, name="serving", daemon=True).start()
    announce()
    stop.wait(drain_seconds, partial(_drain, listener, traffic), *([worker.drain] if worker else []))


def _drain(listener: socket.socket, traffic: _Traffic, seconds: float) -> None:
    # Waitress cannot close its port and go on answering, so we swap in a socket that nobody calls.
    with listener.dup() as port, socket.create_server(("127.0.0.1", 0)) as uncalled, suppress(OSError):
        uncalled.setblocking(False)
        os.dup2(uncalled.fileno(), listener.fileno(), inheritable=False)
        port.shutdown(socket.SHUT_RDWR)  # Linux keeps a closed port open for as long as a thread polls it
    traffic.wait_until_quiet(seconds)
