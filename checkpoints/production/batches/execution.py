"""Starts the repairs or resumes of an approved batch, one after another."""

import time
from collections import Counter

from agentdebug.approvals import review
from agentdebug.core.errors import Conflict
from agentdebug.runs.leases import Claim, HandBack
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.common import interventions
from checkpoints.production.models import Batch, BatchState, Repair, Resume, ResumeState
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.resumes import lifecycle as resumes

_UNTOUCHED = (ResumeState.STALE, ResumeState.REJECTED, ResumeState.CANCELLED)


def perform(subject: str, claim: Claim) -> None:
    """Starts the next thread if it is due, and hands the run back until the batch has ended or paused."""
    batch = Batch.find(subject)
    if batches.digest_of(batch) != batch.digest:
        raise Conflict("The batch is no longer the one that was approved. Propose it again.")
    if batch.state == BatchState.APPROVED:
        review.must_still_hold(batch)
        batch.move([BatchState.APPROVED], BatchState.RUNNING)
    batch.refresh_from_db()
    if batch.state == BatchState.RUNNING and not _advance(batch, claim):
        raise HandBack(batches.PAUSE_SECONDS)


def _advance(batch: Batch, claim: Claim) -> bool:
    """Takes the batch's next step. Returns True once the batch has ended or paused."""
    started = batches.records_of(batch).exclude(decided_at=None).exclude(state__in=_UNTOUCHED)
    passed_over = batch.members.exclude(left_out="").values("thread_id")
    states = Counter(started.exclude(thread_id__in=passed_over).values_list("state", flat=True))
    if any(states[state] for state in batches.UNDER_WAY):
        return False
    succeeded = sum(states[state] for state in batches.SUCCEEDED)
    failed, record = states.total() - succeeded, batches.ready_records(batch).first()
    if failed > (batch.failures_allowed if succeeded else 0):
        why = f"{failed} of its threads failed" if succeeded else "The thread that was tried first failed"
        return _end(batch, claim, BatchState.STOPPED, f"{why}, so no further one was started.")
    if record is None:
        return _end(batch, claim, BatchState.FINISHED)
    if succeeded and batch.pause_after_first and not batch.pause_over:
        return _end(batch, claim, BatchState.PAUSED)
    if (wait := batch.last_start + 60 / batch.per_minute - time.time()) > 0:
        raise HandBack(wait)
    _start(batch, record, claim)
    return False


def _end(batch: Batch, claim: Claim, state: BatchState, message: str = "") -> bool:
    with claim.finishing():
        if batch.move([BatchState.RUNNING], state, message=message) and state == BatchState.STOPPED:
            batches.withdraw(batch)
    return True


def _start(batch: Batch, record: Repair | Resume, claim: Claim) -> None:
    """Approves and queues one repair or resume. Its own run checks the thread and the people once more."""
    review.recheck_people(batch)
    if batch.sealed.get(str(record.pk)) != record.digest:
        raise Conflict(f"{record.kind.capitalize()} {record.pk} is no longer the one that was approved.")
    approval = {name: getattr(batch, name) for name in ("decided_by", "decided_at", "approver_ids")}
    try:
        with claim.transaction():
            running = Batch.objects.filter(pk=batch.pk, state=BatchState.RUNNING).update(last_start=time.time())
            if running and record.move(
                [record.states.PROPOSED], record.states.APPROVED, f"batch {batch.pk}", **approval
            ):
                repairs.queue(record) if isinstance(record, Repair) else resumes.queue(record)
    except Conflict:
        record.move([record.states.PROPOSED], record.states.STALE, message=interventions.BUSY)
