"""Runs are claimed under a lease. When a worker dies its lease runs out, and the run is queued again."""

import errno
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from django.db import IntegrityError, InterfaceError, InternalError, OperationalError, connection, transaction
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Now

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.records import Record
from agentdebug.celery import app, wake
from agentdebug.core.errors import Conflict, Problem, Rejected, Unavailable
from agentdebug.core.queries import built_once
from agentdebug.masking import mask_text, repeats
from agentdebug.masking.secret_values import secrets_in
from agentdebug.runs import sources
from agentdebug.runs.models import ACTIVE, Run

LEASE = timedelta(seconds=3)
RESEND_AFTER = timedelta(seconds=3)  # how long a run is left to a command that means to do it itself
MAX_CLAIMS = 4  # by workers that died
MAX_TRIES = 720  # while something that it needs is away: an hour's worth
OUTAGES = (OperationalError, InterfaceError, InternalError)  # of our own database: down, busy, full or read-only
ORPHANED_AFTER = timedelta(minutes=5)
_OUR_DATABASE = "agentdebug's own database did not answer, or is full."
_RENEW_SECONDS = 0.5
_UNTAKEN_AFTER = timedelta(seconds=0.5)
_LONGEST_PAUSE_SECONDS = 5
_PATIENCE_SECONDS = 60
_GRACE_SECONDS = 3 * _RENEW_SECONDS

T = TypeVar("T")
logger = logging.getLogger(__name__)
nudged = threading.Event()  # there may be a run to take


class LeaseLost(Exception):
    """Another worker has the run now."""


class HandBack(LeaseLost):
    """Raised by work that would rather have another worker carry on, as when this one is draining."""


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
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return action()
            except Unavailable as problem:
                if isinstance(problem, Rejected) or time.monotonic() > deadline:
                    raise
            if self.lost.wait(_RENEW_SECONDS):
                raise LeaseLost


@dataclass(frozen=True)
class Kind:
    queue: str
    work: Callable[[str, Claim], None]
    give_up: Callable[[str, Problem], Any]  # the subject, and why
    about: type[Record] | None = None  # the subject's model, if the work stores text that may repeat a thread's secret


_kinds: dict[str, Kind] = {}
_held_here: set[int] = set()


def register(name: str, kind: Kind) -> None:
    _kinds[name] = kind


def kinds_of(queue: str) -> list[str]:
    return [name for name, kind in _kinds.items() if kind.queue == queue]


def enqueue(kind: str, subject: str | int, lock: str, busy: str, source: str = "", *, wake_worker: bool = True) -> Run:
    """Call it in the transaction that asks for the work. `busy` is the message if the lock is taken.

    Only a worker that has the `source` takes the run. A command that means to do it itself does not `wake_worker`.
    """
    needs = source if wake_worker or not source else sources.key_for(config.source(source), _kinds[kind].queue)
    due_at = Now() if wake_worker else Now() + RESEND_AFTER
    # The insert would wait for a run that is just ending, which may be waiting for the caller's hold on the audit log.
    if _holding(lock):
        raise Conflict(busy)
    try:
        with transaction.atomic():
            run = Run.objects.create(kind=kind, subject=str(subject), lock=lock, needs=needs, due_at=due_at)
    except IntegrityError:
        raise Conflict(busy) from None
    if wake_worker:
        transaction.on_commit(lambda: _wake(run))
    return run


@built_once
def _holding(lock: str) -> QuerySet[Run, tuple[int]]:
    return Run.objects.filter(lock=lock, state__in=ACTIVE).values_list("pk")


def others_wait(claim: Claim) -> bool:
    """Whether a run of the same queue has found no free place."""
    kinds = kinds_of(_kinds[claim.run.kind].queue)
    return Run.objects.filter(state="queued", kind__in=kinds, due_at__lt=Now() - _UNTAKEN_AFTER).exists()


def cancel(kind: str, subject: str | int) -> None:
    """A worker that has the run finds its lease gone, and kills the runner."""
    its_own = Q(subject=str(subject)) | Q(subject__startswith=f"{subject}/")
    Run.objects.filter(its_own, kind=kind, state__in=ACTIVE).update(state="cancelled")


def _wake(run: Run) -> None:
    wake(_nudge.name, _kinds[run.kind].queue, run.pk)


@app.task(name="agentdebug.run")
def _nudge(run_id: int) -> None:
    nudged.set()


def take(run_id: int) -> Claim | None:
    """None if another worker was first."""
    with transaction.atomic():
        queued = Run.objects.filter(pk=run_id, state="queued")
        if not queued.update(state="running", epoch=F("epoch") + 1, lapses=F("lapses") + 1, due_at=Now() + LEASE):
            return None
        return Claim(Run.objects.get(pk=run_id))


