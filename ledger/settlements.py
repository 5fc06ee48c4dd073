"""Settles operations whose outcome was never recorded, and decides held calls.

A settlement that lets a call be sent takes a second person. A settlement can be replaced
until the agent has acted on it.
"""

import json
from typing import Any

from django.db import transaction

from agentdebug import config
from agentdebug.access.models import User
from agentdebug.access.roles import allowed, require
from agentdebug.approvals import review
from agentdebug.config import SourceConfig
from agentdebug.core.databases import PostgresSession, Session
from agentdebug.core.errors import BadInput, Conflict, Problem
from agentdebug.core.fields import key_of
from agentdebug.masking import mask_text
from agentdebug.runs.leases import Claim
from agentdebug.runs.queue import enqueue
from agentdebug.sdk import holds, storage, tables
from agentdebug.sdk.holds import Hold
from agentdebug.sdk.tables import Operation
from ledger import operations, reconciliation, recorded
from ledger.models import Settlement
from ledger.owners import place_of_call
from ledger.recorded import Recorded
from ledger.states import SettlementState
from ledger.supplied import supplier_of

NOT_FOUND = "The provider does not have it. The call may still be on its way, so nothing was changed or sent."
NO_EVIDENCE = "Say how you know: what did the provider's records show?"
NO_REASON = "Say why you decide so. Your words go into the audit log."
NO_RESULT: Any = object()
WORKING = (SettlementState.QUEUED, SettlementState.APPROVED)
_SENDING = ("failed", "new")
_CHANGED = "The call changed in the meantime, and was left as it is. Look at it again."
_RUNNING = "It may still be attempted, so it cannot be settled yet. Wait for it to end, or terminate its workflow."
_RESULTS_READ = 200

Call = Operation | Hold


def settle(source_name: str, operation_id: str, outcome: str, result: Any, evidence: str, *, by: User) -> Settlement:
    """Records what became of an operation. The outcome `unknown` takes an earlier settlement back."""
    require(by, "operator", "settle an operation", place_of_call(source_name, operation_id, by))
    operation, _ = operations.find(source := reconciliation.writable(source_name), operation_id)
    _must_be_open(source, operation)
    if outcome not in ("confirmed", "failed", *["unknown"] * operation.settled):
        raise BadInput("Say whether the operation happened (confirmed) or did not (failed).")
    if not evidence.strip():
        raise BadInput(NO_EVIDENCE)
    if outcome == "failed" and operation.state == "failed":
        raise Conflict("This operation is already failed.")
    if outcome == "failed" and operation.state != "unknown" and operation.is_awaited:
        raise Conflict("This call may still be on its way. It can be marked as failed once its timeout has passed.")
    if isinstance(operation, Recorded):  # no agent is given its result
        result = None if result is NO_RESULT else result
    result = _checked_result(source, operation, result) if outcome == "confirmed" else None
    return _create(source_name, operation, outcome, by, result, evidence)


def _checked_result(source: SourceConfig, operation: Operation, result: Any) -> Any:
    """Returns the result that the agent will take for the function's answer. It is None only if that can be None."""
    if isinstance(operation, Recorded) or (result is not None and result is not NO_RESULT):
        return result
    with operations.opened(source) as session:
        own = "WHERE tool = ? AND state = 'confirmed' AND settled_by IS NULL ORDER BY created_at DESC LIMIT ?"
        returned = (
            {op.result for op in tables.operations(session, own, [operation.tool, _RESULTS_READ])} if session else ()
        )
    if "null" in returned or (result is None and not returned):
        return None
    hint = "The function has always returned something." if returned else "If the function returns nothing, write null."
    raise BadInput(f"Give the result, which the agent gets in place of the answer of {operation.tool}. {hint}")


def look_up(source_name: str, operation_id: str, *, by: User) -> Settlement:
    require(by, "operator", "look an operation up", place_of_call(source_name, operation_id, by))
    operation, _ = operations.find(source := reconciliation.writable(source_name), operation_id)
    if operation.settled:
        raise Conflict(f"This operation is already {operation.state}.")
    reconciliation.must_be_able(source, operation, "lookup")
    return _create(source_name, operation, "lookup", by, None, "")


