"""Periodic duties. Every worker runs them; the database keeps two from doing the same work."""

import logging
import threading
import time
from collections.abc import Callable

from django.db import close_old_connections, connection

from agentdebug.runs.queueing import reap

_TICK_SECONDS = 0.5
_duties: list[Callable[[], None]] = [reap]
logger = logging.getLogger(__name__)
stopping = threading.Event()


def on_every_tick(duty: Callable[[], None]) -> None:
    _duties.append(duty)


def start_clock() -> None:
    threading.Thread(target=_tick, name="clock", daemon=True).start()


def _tick() -> None:
    last_error = ""
    while not stopping.is_set():
        for duty in _duties:
            try:
                duty()
            except Exception as error:
                if repr(error) != last_error:
                    logger.error("%s failed, and will be tried again: %r", duty.__name__, error)
                last_error = repr(error)
                connection.close()
        close_old_connections()
        time.sleep(_TICK_SECONDS)
