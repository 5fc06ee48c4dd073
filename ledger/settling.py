"""What became of an operation whose outcome was never recorded, and what is to become of a held call."""

import json
from typing import Any

from django.db import transaction

from agentdebug.access.models import User
from agentdebug.access.roles import allowed, require
from agentdebug.errors import BadInput, Conflict
from agentdebug.fields import key_of
from agentdebug.runs.queueing import Claim, Kind, enqueue, register
from agentdebug.sdk import holds, tables
from agentdebug.sdk.tables import Operation, Session
from ledger import operations, production
from ledger.locating import place_of_call
from ledger.models import Settlement

NOT_FOUND = "The provider does not have it. It may still be on its way, so nothing was changed or sent."


def settle(source_name: str, operation_id: str, outcome: str, result: Any, evidence: str, *, by: User) -> Settlement:
    require(by, "operator", "settle an operation", place_of_call(source_name, operation_id, by))
    operation = _unsettled(source_name, operation_id)
    if outcome not in ("confirmed", "failed"):
        raise BadInput("Say whether the operation happened (confirmed) or did not (failed).")
    if not evidence.strip():
        raise BadInput("Say how you know: what did the provider's records show?")
    if outcome == "failed" and operation.status == "prepared":
        raise Conflict("This call may still be on its way. It can be marked as failed once it shows as unknown.")
    return _queue(
        source_name, operation, outcome, by, result=result, evidence=evidence.strip(), seen_deadline=operation.deadline
    )


def look_up(source_name: str, operation_id: str, *, by: User) -> Settlement:
    require(by, "operator", "look an operation up", place_of_call(source_name, operation_id, by))
    operation = _unsettled(source_name, operation_id)
    production.must_be_able(production.writable(source_name), operation, "lookup")
    return _queue(source_name, operation, "lookup", by, evidence="")


def decide(source_name: str, hold_id: str, decision: str, operation_id: str, evidence: str, *, by: User) -> Settlement:
    require(by, "operator", "decide a held call", place := place_of_call(source_name, hold_id, by))
    hold = operations.find_hold(production.writable(source_name), hold_id)
    candidates = json.loads(hold.candidates)
    if hold.state != "open":
        raise Conflict(f"{hold.decided_by} has decided this already.")
    if decision not in holds.DECISIONS:
        raise BadInput(f"decision must be one of: {', '.join(holds.DECISIONS)}.")
    if decision == "new" and hold.kind == "approval":
        require(by, "approver", "allow a call that was not approved as it is", place)
    same_as = (operation_id or (candidates[0] if len(candidates) == 1 else "")) if decision == "same" else None
    if same_as is not None and same_as not in candidates:
        raise BadInput("Say which of the earlier operations it is the same as.")
    if not evidence.strip():
        raise BadInput("Say why. It goes into the audit log.")
    return _queue(source_name, hold, decision, by, result=same_as, evidence=evidence.strip())


def _unsettled(source_name: str, operation_id: str) -> Operation:
    operation, _ = operations.find(production.writable(source_name), operation_id)
    if operation.settled:
        raise Conflict(f"This operation is already {operation.state}.")
    return operation


def _queue(source: str, subject: Operation | holds.Hold, outcome: str, by: User, **fields: Any) -> Settlement:
    place = {"source": source, "thread_id": subject.thread_id or "", "operation_id": subject.id}
    with transaction.atomic():
        settlement = Settlement.objects.create(**place, state="queued", created_by=by, outcome=outcome, **fields)
        settlement.audit(by, "requested", operation=subject.id, outcome=outcome, evidence=fields["evidence"])
        enqueue(
            "settle",
            settlement.pk,
            key_of("operation", subject.id),
            "Someone is settling it already.",
            settlement.source,
        )
    return settlement


def _apply(subject: str, claim: Claim) -> None:
    settlement = Settlement.find(subject)
    source = production.writable(settlement.source)
    if claim.run.epoch == 1 and not allowed(settlement.created_by, "operator", settlement.place):
        raise Conflict(f"{settlement.created_by.name} no longer has the operator role.")
    if settlement.outcome == "lookup":
        if not production.run(source, operations.find(source, settlement.operation_id)[0], "lookup", claim)["found"]:
            raise Conflict(NOT_FOUND)
    else:
        with operations.opened(source, write=True) as session:
            if session is None:
                raise Conflict("The ledger's tables are gone.")
            write = _decide if settlement.outcome in holds.DECISIONS else _settle
            if not write(session, settlement, settlement.created_by.name, settlement.evidence.replace("\0", "")):
                raise Conflict("It changed in the meantime, and was left as it is.")
    with claim.finishing():
        settlement.move(["queued"], "applied")


def _settle(session: Session, settlement: Settlement, by: str, evidence: str) -> bool:
    (operation,) = tables.operations(session, "WHERE id = ?", [settlement.operation_id])
    done_before = (operation.state, operation.settled_by, operation.evidence) == (settlement.outcome, by, evidence)
    operation.deadline = settlement.seen_deadline
    result = json.dumps(settlement.result) if settlement.outcome == "confirmed" else None
    return done_before or tables.settle(session, operation, settlement.outcome, result, by, evidence)


def _decide(session: Session, settlement: Settlement, by: str, evidence: str) -> bool:
    holds.decide(session, settlement.operation_id, settlement.outcome, settlement.result, by, evidence)
    (hold,) = holds.select(session, "WHERE id = ?", [settlement.operation_id])
    return (hold.state, hold.decided_by) == (settlement.outcome, by)


def _give_up(subject: str, reason: str) -> None:
    Settlement.find(subject).move(["queued"], "refused", message=reason)


register("settle", Kind("production", _apply, _give_up))
