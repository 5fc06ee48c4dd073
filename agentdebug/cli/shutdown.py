"""The first SIGINT or SIGTERM drains. A second ends the process, which is as safe as being killed."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import click

DRAIN_SECONDS = 25  # Kubernetes waits 30 before it kills

drain_option = click.option(
    "--drain-seconds",
    type=click.IntRange(0, 86_400),
    default=DRAIN_SECONDS,
    show_default=True,
    help="After SIGTERM or Ctrl-C, work that is under way gets this many seconds to finish.",
)


class Stop:
    """Listens for the signals. Make it in the main thread, before anything is started."""

    def __init__(self) -> None:
        self._asked = False  # not an Event: a handler that takes a lock may interrupt the lock's holder
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: Any) -> None:
        if self._asked:
            os._exit(0)
        self._asked = True

    def wait(self, seconds: float, *drains: Callable[[float], None]) -> NoReturn:
        """Waits for the signal, gives the drains that many seconds side by side, and ends the process."""
        while not self._asked:
            time.sleep(0.1)
        if sys.stderr.isatty():
            click.echo(" Finishing the work in hand. Press Ctrl-C again to stop at once.", err=True)
        threads = [threading.Thread(target=drain, args=[seconds]) for drain in drains]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        os._exit(0)
