"""What repairs and resumes share. Each is valid only for the thread as it was when it was proposed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any

from agentdebug.approvals import review
from agentdebug.core import encryption
from agentdebug.core.errors import Conflict, NotFound, Problem, Stale
from agentdebug.masking import mask
from agentdebug.runs.leases import Claim
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.history.queries.fingerprints import fingerprint
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.production.common import source_writes
from checkpoints.production.models import Intervention
from checkpoints.sources.stores import Store
from checkpoints.threads import examination
from checkpoints.threads.index import code, contents, heads

MOVED = "The thread has moved since this was proposed, so nothing was done. Look at it again."
BUSY = "A repair or a resume of this thread is under way. Wait for it to end."


def head_of(reader: Reader, thread_id: str, expected: str) -> Step:
    """Returns the thread's head. Raises `Conflict` if a head was `expected` and the thread has another."""
    head = reader.head(thread_id)
    if expected and expected != head.id:
        raise Conflict(f"The thread has moved: its head is now {head.id}. Look at it again.")
    return head


def has_moved(intervention: Intervention, reader: Reader) -> bool:
    try:
        return fingerprint(reader, intervention.thread_id) != intervention.fingerprint
    except NotFound:
        return True


def went_stale(intervention: Intervention, state: str, reader: Reader, claim: Claim) -> bool:
    """Tells whether the thread has moved. If so, this ends the run, and a record still in `state` becomes stale."""
    if moved := has_moved(intervention, reader):
        with claim.finishing():
            intervention.move([state], intervention.states.STALE, message=MOVED)
    return moved


def must_be_current(intervention: Intervention) -> None:
    """Marks the proposal as stale and raises `Stale` if its thread has moved."""
    with source_writes.store_for(intervention).read() as reader:
        moved = has_moved(intervention, reader)
    if moved:
        intervention.move([intervention.states.PROPOSED], intervention.states.STALE, message=MOVED)
        raise Stale(MOVED)


@contextmanager
def reader_if_up(intervention: Intervention) -> Iterator[Reader | None]:
    """Yields a reader, or None if the source is down, gone or read-only, so that the record can still be shown."""
    with ExitStack() as stack:
        try:
            reader = stack.enter_context(source_writes.store_for(intervention).read())
        except Problem:
            reader = None
        yield reader


def bring_up_to_date(intervention: Intervention) -> None:
    """Ends a proposal that is overdue, or whose thread has moved."""
    review.expire_if_due(intervention)
    if intervention.state == intervention.states.PROPOSED:
        end_those_moved([intervention])


def end_those_moved(proposed: Sequence[Intervention], *, until_one_holds: bool = False) -> None:
    """Marks as stale each of these proposals, all of one source, whose thread has moved."""
    if not proposed:
        return
    with reader_if_up(proposed[0]) as reader:
        choose = takewhile if until_one_holds else filter
        moved = list(choose(lambda item: has_moved(item, reader), proposed)) if reader else []
    for item in moved:
        item.move([item.states.PROPOSED], item.states.STALE, message=MOVED)


def open_review(intervention: Intervention, after: str, digest: str, **changes: Any) -> None:
    """Puts the intervention up for approval. One that belongs to a batch waits for as long as its batch does."""
    review.open_review(
        intervention, after, digest, **changes, **({"expires_at": None} if intervention.batch_id else {})
    )


def must_stand_alone(intervention: Intervention) -> None:
    if intervention.batch_id:
        raise Conflict(f"This {intervention.kind} is approved with batch {intervention.batch_id}, not by itself.")


def case_of(store: Store, reader: Reader, thread_id: str) -> Case:
    """Returns the doctor's view of a thread, with its ledger and with the index's last check against today's code."""
    case = Case(reader, thread_id, mask, examination.ledger_of(store, thread_id)[1])
    if row := heads.row_for(store, case.head, case.extent.checkpoints):
        case.code = contents.report_on(row)
        if case.code is None and code.can_check(store):
            code.ask(store, row.index_id, row)
    return case


def as_seen(case: Case) -> dict[str, Any]:
    """Returns the fields in which a proposal remembers how the thread stood."""
    found = [finding for finding in diagnose(case) if finding.severity == "problem" or finding.check == "stalled"]
    kept = [(finding.without_text() if case.reader.decoder.met_encryption else finding).as_json() for finding in found]
    seen = fingerprint(case.reader, case.thread_id)
    key = encryption.key_id() if case.reader.decoder.met_encryption else ""
    stood = {"status_before": case.status, "findings": kept}
    return {"head_id": case.head.id, "fingerprint": seen, **stood, "encrypted_with": key}


def describe(intervention: Intervention) -> dict[str, Any]:
    return {
        **review.describe(intervention),
        "thread_id": intervention.thread_id,
        "details": mask(intervention.details),
        "head": intervention.head_id,
        "containment": intervention.containment or None,
        "revision": intervention.revision or None,
        "batch": intervention.batch_id,
    }
