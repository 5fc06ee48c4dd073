"""Periodic duties. Any number of workers run them; the database keeps two from doing the same work."""

import logging
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from django.db import close_old_connections, connection

from agentdebug.celery import QUEUES

_TICK_SECONDS = 0.5
logger = logging.getLogger(__name__)
stopping = threading.Event()  # this process is draining


@dataclass
class Duty:
    work: Callable[[], None]
    queue: str | None = None
    own_pace: float | None = None
    _last_error: str = ""

    def attempt(self) -> None:
        """A failure is logged once, however long it lasts."""
        try:
            self.work()
            self._last_error = ""
        except Exception as error:
            if type(error).__name__ != self._last_error:
                logger.error("%s failed, and will be tried again: %r", self.work.__name__, error)
            self._last_error = type(error).__name__
            connection.close()


_duties: list[Duty] = []


def on_every_tick(duty: Callable[[], None], *, queue: str | None = None) -> None:
    """For quick work. With a `queue`, only the workers that serve it do this."""
    _duties.append(Duty(duty, queue))


def every(seconds: float, duty: Callable[[], None], *, queue: str | None = None) -> None:
    """For work that may be slow, and so gets a thread of its own."""
    _duties.append(Duty(duty, queue, seconds))


def start_clock(queues: Collection[str] = QUEUES) -> None:
    ours = [duty for duty in _duties if duty.queue is None or duty.queue in queues]
    shifts = [([duty], duty.own_pace) for duty in ours if duty.own_pace]
    for shift in [*shifts, ([duty for duty in ours if not duty.own_pace], _TICK_SECONDS)]:
        threading.Thread(target=_tick, args=shift, name="clock", daemon=True).start()


def _tick(duties: Sequence[Duty], seconds: float) -> None:
    while not stopping.is_set():
        for duty in duties:
            duty.attempt()
        close_old_connections()
        stopping.wait(seconds)
