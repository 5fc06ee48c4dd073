"""Leases keep work with one worker at a time. When a worker dies, its leases run out and others take the work."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from django.db import InterfaceError, InternalError, OperationalError, connection, transaction
from django.db.models import F, Model, Q, QuerySet
from django.db.models.functions import Now

from agentdebug.core.errors import Rejected, Unavailable
from agentdebug.runs import sources
from agentdebug.runs.models import Run

LEASE = timedelta(seconds=3)
OUTAGES = (OperationalError, InterfaceError, InternalError)  # of our own database: down, busy, full or read-only
RENEW_SECONDS = 0.5
PATIENCE_SECONDS = 60

T = TypeVar("T")
M = TypeVar("M", bound=Model)


class LeaseLost(Exception):
    """Says that this worker's claim has ended, so that another worker may have the run."""


class HandBack(LeaseLost):
    """Gives a run back to the queue on purpose, as when its worker is draining.

    Work that has to wait raises this to free its place. The run is due again after `pause` seconds.
    """

    def __init__(self, pause: float = 0) -> None:
        self.pause = pause


@dataclass(frozen=True)
class Lease:
    """A lease is a worker's hold on a row. It is kept in a column of that row, by the database's clock.

    While the row is held, the column says when the lease ends. Otherwise it says when the work is due.
    """

    row: QuerySet[Any]
    column: str = "due_at"

    def is_due(self) -> bool:
        return self._due().exists()

    def take(self, **changes: Any) -> bool:
        """Takes the row if its work is due. Returns False if it is not, or if another worker was first."""
        return Lease(self._due(), self.column).extend(**changes)

    def extend(self, **changes: Any) -> bool:
        """Holds the row from now on, whether or not it is due. Returns False if there is no such row."""
        return bool(self.row.update(**{self.column: Now() + LEASE}, **changes))

    def release(self, seconds: float, **changes: Any) -> None:
        """Lets go of the row, whose work is due again after that many seconds."""
        self.row.update(**{self.column: Now() + timedelta(seconds=seconds)}, **changes)

    @contextmanager
    def kept(self, lost: threading.Event | None = None) -> Iterator[None]:
        """Renews the lease while the block runs. Sets `lost` once the lease may have passed to another worker."""
        done = threading.Event()
        thread = threading.Thread(target=self._renew_until, args=[done, lost], daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _renew_until(self, done: threading.Event, lost: threading.Event | None) -> None:
        renewed_at, held = time.monotonic(), True
        while held and not done.wait(RENEW_SECONDS):
            try:
                held, renewed_at = self.extend(), time.monotonic()
            except OUTAGES:
                connection.close()
                held = not lost or time.monotonic() + RENEW_SECONDS - renewed_at <= LEASE.total_seconds()
        if lost and not held:
            lost.set()
        connection.close()

    def _due(self) -> QuerySet[Any]:
        return self.row.filter(Q(**{f"{self.column}__lte": Now()}) | Q(**{self.column: None}))


def count_held(rows: QuerySet[Any]) -> int:
    return rows.filter(due_at__gt=Now()).count()


def take_first(rows: QuerySet[M]) -> M | None:
    """Takes a lease on the first row that nobody holds. Call it under a lock that every taker of these rows needs."""
    if first := rows.filter(due_at__lte=Now()).order_by("pk").first():
        Lease(rows.filter(pk=first.pk)).extend()
    return first


@dataclass
class Claim:
    """A claim is a worker's lease on a run. The run's epoch tells this claim from any later one."""

    run: Run
    lost: threading.Event = field(default_factory=threading.Event)

    def mine(self) -> QuerySet[Run]:
        return Run.objects.filter(pk=self.run.pk, state="running", epoch=self.run.epoch)

    def renew(self) -> None:
        if not Lease(self.mine()).extend():
            self.lost.set()
            raise LeaseLost

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Opens a transaction that commits only if the run is still this worker's."""
        with transaction.atomic():
            self.renew()
            yield

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Opens the run's last transaction, which also ends the run.

        The run's lock is therefore free as soon as anyone can see the outcome.
        """
        with self.transaction():
            self.mine().update(state="succeeded")
            yield

    def patiently(self, action: Callable[[], T]) -> T:
        """Returns the result of `action`, and repeats it through a short outage. It must be safe to repeat.

        Use this where starting the run again would lose a result.
        """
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
    """Claims a queued run. Returns None if another worker was first."""
    with transaction.atomic():
        queued = Run.objects.filter(pk=run_id, state="queued")
        if not Lease(queued).extend(state="running", epoch=F("epoch") + 1, lapses=F("lapses") + 1):
            return None
        return Claim(Run.objects.get(pk=run_id))


@contextmanager
def heartbeat(claim: Claim) -> Iterator[None]:
    """Keeps the claim alive while this process works on the run."""
    _held_here.add(claim.run.pk)
    try:
        with Lease(claim.mine()).kept(claim.lost):
            yield
    finally:
        _held_here.discard(claim.run.pk)


def reap() -> None:
    """Queues the runs whose leases have ended. The worker that claims such a run decides how it goes on."""
    overdue = Run.objects.filter(state="running", due_at__lt=Now(), needs__in=sources.available())
    overdue = overdue.exclude(pk__in=list(_held_here))
    if overdue.exists():  # in SQLite, even an update of no rows waits for the other writers
        with transaction.atomic():  # waiting for one locked row would keep this worker from all other runs
            free = list(overdue.select_for_update(skip_locked=True).values_list("pk", flat=True))
            overdue.filter(pk__in=free).update(state="queued", error="Its worker stopped answering.")