def execute(run_id: int) -> None:
    """In this process, as a command does."""
    if claim := take(run_id):
        perform(claim)


def perform(claim: Claim) -> None:
    """Does the work, then ends the run or gives it back."""
    try:
        with _heartbeat(claim):
            _attempt(claim)
    except LeaseLost:
        _hand_back(claim)
    except _Setback as setback:
        _hand_back(claim, str(setback), min(claim.run.epoch, _LONGEST_PAUSE_SECONDS))
    except OUTAGES:
        _hand_back(claim, _OUR_DATABASE, 1)


class _Setback(Exception):
    """Something that the run needs is away for now."""


def _attempt(claim: Claim) -> None:
    run = claim.run
    if _keeps_crashing(claim):
        return _fail(claim, Problem(f"Its worker died {MAX_CLAIMS} times, so it was stopped."))
    record = None
    try:
        kind = _kinds[run.kind]
        if record := kind.about.find(run.subject) if kind.about else None:
            record.must_be_readable()
        with places.hiding(record.place, at_once=True) if record else nullcontext():
            repeats.hide_too(partial(secrets_in, getattr(record, "context", None)))
            kind.work(run.subject, claim)
        claim.mine().update(state="succeeded")
        return None
    except LeaseLost:
        raise
    except OUTAGES:
        reason, tries = Problem(_OUR_DATABASE), MAX_TRIES
    except Unavailable as problem:
        reason, tries = problem, MAX_CLAIMS if isinstance(problem, Rejected) else MAX_TRIES
    except Problem as problem:
        reason, tries = problem, 0
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason, tries = Problem("The worker's disk is full."), MAX_TRIES
        else:
            logger.exception("Run %s failed", run.pk)
            reason, tries = (
                Problem(f"An internal error stopped it ({type(error).__name__}). The worker's log has more."),
                0,
            )
    if run.epoch < tries:
        raise _Setback(reason)
    return _fail(claim, reason, private=bool(record and record.encrypted_with))


def _keeps_crashing(claim: Claim) -> bool:
    """Workers that only lost our database look dead until it answers them again, so they get time to hand back."""
    if claim.run.lapses <= MAX_CLAIMS:
        return False
    if claim.lost.wait(_GRACE_SECONDS):
        raise LeaseLost
    return Run.objects.filter(pk=claim.run.pk, lapses__gt=MAX_CLAIMS).exists()


def _fail(claim: Claim, reason: Problem, *, private: bool = False) -> None:
    error = "Its thread is encrypted, so only its record says why." if private else mask_text(str(reason))
    with transaction.atomic():
        if claim.mine().update(state="failed", error=error, due_at=Now()):
            try:
                with transaction.atomic():
                    _kinds[claim.run.kind].give_up(claim.run.subject, reason)
            except OUTAGES:
                raise
            except Exception:  # or the run would come round for ever
                logger.exception("Run %s failed, and its record could not say so", claim.run.pk)


def _hand_back(claim: Claim, reason: str = "", pause: float = 0) -> None:
    """Also says that this worker did not die of it. Should our database stay away, the lease does the rest."""
    if reason and mask_text(reason) != claim.run.error:
        logger.warning("Run %s will be tried again: %s", claim.run.pk, reason)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            with transaction.atomic():
                claim.mine().update(state="queued", error=mask_text(reason), due_at=Now() + timedelta(seconds=pause))
                Run.objects.filter(pk=claim.run.pk, lapses__gt=0).update(lapses=F("lapses") - 1)
            return
        except OUTAGES:
            connection.close()
            time.sleep(_RENEW_SECONDS)


@contextmanager
def _heartbeat(claim: Claim) -> Iterator[None]:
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
            while not done.wait(_RENEW_SECONDS):
                try:
                    renew()
                    renewed_at = time.monotonic()
                except OUTAGES:
                    connection.close()
                    if lost and time.monotonic() + _RENEW_SECONDS - renewed_at > LEASE.total_seconds():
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


def end_orphans() -> None:
    """Ends the runs that have waited in vain for a worker with their source, as when their command was killed."""
    waiting = Run.objects.filter(state__in=ACTIVE, due_at__lt=Now() - ORPHANED_AFTER)
    for run in waiting.exclude(needs__in=sources.available())[:100]:
        if waiting.filter(pk=run.pk).update(state="running", epoch=F("epoch") + 1, due_at=Now() + LEASE):
            run.refresh_from_db()
            _fail(
                Claim(run), Problem("No worker has its source as it was named. If a command began it, run that again.")
            )
