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

from agentdebug.cli import shutdown

THREADS = 8
_PAGE_SECONDS = 0.04  # what takes longer is probably waiting, and leaves the interpreter free
_ARRIVAL_SECONDS = 0.005  # a connection that is silent for longer was opened in advance
_TICK_SECONDS = 0.001  # poll counts in whole ones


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
    _newest: Any = None
    _resting_until = 0.0

    def handle_accept(self) -> None:
        before = len(self.active_channels)
        super().handle_accept()
        if len(self.active_channels) > before:
            self._newest, self._resting_until = None, time.monotonic() + _ARRIVAL_SECONDS

    def add_task(self, task: Any) -> None:
        self._newest, self._resting_until = task, time.monotonic() + _PAGE_SECONDS
        super().add_task(task)

    def _rest(self) -> float:
        """For how many seconds it takes no connection. The end of a request wakes the loop sooner."""
        if sum(bool(channel.requests) for channel in self.active_channels.values()) >= self.adj.threads:
            return _PAGE_SECONDS
        if self._newest and not self._newest.requests:
            return 0
        return max(0, self._resting_until - time.monotonic())

    def readable(self) -> bool:
        return super().readable() and not self._rest()

    def run(self) -> None:
        while True:
            rest = self._rest()
            wasyncore.poll2(max(rest, _TICK_SECONDS) if rest else self.adj.asyncore_loop_timeout, self._map)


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
        threads=THREADS,
        ident="agentdebug",
        connection_limit=500,
        asyncore_use_poll=True,
        clear_untrusted_proxy_headers=False,  # our own middleware decides whom to believe
    )
    threading.Thread(target=server.run, name="serving", daemon=True).start()
    return [partial(shutdown.drain_requests, server), *([embedded_worker.drain] if embedded_worker else [])]
