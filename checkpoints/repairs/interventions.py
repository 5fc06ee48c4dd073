"""What repairs and resumes share: both are about the thread as it was when they were proposed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from agentdebug.approvals import review
from agentdebug.errors import Conflict, NotFound, Problem
from agentdebug.runs.queueing import Claim
from checkpoints.history.fingerprints import fingerprint
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.repairs import writing
from checkpoints.repairs.models import Intervention

MOVED = "The thread has moved since this was proposed, so nothing was done. Look at it again."
BUSY = "A repair or a resume of this thread is under way. Wait for it to end."


def head_of(reader: Reader, thread_id: str, expected: str) -> Step:
    head = reader.head(thread_id)
    if expected and expected != head.id:
        raise Conflict(f"The thread has moved: its head is now {head.id}. Look at it again.")
    return head


def has_moved(intervention: Intervention, reader: Reader) -> bool:
    try:
        return fingerprint(reader, intervention.thread_id) != intervention.fingerprint
    except NotFound:
        return True


def went_stale(intervention: Intervention, reader: Reader, claim: Claim) -> bool:
    """Ends the run if so."""
    if moved := has_moved(intervention, reader):
        with claim.finishing():
            intervention.move([intervention.state], "stale", message=MOVED)
    return moved


def must_be_current(intervention: Intervention) -> None:
    with writing.store_for(intervention).read() as reader:
        moved = has_moved(intervention, reader)
    if moved:
        intervention.move(["proposed"], "stale", message=MOVED)
        raise Conflict(MOVED)


@contextmanager
def reader_if_up(intervention: Intervention) -> Iterator[Reader | None]:
    """The record of an intervention stays readable when its source is down, gone or read-only."""
    with ExitStack() as stack:
        try:
            reader = stack.enter_context(writing.store_for(intervention).read())
        except Problem:
            reader = None
        yield reader


def bring_up_to_date(intervention: Intervention) -> None:
    review.expire_if_due(intervention)
    if intervention.state == "proposed":
        with reader_if_up(intervention) as reader:
            moved = reader and has_moved(intervention, reader)
        if moved:
            intervention.move(["proposed"], "stale", message=MOVED)


def describe(intervention: Intervention) -> dict[str, Any]:
    plain = ("id", "state", "digest", "source", "thread_id", "reason", "message", "details", "created_at", "expires_at")
    return {
        **{name: getattr(intervention, name) for name in plain},
        "head": intervention.head_id,
        "proposed_by": intervention.created_by.name,
        "decided_by": intervention.decided_by.name if intervention.decided_by else None,
        "containment": intervention.containment or None,
    }
