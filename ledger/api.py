"""The API for operations, held calls, settlements and compensations."""

from typing import Any

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.web.schemas import Approval, Limit, Offset, Rejection
from ledger import compensations, operations, owners, settlements
from ledger.models import Compensation, Settlement
from ledger.schemas import (
    CompensationReply,
    CompensationRequest,
    DecisionRequest,
    HeldCallReply,
    OperationReply,
    SettlementReply,
    SettlementRequest,
)

router = Router(tags=["ledger"])


@router.get("/sources/{source}/operations", response=list[OperationReply], exclude_unset=True)
@requires("viewer", on=places.source)
def list_operations(
    request: HttpRequest,
    source: str,
    state: str = "",
    q: str = "",
    offset: Offset = 0,
    limit: Limit = 50,
) -> list[dict[str, Any]]:
    """Lists a source's operations, newest first.

    `state` is unsettled, confirmed or failed. Unsettled operations come oldest first. `q` is an operation id, a
    business key, a tool or a thread id.
    """
    found = operations.search(config.source(source), state, q, offset, limit)
    return operations.describe_all(source, found or [])


@router.get("/sources/{source}/operations/{operation_id}", response=OperationReply, exclude_unset=True)
@requires("viewer", on=owners.call)
def get_operation(request: HttpRequest, source: str, operation_id: str) -> dict[str, Any]:
    """Returns an operation with its attempts."""
    operation, attempts = operations.find(config.source(source), operation_id)
    if operation.thread_id:
        note_read(user_of(request), source, operation.thread_id)
    return operations.describe(source, operation, attempts)


@router.post("/sources/{source}/operations/{operation_id}/settle", response={202: SettlementReply})
@requires("operator", on=owners.call)
def settle_operation(request: HttpRequest, source: str, operation_id: str, body: SettlementRequest) -> Any:
    """Records what became of an operation whose outcome is unknown.

    `confirmed` needs the `result` that the agent is to get. `failed` needs an approval, because it lets the agent send
    the call again. `unknown` takes an earlier settlement back.
    """
    result = body.result if "result" in body.model_fields_set else settlements.NO_RESULT
    settlement = settlements.settle(source, operation_id, body.outcome, result, body.evidence, by=user_of(request))
    return Status(202, settlements.describe(settlement))


@router.post("/sources/{source}/operations/{operation_id}/lookup", response={202: SettlementReply})
@requires("operator", on=owners.call)
def look_up_operation(request: HttpRequest, source: str, operation_id: str) -> Any:
    """Has a worker ask the provider, through the agent's own lookup. A lookup can only confirm an operation."""
    return Status(202, settlements.describe(settlements.look_up(source, operation_id, by=user_of(request))))


@router.get("/sources/{source}/holds", response=list[HeldCallReply])
@requires("viewer", on=places.source)
def list_holds(request: HttpRequest, source: str) -> list[dict[str, Any]]:
    """Lists the held calls that wait for a person's decision, oldest first."""
    return operations.describe_all(source, operations.open_holds(config.source(source)))


@router.post("/sources/{source}/holds/{hold_id}/decide", response={202: SettlementReply})
@requires("operator", on=owners.call)
def decide_hold(request: HttpRequest, source: str, hold_id: str, body: DecisionRequest) -> Any:
    """Decides whether a held call is the same as an earlier operation, a new one, or neither.

    For `same`, `operation_id` picks one of the call's `candidates`, if it has several. `new` needs an approval.
    """
    decided = settlements.decide(source, hold_id, body.decision, body.operation_id, body.evidence, by=user_of(request))
    return Status(202, settlements.describe(decided))


@router.get("/settlements/{settlement_id}", response=SettlementReply)
@requires("viewer", on=places.record(Settlement, "settlement_id"))
def get_settlement(request: HttpRequest, settlement_id: str) -> dict[str, Any]:
    """Returns a settlement, a lookup or a decision.

    Its state is `queued` or `proposed` at first, and `applied` once the ledger has it.
    """
    return settlements.describe(Settlement.find(settlement_id))


@router.post("/settlements/{settlement_id}/approve", response=SettlementReply)
@requires("approver", on=places.record(Settlement, "settlement_id"))
def approve_settlement(request: HttpRequest, settlement_id: str, body: Approval) -> dict[str, Any]:
    """Approves a settlement that lets a call be sent. Send the `digest` of the settlement that you reviewed."""
    settlements.approve(found := Settlement.find(settlement_id), body.digest, by=user_of(request))
    return settlements.describe(found)


@router.post("/settlements/{settlement_id}/reject", response=SettlementReply)
@requires("operator", on=places.record(Settlement, "settlement_id"))
def reject_settlement(request: HttpRequest, settlement_id: str, body: Rejection) -> dict[str, Any]:
    """Rejects a settlement, or withdraws your own. Rejecting another person's takes the approver role."""
    review.reject(found := Settlement.find(settlement_id), body.note, user_of(request))
    return settlements.describe(found)


@router.post("/compensations", response={201: CompensationReply})
@requires("operator", on=owners.call)
def propose_compensation(request: HttpRequest, body: CompensationRequest) -> Any:
    """Proposes to undo a confirmed operation with the agent's own `compensate` function."""
    proposed = compensations.propose(body.source, body.operation_id, body.reason, by=user_of(request))
    return Status(201, compensations.describe(proposed))


@router.get("/compensations", response=list[CompensationReply])
@requires("viewer", on=places.source)
def list_compensations(
    request: HttpRequest, source: str, offset: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    """Lists a source's compensations, newest first."""
    found = Compensation.latest(config.source(source).name)[offset : offset + limit]
    return [compensations.describe(compensation) for compensation in found]


@router.get("/compensations/{id}", response=CompensationReply)
@requires("viewer", on=places.record(Compensation))
def get_compensation(request: HttpRequest, id: str) -> dict[str, Any]:
    """Returns a compensation."""
    return compensations.describe(Compensation.find(id))


@router.post("/compensations/{id}/approve", response=CompensationReply)
@requires("approver", on=places.record(Compensation))
def approve_compensation(request: HttpRequest, id: str, body: Approval) -> dict[str, Any]:
    """Approves a compensation, which a worker then sends. Send the `digest` of the compensation that you reviewed."""
    compensations.approve(found := Compensation.find(id), body.digest, by=user_of(request))
    return compensations.describe(found)


@router.post("/compensations/{id}/reject", response=CompensationReply)
@requires("operator", on=places.record(Compensation))
def reject_compensation(request: HttpRequest, id: str, body: Rejection) -> dict[str, Any]:
    """Rejects a compensation, or withdraws your own. Rejecting another person's takes the approver role."""
    review.reject(found := Compensation.find(id), body.note, user_of(request))
    return compensations.describe(found)
