"""Runs are claimed under a lease. When a worker dies its lease runs out, and the run is queued again."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django.db import DatabaseError, IntegrityError, connection, transaction
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Now

from agentdebug.access.masking import mask_text
from agentdebug.celery import app, wake
from agentdebug.errors import Conflict, Problem, Unavailable
from agentdebug.runs.models import ACTIVE, Run

LEASE = timedelta(seconds=3)
RESEND_AFTER = timedelta(seconds=3)
MAX_CLAIMS = 4
_RENEW_SECONDS = 0.5

logger = logging.getLogger(__name__)


class LeaseLost(Exception):
    """Another worker has the run now."""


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


@dataclass(frozen=True)
class Kind:
    queue: str
    work: Callable[[str, Claim], None]
    give_up: Callable[[str, str], Any]  # the subject, and why


_kinds: dict[str, Kind] = {}
_held_here: set[int] = set()


def register(name: str, kind: Kind) -> None:
    _kinds[name] = kind


def enqueue(kind: str, subject: str | int, lock: str, busy: str, *, wake_worker: bool = True) -> Run:
    """Call it in the transaction that asks for the work. `busy` is the message if the lock is taken."""
    try:
        with transaction.atomic():
            run = Run.objects.create(kind=kind, subject=str(subject), lock=lock, due_at=Now() + RESEND_AFTER)
    except IntegrityError:
        raise Conflict(busy) from None
    if wake_worker:
        transaction.on_commit(lambda: _wake(run))
    return run


def cancel(kind: str, subject: str | int) -> None:
    """A worker that has the run finds its lease gone, and kills the runner."""
    its_own = Q(subject=str(subject)) | Q(subject__startswith=f"{subject}/")
    Run.objects.filter(its_own, kind=kind, state__in=ACTIVE).update(state="cancelled")


def _wake(run: Run) -> None:
    wake(execute.name, _kinds[run.kind].queue, run.pk)


@app.task(name="agentdebug.run")
def execute(run_id: int) -> None:
    with transaction.atomic():
        queued = Run.objects.filter(pk=run_id, state="queued")
        if not queued.update(state="running", epoch=F("epoch") + 1, due_at=Now() + LEASE):
            return
        claim = Claim(Run.objects.get(pk=run_id))
    with suppress(LeaseLost), _heartbeat(claim):
        try:
            _kinds[claim.run.kind].work(claim.run.subject, claim)
            claim.mine().update(state="succeeded")
        except (LeaseLost, DatabaseError):
            raise  # the lease decides what happens next
        except Unavailable as problem:
            if claim.run.epoch < MAX_CLAIMS:
                claim.mine().update(state="queued", due_at=Now() + RESEND_AFTER * claim.run.epoch)
            else:
                _fail(claim.run, str(problem))
        except Problem as problem:
            _fail(claim.run, str(problem))
        except Exception as error:
            logger.exception("Run %s failed", run_id)
            _fail(claim.run, f"An internal error stopped it ({type(error).__name__}). The worker's log has more.")


def _fail(run: Run, reason: str, **conditions: Any) -> None:
    with transaction.atomic():
        if Claim(run).mine().filter(**conditions).update(state="failed", error=mask_text(reason)):
            _kinds[run.kind].give_up(run.subject, reason)


@contextmanager
def _heartbeat(claim: Claim) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with suppress(LeaseLost):
            while not done.wait(_RENEW_SECONDS):
                try:
                    claim.renew()
                except DatabaseError:
                    claim.lost.set()  # the lease may have passed on, so stop the runner
                    break
        connection.close()

    thread = threading.Thread(target=beat, daemon=True)
    _held_here.add(claim.run.pk)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _held_here.discard(claim.run.pk)


def reap() -> None:
    """Takes runs back from dead workers, and sends again what the broker may have lost."""
    for run in Run.objects.filter(state__in=ACTIVE, due_at__lt=Now()).exclude(pk__in=list(_held_here)):
        overdue = Run.objects.filter(pk=run.pk, state=run.state, epoch=run.epoch, due_at__lt=Now())
        if run.state == "running" and run.epoch >= MAX_CLAIMS:
            _fail(run, f"Its worker died {MAX_CLAIMS} times, so it was stopped.", due_at__lt=Now())
        elif overdue.update(state="queued", due_at=Now() + RESEND_AFTER):
            _wake(run)