def decide(source_name: str, hold_id: str, decision: str, operation_id: str, evidence: str, *, by: User) -> Settlement:
    require(by, "operator", "decide a held call", place_of_call(source_name, hold_id, by))
    hold = operations.find_hold(source := reconciliation.writable(source_name), hold_id)
    _must_be_open(source, hold)
    candidates = json.loads(hold.candidates)
    if decision not in holds.DECISIONS:
        raise BadInput(f"The decision must be one of: {', '.join(holds.DECISIONS)}.")
    same_as = (operation_id or (candidates[0] if len(candidates) == 1 else "")) if decision == "same" else None
    if same_as is not None and same_as not in candidates:
        raise BadInput("Say which of the earlier operations this call is the same as.")
    if (decision, same_as) == (hold.state, hold.operation_id):
        raise Conflict(f"{hold.decided_by} has decided this already.")
    if not evidence.strip():
        raise BadInput(NO_REASON)
    return _create(source_name, hold, decision, by, same_as, evidence)


def why_final(source: SourceConfig, call: Call) -> str | None:
    """Returns why a call can no longer be settled or corrected, or None if it still can."""
    with operations.opened(source) as session:
        return _why_final(session, call)


def _why_final(session: Session | None, call: Call) -> str | None:
    if isinstance(call, Recorded):
        if call.running:
            return _RUNNING
        return (
            f"This operation is already {call.state}, by the source's own record."
            if call.settled and not call.settled_by
            else None
        )
    if session is None:
        return None
    if isinstance(call, Hold):
        later = "WHERE subject = ? AND created_at > ?"
        if call.state != "open" and (call.used or holds.select(session, later, [call.subject, call.created_at])):
            return f"{call.decided_by} has decided this already, and the agent has made the call again since."
        return None
    if not call.settled:
        return None
    if not call.settled_by or any(attempt.state == "succeeded" for attempt in tables.attempts(session, call.id)):
        return f"This operation is already {call.state}, by the agent's own record."
    if not call.owed_in:
        return f"This operation is already {call.state}, and the agent has been given its result."
    if tables.operations(session, "WHERE compensates = ? AND state <> 'failed'", [call.id]):
        return f"This operation is already {call.state}, and has been compensated."
    return None


def _must_be_open(source: SourceConfig, call: Call) -> None:
    if reason := why_final(source, call):
        raise Conflict(reason)


def _version(call: Call) -> str:
    """Returns a digest of a call that changes with each attempt and with each settlement."""
    if isinstance(call, Hold):
        return key_of(call.state, call.operation_id or "", call.decided_by or "", call.evidence or "")
    return key_of(repr(call.deadline), repr(call.updated_at) if call.settled else "")


def _digest(settlement: Settlement) -> str:
    asked = settlement.operation_id, settlement.seen, settlement.outcome, settlement.reason
    return review.digest_of("settlement", settlement.pk, *asked)


def _create(source: str, call: Call, outcome: str, by: User, result: Any, evidence: str) -> Settlement:
    place = {"source": source, "operation_id": call.id}
    with transaction.atomic():
        settlement = Settlement.objects.create(
            **place,
            thread_id=call.thread_id or "",
            state=SettlementState.NEW if outcome in _SENDING else SettlementState.QUEUED,
            created_by=by,
            outcome=outcome,
            result=result,
            reason=mask_text(evidence.strip()),
            seen=_version(call),
        )
        if outcome not in _SENDING:
            _enqueue(settlement)  # first: a worker locks its run before the audit log
        settlement.audit(by, "requested", operation=call.id, outcome=outcome, evidence=settlement.reason)
        for earlier in (
            Settlement.objects.filter(**place, state=SettlementState.PROPOSED) if outcome != "lookup" else ()
        ):
            earlier.move(
                [SettlementState.PROPOSED], SettlementState.CANCELLED, by, message="A later settlement took its place."
            )
        if outcome in _SENDING:
            review.open_review(settlement, SettlementState.NEW, _digest(settlement))
    return settlement


