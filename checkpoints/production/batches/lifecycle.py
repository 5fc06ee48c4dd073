"""Approves, continues, cancels and ends a batch, and says how each of its threads stands."""

import time
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from agentdebug.access.models import User
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.core.errors import Conflict, Problem
from agentdebug.core.fields import key_of
from agentdebug.masking import mask
from agentdebug.runs import queue
from agentdebug.runs.queue import enqueue
from checkpoints.history.paths import read_path
from checkpoints.production.common import interventions
from checkpoints.production.models import Batch, BatchState, Member, Repair, RepairState, Resume, ResumeState

WORKING = (BatchState.PREPARING, BatchState.APPROVED, BatchState.RUNNING)
# All progress is in the database, so a batch that waits for its threads gives up its worker for this long.
PAUSE_SECONDS = 0.2
# The states of its threads' records. A state that repairs and resumes share is named once.
PREPARING = (RepairState.REHEARSING, ResumeState.CHECKING)
UNDER_WAY = (RepairState.APPROVED, RepairState.APPLYING, ResumeState.RUNNING, ResumeState.CANCELLING)
SUCCEEDED = (RepairState.APPLIED, ResumeState.FINISHED, ResumeState.INTERRUPTED)
OPEN = {True: ("queued", *PREPARING), False: ("ready", *UNDER_WAY)}  # by whether the batch is being prepared


def members_of(batch: Batch) -> QuerySet[Member]:
    return batch.members.select_related("repair", "resume").order_by("pk")


def records_of(batch: Batch) -> QuerySet[Any]:
    """Returns the batch's repairs or resumes."""
    return (Repair if batch.action == "repair" else Resume).objects.filter(batch=batch).order_by("pk")


def ready_records(batch: Batch) -> QuerySet[Any]:
    """Returns the batch's repairs or resumes that are waiting for their turn."""
    records = records_of(batch)
    return records.filter(state=records.model.states.PROPOSED)


def digest_of(batch: Batch) -> str:
    pace = batch.per_minute, batch.failures_allowed, batch.pause_after_first
    return review.digest_of("batch", batch.pk, batch.source, batch.action, batch.reason, pace, batch.sealed)


def approve(batch: Batch, digest: str, *, by: User) -> None:
    review.approve(batch, digest, by, lambda: None, lambda: _queue(batch))


def _queue(batch: Batch) -> None:
    enqueue(
        "run-batch",
        batch.pk,
        key_of("batch", batch.source),
        "Another batch is running on this source. Wait for it to end.",
        batch.source,
    )


def go_on(batch: Batch, *, by: User) -> None:
    """Lets a batch go on that has paused after its first thread."""
    require(by, "operator", f"go on with batch {batch.pk}", batch.place)
    bring_up_to_date(batch)
    with transaction.atomic():
        if not batch.move([BatchState.PAUSED], BatchState.RUNNING, by, pause_over=True):
            raise Conflict(f"This batch is {batch.shown_state}, not paused.")
        _queue(batch)


def cancel(batch: Batch, *, by: User) -> None:
    """Cancels the batch. The thread that is under way is left to end, and can be cancelled on its own page."""
    require(by, "operator", f"cancel batch {batch.pk}", batch.place)
    if not batch.move((*WORKING, BatchState.PROPOSED, BatchState.PAUSED), BatchState.CANCELLED, by):
        raise Conflict(f"This batch is {batch.shown_state}, so there is nothing to cancel.")
    queue.cancel("run-batch", batch.pk)
    withdraw(batch)


def withdraw(batch: Batch) -> None:
    """Rejects the batch's repairs or resumes that have not had their turn."""
    waiting = (
        (RepairState.REHEARSING, RepairState.PROPOSED)
        if batch.action == "repair"
        else (ResumeState.CHECKING, ResumeState.PROPOSED)
    )
    for record in records_of(batch).filter(state__in=waiting):
        message = f"The batch was {batch.shown_state} before this thread's turn."
        record.move(waiting, record.states.REJECTED, message=message)


def end_if_stale(batch: Batch, *, check_all: bool = False) -> None:
    """Ends a proposed batch whose threads have all moved. Unless `check_all` is set, it stops at one that has not."""
    interventions.end_those_moved(list(ready_records(batch)), until_one_holds=not check_all)
    if records_of(batch).exists() and not ready_records(batch).exists():
        message = "None of its threads is still as it was checked, so nothing was done."
        batch.move([BatchState.PROPOSED], BatchState.STALE, message=message)


def bring_up_to_date(batch: Batch) -> None:
    review.expire_if_due(batch)
    if batch.state == BatchState.PROPOSED:
        end_if_stale(batch, check_all=True)
    if (
        batch.state == BatchState.PAUSED
        and time.time() - batch.last_start > 60 * review.policy_of(batch.source).expire_minutes
    ):
        batch.move(
            [BatchState.PAUSED], BatchState.EXPIRED, message="The batch was paused for longer than an approval lasts."
        )
    if batch.state in (BatchState.EXPIRED, BatchState.REJECTED):
        withdraw(batch)


def state_of(left_out: str, record_state: str | None) -> str:
    """Returns the state in which a member is shown."""
    return "left_out" if left_out else {None: "queued", "proposed": "ready"}.get(record_state, record_state or "")


def outcome_of(member: Member) -> tuple[str, str]:
    """Returns a member's state, and the message that explains it."""
    record = member.record
    return state_of(member.left_out, record.state if record else None), member.left_out or (
        record.message if record else ""
    )


def left_to_do(batch: Batch) -> list[Member]:
    """Returns the members that the batch did not repair or resume."""
    return [member for member in members_of(batch) if outcome_of(member)[0] not in (*SUCCEEDED, RepairState.SUPERSEDED)]


def request_of(batch: Batch) -> dict[str, Any]:
    """Returns what each repair is proposed with, masked."""
    values = {path: mask(value, read_path(path)[0]) for path, value in batch.request.get("set", {}).items()}
    return {**batch.request, **({"set": values} if values else {})}


def give_up(subject: str, problem: Problem) -> None:
    batch = Batch.find(subject)
    if not batch.move([BatchState.PREPARING, BatchState.APPROVED], problem.ending, message=str(problem)):
        batch.move([BatchState.RUNNING], BatchState.STOPPED, message=str(problem))
    withdraw(batch)
