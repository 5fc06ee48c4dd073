"""Waitress, alone on its port or as one of several processes that share it."""

import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import TcpWSGIServer
from waitress.task import WSGITask

from agentdebug.cli import stopping

_PAGE_SECONDS = 0.04  # what takes longer is probably waiting, and leaves the interpreter free
_LOOK_SECONDS = 0.005


class _ClosingTask(WSGITask):
    request: Any

    def build_response_header(self) -> bytes:
        self.request.headers["CONNECTION"] = "close"
        return super().build_response_header()


class _OneRequest(HTTPChannel):
    """A connection that was kept open would tie its next request to this process, however busy."""

    task_class = _ClosingTask


class _SharingServer(TcpWSGIServer):
    """Python runs on one core, so a process that has just begun a request leaves the next to the others."""

    channel_class = _OneRequest
    active_channels: Any
    _map: Any
    _newest: HTTPChannel | None = None
    _taken_at = 0.0

    def handle_accept(self) -> None:
        before = len(self.active_channels)
        super().handle_accept()
        if len(self.active_channels) > before:
            self._newest, self._taken_at = next(reversed(self.active_channels.values())), time.monotonic()

    def _busy(self) -> bool:
        return bool(self._newest and self._newest.connected and time.monotonic() < self._taken_at + _PAGE_SECONDS)

    def readable(self) -> bool:
        return super().readable() and not self._busy()

    def run(self) -> None:
        while True:
            wasyncore.poll2(_LOOK_SECONDS if self._busy() else self.adj.asyncore_loop_timeout, self._map)


def start(listener: socket.socket, *, shared: bool = False) -> list[Callable[[float], None]]:
    """Serves in the background, and gives what drains it."""
    # A page must not wait long for the interpreter while the index is being built beside it.
    sys.setswitchinterval(0.001)
    from agentdebug.wsgi import application, embedded_worker

    kind: Any = _SharingServer if shared else TcpWSGIServer
    server = kind(
        application,
        _sock=listener,
        bind_socket=False,
        sockinfo=(listener.family, listener.type, listener.proto, listener.getsockname()),
        threads=8,
        ident="agentdebug",
        connection_limit=500,
        asyncore_use_poll=True,
        clear_untrusted_proxy_headers=False,  # our own middleware decides whom to believe
    )
    threading.Thread(target=server.run, name="serving", daemon=True).start()
    return [partial(stopping.drain_requests, server), *([embedded_worker.drain] if embedded_worker else [])]
