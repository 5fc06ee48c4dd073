"""A worker claims a run under a lease. When a worker dies its lease runs out, and the run is queued again."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from django.db import InterfaceError, InternalError, OperationalError, connection, transaction
from django.db.models import F, QuerySet
from django.db.models.functions import Now

from agentdebug.core.errors import Rejected, Unavailable
from agentdebug.runs import sources
from agentdebug.runs.models import Run

LEASE = timedelta(seconds=3)
OUTAGES = (OperationalError, InterfaceError, InternalError)  # of our own database: down, busy, full or read-only
RENEW_SECONDS = 0.5
PATIENCE_SECONDS = 60

T = TypeVar("T")


class LeaseLost(Exception):
    """Another worker has the run now."""


class HandBack(LeaseLost):
    """Raised by work that would rather have another worker carry on, as when this one is draining.

    Work that has to wait gives its place up in this way, and is taken again after the `pause`.
    """

    def __init__(self, pause: float = 0) -> None:
        self.pause = pause


@dataclass
class Claim:
    run: Run
    lost: threading.Event = field(default_factory=threading.Event)

    def mine(self) -> QuerySet[Run]:
        return Run.objects.filter(pk=self.run.pk, state="running", epoch=self.run.epoch)

    def renew(self) -> None:
        if not self.mine().update(due_at=Now() + LEASE):
            self.lost.set()
            raise LeaseLost

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits only if the run is still this worker's."""
        with transaction.atomic():
            self.renew()
            yield

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """The last transaction. The lock is free the moment that the outcome shows."""
        with self.transaction():
            self.mine().update(state="succeeded")
            yield

    def patiently(self, action: Callable[[], T]) -> T:
        """Waits out a short outage where starting again would cost a result. `action` must be safe to repeat."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return action()
            except Unavailable as problem:
                if isinstance(problem, Rejected) or time.monotonic() > deadline:
                    raise
            if self.lost.wait(RENEW_SECONDS):
                raise LeaseLost


_held_here: set[int] = set()


def take(run_id: int) -> Claim | None:
    """None if another worker was first."""
    with transaction.atomic():
        queued = Run.objects.filter(pk=run_id, state="queued")
        if not queued.update(state="running", epoch=F("epoch") + 1, lapses=F("lapses") + 1, due_at=Now() + LEASE):
            return None
        return Claim(Run.objects.get(pk=run_id))


@contextmanager
def heartbeat(claim: Claim) -> Iterator[None]:
    _held_here.add(claim.run.pk)
    try:
        with renewing(claim.renew, claim.lost):
            yield
    finally:
        _held_here.discard(claim.run.pk)


@contextmanager
def renewing(renew: Callable[[], Any], lost: threading.Event | None = None) -> Iterator[None]:
    """Keeps a lease beside the work. Once it may have passed on, `lost` is set."""
    done = threading.Event()

    def beat() -> None:
        renewed_at = time.monotonic()
        with suppress(LeaseLost):
            while not done.wait(RENEW_SECONDS):
                try:
                    renew()
                    renewed_at = time.monotonic()
                except OUTAGES:
                    connection.close()
                    if lost and time.monotonic() + RENEW_SECONDS - renewed_at > LEASE.total_seconds():
                        lost.set()
                        break
        connection.close()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def reap() -> None:
    """Takes runs back from dead workers. What becomes of one is up to a worker of its own queue."""
    overdue = Run.objects.filter(state="running", due_at__lt=Now(), needs__in=sources.available())
    overdue = overdue.exclude(pk__in=list(_held_here))
    if overdue.exists():  # in SQLite, even an update of no rows waits for the other writers
        with transaction.atomic():  # waiting for one locked row would keep this worker from all other runs
            free = list(overdue.select_for_update(skip_locked=True).values_list("pk", flat=True))
            overdue.filter(pk__in=free).update(state="queued", error="Its worker stopped answering.")
