"""Proposes a repair or a resume for each thread of a batch, and then puts the batch up for approval."""

from typing import Any

from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.approvals import review
from agentdebug.core import encryption
from agentdebug.core.errors import Problem, Unavailable
from agentdebug.masking import mask_text
from agentdebug.runs.leases import Claim, HandBack
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.models import Batch, BatchState, Member, Repair, Resume
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import proposals
from checkpoints.production.resumes import lifecycle as resumes

_PREPARED_AT_ONCE = 3  # so that forks and single repairs still get a turn
_REPAIR_KEYS = {"set": "values", "as_node": "as_node", "fix": "fix", "migration": "migration"}


def prepare(subject: str, claim: Claim) -> None:
    """Proposes the next few threads, and hands the run back until every thread has been checked."""
    batch = Batch.find(subject)
    if batch.state != BatchState.PREPARING:
        return batches.withdraw(batch)
    busy = batches.records_of(batch).filter(state__in=batches.PREPARING).count()
    waiting = list(batch.members.filter(left_out="", repair=None, resume=None).order_by("pk")[:_PREPARED_AT_ONCE])
    for member in waiting[: max(0, _PREPARED_AT_ONCE - busy)]:
        with places.hiding(Place(batch.source, member.thread_id), at_once=True):
            _propose_member(batch, member, claim)
    if busy or waiting:
        raise HandBack(batches.PAUSE_SECONDS)
    return _open_review(batch, claim)


def _propose_member(batch: Batch, member: Member, claim: Claim) -> None:
    common: dict[str, Any] = {"reason": batch.reason, "head": member.head_id, "by": batch.created_by, "batch": batch}
    try:
        record = (
            batches.records_of(batch).filter(thread_id=member.thread_id).first()
        )  # from a worker that died just then
        if batch.action == "resume":
            member.resume = record or resumes.propose(
                batch.source, member.thread_id, {}, context=member.context, **common
            )
        else:
            asked = {"values": {}, **{_REPAIR_KEYS[key]: value for key, value in batch.request.items()}}
            # A fix names its own step, and a migration is written for the thread's own state.
            asked["inward"] = not batch.request.keys() & {"fix", "migration"}
            member.repair = record or proposals.propose(batch.source, member.thread_id, **asked, **common)
    except Unavailable:
        raise
    except Problem as problem:
        member.left_out = mask_text(str(problem))
    with claim.transaction():
        member.save()


def _doubt(batch: Batch, record: Repair | Resume) -> str:
    """Returns why the thread is left out, or nothing.

    Nobody reads a thousand previews, so a thread that needs a person's eye is left out unless the proposer asks for it.
    """
    if record.state != record.states.PROPOSED:
        return record.message or record.state
    if isinstance(record, Resume):
        doubts = [reason["text"] for reason in record.plan["reasons"] if reason["verdict"] != "safe"]
    else:
        doubts = repairs.doubts_about(record)
    return "" if batch.include_uncertain else next(iter(doubts), "")


def _open_review(batch: Batch, claim: Claim) -> None:
    for member in batches.members_of(batch).filter(left_out=""):
        if member.record and (doubt := _doubt(batch, member.record)):
            with claim.transaction():
                # The doubt can quote the thread, so it stays out of the audit log.
                if member.record.move(
                    [member.record.states.PROPOSED],
                    member.record.states.REJECTED,
                    message="The thread was left out of its batch.",
                ):
                    said = {"message": f"The thread was left out of its batch. {doubt}"}
                    batches.records_of(batch).filter(pk=member.record.pk).update(
                        **encryption.as_stored(member.record, said)
                    )
                member.left_out = doubt
                member.save(update_fields=["left_out"])
    ready = list(batches.ready_records(batch))
    with claim.finishing():
        if not ready:
            batch.move(
                [BatchState.PREPARING], BatchState.REFUSED, message="Every thread was left out, for the reasons below."
            )
            return
        batch.sealed = {str(record.pk): record.digest for record in ready}
        needed = max(record.approvals_needed for record in ready)
        review.open_review(
            batch, BatchState.PREPARING, batches.digest_of(batch), sealed=batch.sealed, approvals_needed=needed
        )