def _enqueue(settlement: Settlement) -> None:
    lock = key_of("operation", settlement.operation_id)
    enqueue(
        "settle",
        settlement.pk,
        lock,
        "Someone is settling this call already. Try again when that has finished.",
        settlement.source,
    )


def _call_of(session: Session | None, settlement: Settlement) -> Call:
    supplier = recorded.thread_of(settlement.operation_id) is not None and supplier_of(config.source(settlement.source))
    if supplier and (found := recorded.find(supplier, settlement.operation_id)):
        return found[0]
    select = holds.select if settlement.outcome in holds.DECISIONS else tables.operations
    for call in select(session, "WHERE id = ?", [settlement.operation_id]) if session else ():
        return call
    raise Conflict("The ledger no longer has this call.")


def _has_changed(session: Session | None, call: Call, settlement: Settlement) -> bool:
    return _version(call) != settlement.seen or _why_final(session, call) is not None


def must_be_current(settlement: Settlement) -> None:
    """Marks a proposed settlement as refused and raises `Conflict` if its call has changed."""
    with operations.opened(reconciliation.writable(settlement.source)) as session:
        call = _call_of(session, settlement)
        changed = _has_changed(session, call, settlement)
    if changed:
        settlement.move([SettlementState.PROPOSED], SettlementState.REFUSED, message=_CHANGED)
        raise Conflict(_CHANGED)


def approve(settlement: Settlement, digest: str, *, by: User) -> None:
    review.approve(settlement, digest, by, lambda: must_be_current(settlement), lambda: _enqueue(settlement))


def perform(subject: str, claim: Claim) -> None:
    settlement = Settlement.find(subject)
    source = reconciliation.writable(settlement.source)
    if settlement.outcome == "lookup":
        _must_still_be_allowed(settlement)
        if not reconciliation.run(source, operations.find(source, settlement.operation_id)[0], "lookup", claim)[
            "found"
        ]:
            raise Conflict(NOT_FOUND)
    else:
        with operations.opened(source, write=True) as session:
            _write(session, settlement)
    with claim.finishing():
        settlement.move(WORKING, SettlementState.APPLIED)


def _must_still_be_allowed(settlement: Settlement) -> None:
    if settlement.outcome in _SENDING:
        if _digest(settlement) != settlement.digest:
            raise Conflict("This settlement lets a call be sent, and nobody has approved that. Propose it again.")
        review.must_still_hold(settlement)
    elif not allowed(settlement.created_by, "operator", settlement.place):
        raise Conflict(f"{settlement.created_by.name} no longer has the operator role.")


def _write(session: Session | None, settlement: Settlement) -> None:
    call = _call_of(session, settlement)
    if isinstance(call, Recorded):  # the settlement's own row is all that there is to write
        _must_still_be_allowed(settlement)
        if _has_changed(session, call, settlement):
            raise Conflict(_CHANGED)
        return
    assert session
    if isinstance(session, PostgresSession) and isinstance(call, Operation) and call.owed_in:
        session.rows(storage.locking(call.owed_in))  # the agent holds this while it decides whether to send
        call = _call_of(session, settlement)
    by = settlement.signatures
    outcome, evidence = settlement.outcome, settlement.reason.replace("\0", "")
    if _version(call) != settlement.seen and (call.state, call.evidence) == (outcome, evidence):
        return  # by a worker that died before it could say so
    _must_still_be_allowed(settlement)
    if _has_changed(session, call, settlement):
        raise Conflict(_CHANGED)
    if isinstance(call, Hold):
        written = holds.decide(session, call, outcome, settlement.result, by, evidence)
    else:
        result = json.dumps(settlement.result) if outcome == "confirmed" else None
        written = tables.settle(session, call, outcome, result, by, evidence)
    if not written:
        raise Conflict(_CHANGED)


def describe(settlement: Settlement) -> dict[str, Any]:
    review.expire_if_due(settlement)
    return {**review.describe(settlement), "operation_id": settlement.operation_id, "outcome": settlement.outcome}


def give_up(subject: str, problem: Problem) -> None:
    Settlement.find(subject).move(WORKING, SettlementState.REFUSED, message=str(problem))
