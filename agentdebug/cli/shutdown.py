"""The first SIGINT or SIGTERM drains. A second ends the process, which is as safe as being killed."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import click
from waitress import wasyncore

DRAIN_SECONDS = 25  # Kubernetes waits 30 before it kills
_LOOK_SECONDS = 0.05

drain_option = click.option(
    "--drain-seconds",
    type=click.IntRange(0, 86_400),
    default=DRAIN_SECONDS,
    show_default=True,
    help="How long work in hand may go on after SIGTERM.",
)


class Stop:
    """Make it before anything is started, in the main thread."""

    def __init__(self) -> None:
        self._asked = self._signalled = False  # not Events: a handler that takes a lock may interrupt the lock's holder
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: Any) -> None:
        if self._signalled:
            os._exit(0)
        self._asked = self._signalled = True

    def ask(self) -> None:
        self._asked = True

    def wait(self, seconds: float, *drains: Callable[[float], None]) -> NoReturn:
        while not self._asked:
            time.sleep(0.1)
        if self._signalled and sys.stderr.isatty():
            click.echo(" Finishing the work in hand. Press Ctrl-C again to stop at once.", err=True)
        threads = [threading.Thread(target=drain, args=[seconds]) for drain in drains]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        os._exit(0)


def drain_requests(server: Any, seconds: float) -> None:
    """Waitress takes no new connection, and closes each open one once it has been answered."""

    def close_idle() -> None:
        if server.accepting:
            for _ in range(server.adj.backlog):  # closing the port would reset the connections that wait on it
                server.handle_accept()
            wasyncore.dispatcher.close(server)  # the server's own `close` would take the trigger with it
        for channel in server.active_channels.values():
            fresh = time.time() - channel.creation_time < 0.5  # its request may be on the way
            if not (fresh or channel.requests or channel.request or channel.total_outbufs_len):
                channel.will_close = True

    deadline = time.monotonic() + seconds
    while (server.accepting or server.active_channels) and time.monotonic() < deadline:
        server.trigger.pull_trigger(close_idle)
        time.sleep(_LOOK_SECONDS)
