"""Serves the dashboard from several processes, with gunicorn. The command itself is gunicorn's master."""

import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from django.db import connections
from gunicorn import glogging
from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter
from gunicorn.workers.gthread import ThreadWorker

from agentdebug.cli.web.one_process import THREADS
from agentdebug.core import priority

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _WebProcess(ThreadWorker):
    """Drains on Ctrl-C too. It closes the port when it begins to drain, and not when it has finished."""

    def init_signals(self) -> None:
        super().init_signals()
        signal.signal(signal.SIGINT, self.handle_exit)

    def set_accept_enabled(self, enabled: bool | None) -> None:
        super().set_accept_enabled(enabled)
        for listener in [] if self.alive else self.sockets:
            while select.select([listener], [], [], 0)[0]:  # closing would reset the connections that wait
                self.accept(listener)
            listener.close()


class _Log(glogging.Logger):
    """Passes gunicorn's lines to our own log, which masks them and has the chosen format."""

    def setup(self, cfg: Any) -> None:
        self.error_log.propagate = True


class _Server(BaseApplication):
    def __init__(self, **options: Any) -> None:
        self._options = options
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        from agentdebug.wsgi import application

        return application


def serve(listener: socket.socket, processes: int, drain_seconds: int, announce: Callable[[], None]) -> NoReturn:
    """Answers requests until the command is asked to stop.

    The processes are forks of this one, so it must not have connected to a source: they would share the connection.
    """

    def ready(master: Arbiter) -> None:
        _drain_on_the_first_signal(master)
        announce()
        connections.close_all()

    priority.switch_often()
    _Server(
        bind=f"fd://{listener.detach()}",
        workers=processes,
        worker_class=_WebProcess,
        threads=THREADS,
        worker_connections=THREADS,  # a process with no free thread leaves new requests to the others
        keepalive=0,  # an open connection would tie its next request to a process, however busy
        graceful_timeout=drain_seconds,
        preload_app=True,
        when_ready=ready,
        logger_class=_Log,
        limit_request_line=8190,  # the most that gunicorn allows
        forwarded_allow_ips="",  # our own middleware decides whom to believe
        control_socket_disable=True,
    ).run()
    sys.exit(0)


def _drain_on_the_first_signal(master: Arbiter) -> None:
    """Makes gunicorn stop as our other commands do. By itself it drains on SIGTERM alone, and ignores a second one."""

    def drain(*_: Any) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, end)
        master.signal(signal.SIGTERM, None)

    def end(*_: Any) -> None:
        master.kill_workers(signal.SIGKILL)
        os._exit(0)

    for number in _STOP_SIGNALS:
        signal.signal(number, drain)
