"""Asks for a run, and cancels one. The row is the request, and the Celery message only makes it start sooner."""

from datetime import timedelta

from django.db import IntegrityError, transaction
from django.db.models import Q
from django.db.models.functions import Now

from agentdebug import config
from agentdebug.core.errors import Conflict
from agentdebug.runs import broker, kinds, sources
from agentdebug.runs.leases import Claim
from agentdebug.runs.models import ACTIVE, Run

RUN_TASK = "agentdebug.run"
_EXPIRES_SECONDS = 5  # by then, a sweep has found the run

_LEFT_TO_A_COMMAND = timedelta(seconds=3)  # how long a run is left to a command that means to do it itself
_UNTAKEN_AFTER = timedelta(seconds=0.5)


def enqueue(kind: str, subject: str | int, lock: str, busy: str, source: str = "", *, wake_worker: bool = True) -> Run:
    """Stores a run for a worker to perform. Call it in the transaction that asks for the work.

    If an active run has the same `lock`, this raises `Conflict` with the message `busy`. Only a worker that has the
    `source` takes the run. A command that performs the run itself passes `wake_worker=False`.
    """
    needs = source if wake_worker or not source else sources.key_for(config.source(source), kinds.by_name()[kind].queue)
    due_at = Now() if wake_worker else Now() + _LEFT_TO_A_COMMAND
    # The insert would wait for a run that is just ending, which may be waiting for the caller's hold on the audit log.
    if Run.objects.filter(lock=lock, state__in=ACTIVE).exists():
        raise Conflict(busy)
    try:
        with transaction.atomic():
            run = Run.objects.create(kind=kind, subject=str(subject), lock=lock, needs=needs, due_at=due_at)
    except IntegrityError:
        raise Conflict(busy) from None
    if wake_worker:
        transaction.on_commit(lambda: broker.send(RUN_TASK, [run.pk], kinds.by_name()[kind].queue, _EXPIRES_SECONDS))
    return run


def others_wait(claim: Claim) -> bool:
    """Returns whether another run of the same queue is waiting for a free place."""
    same_queue = kinds.of_queue(kinds.by_name()[claim.run.kind].queue)
    return Run.objects.filter(state="queued", kind__in=same_queue, due_at__lt=Now() - _UNTAKEN_AFTER).exists()


def cancel(kind: str, subject: str | int) -> None:
    """Cancels the subject's active runs. A worker that has such a run finds its lease gone, and kills the runner."""
    its_own = Q(subject=str(subject)) | Q(subject__startswith=f"{subject}/")
    Run.objects.filter(its_own, kind=kind, state__in=ACTIVE).update(state="cancelled")
