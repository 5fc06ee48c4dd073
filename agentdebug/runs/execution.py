"""Performs a run that has been claimed, and then ends it, or hands it back to be tried again."""

import errno
import logging
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

from django.db import connection, transaction
from django.db.models import F
from django.db.models.functions import Now

from agentdebug.access import places
from agentdebug.core.errors import Problem, Rejected, Unavailable
from agentdebug.masking import mask_text, repeats
from agentdebug.masking.secret_values import secrets_in
from agentdebug.runs import kinds, sources
from agentdebug.runs.leases import (
    OUTAGES,
    PATIENCE_SECONDS,
    RENEW_SECONDS,
    Claim,
    HandBack,
    Lease,
    LeaseLost,
    heartbeat,
    take,
)
from agentdebug.runs.models import ACTIVE, Run

logger = logging.getLogger(__name__)

MAX_CLAIMS = 4  # by workers that died
MAX_TRIES = 720  # while something that it needs is away: an hour's worth
ORPHANED_AFTER = timedelta(minutes=5)
_OUR_DATABASE = "agentdebug's own database did not answer, or is full."
_LONGEST_PAUSE_SECONDS = 5
_GRACE_SECONDS = 3 * RENEW_SECONDS


def execute(run_id: int) -> None:
    """Claims and performs the run in this process, as a command does."""
    if claim := take(run_id):
        perform(claim)


def perform(claim: Claim) -> None:
    """Does the work, then ends the run or gives it back."""
    try:
        with heartbeat(claim):
            _attempt(claim)
    except LeaseLost as lost:
        _hand_back(claim, pause=lost.pause if isinstance(lost, HandBack) else 0)
    except _Setback as setback:
        _hand_back(claim, str(setback), min(claim.run.setbacks + 1, _LONGEST_PAUSE_SECONDS))
    except OUTAGES:
        _hand_back(claim, _OUR_DATABASE, 1)


class _Setback(Exception):
    """Says that something the run needs is unavailable, so that the run should be tried again."""


def _attempt(claim: Claim) -> None:
    run = claim.run
    if _keeps_crashing(claim):
        return _fail(claim, Problem(f"Its worker died {MAX_CLAIMS} times, so it was stopped."))
    record = None
    try:
        kind = kinds.by_name()[run.kind]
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
    if run.setbacks + 1 < tries:
        raise _Setback(reason)
    return _fail(claim, reason, private=bool(record and record.encrypted_with))


def _keeps_crashing(claim: Claim) -> bool:
    """Returns whether too many workers have died with this run.

    A worker that only lost agentdebug's database looks dead too, so such workers first get time to hand back.
    """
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
                    kinds.by_name()[claim.run.kind].give_up(claim.run.subject, reason)
            except OUTAGES:
                raise
            except Exception:  # or the run would come round for ever
                logger.exception("Run %s failed, and its record could not say so", claim.run.pk)


def _hand_back(claim: Claim, reason: str = "", pause: float = 0) -> None:
    """Queues the run again, and records that this worker did not die. If that fails, the lease runs out."""
    if reason and mask_text(reason) != claim.run.error:
        logger.warning("Run %s will be tried again: %s", claim.run.pk, reason)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            with transaction.atomic():
                setbacks = F("setbacks") + (1 if reason else 0)
                Lease(claim.mine()).release(pause, state="queued", error=mask_text(reason), setbacks=setbacks)
                Run.objects.filter(pk=claim.run.pk, lapses__gt=0).update(lapses=F("lapses") - 1)
            return
        except OUTAGES:
            connection.close()
            time.sleep(RENEW_SECONDS)


def end_orphans() -> None:
    """Fails the runs that waited too long for a worker with their source, as when their command was killed."""
    waiting = Run.objects.filter(state__in=ACTIVE, due_at__lt=Now() - ORPHANED_AFTER)
    for run in waiting.exclude(needs__in=sources.available())[:100]:
        if Lease(waiting.filter(pk=run.pk)).take(state="running", epoch=F("epoch") + 1):
            run.refresh_from_db()
            _fail(
                Claim(run), Problem("No worker has its source as it was named. If a command began it, run that again.")
            )
