from typing import Any, Literal

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.web.schemas import Approval, Body, Limit, Offset, Rejection
from ledger import compensations, operations, owners, settlements
from ledger.models import Compensation, Settlement

router = Router(tags=["ledger"])


class SettlementRequest(Body):
    outcome: Literal["confirmed", "failed", "unknown"]
    evidence: str
    result: Any = None


class DecisionRequest(Body):
    decision: Literal["same", "new", "dismissed"]
    evidence: str
    operation_id: str = ""


class CompensationRequest(Body):
    source: str
    operation_id: str
    reason: str


@router.get("/sources/{source}/operations")
@requires("viewer", on=places.source)
def list_operations(
    request: HttpRequest,
    source: str,
    state: str = "",
    q: str = "",
    offset: Offset = 0,
    limit: Limit = 50,
) -> list[dict[str, Any]]:
    """`state` is unsettled, confirmed or failed. `q` is an operation id, business key, tool or thread id."""
    found = operations.search(config.source(source), state, q, offset, limit)
    return [operations.describe(source, operation) for operation in found or []]


@router.get("/sources/{source}/operations/{operation_id}")
@requires("viewer", on=owners.call)
def get_operation(request: HttpRequest, source: str, operation_id: str) -> dict[str, Any]:
    operation, attempts = operations.find(config.source(source), operation_id)
    if operation.thread_id:
        note_read(user_of(request), source, operation.thread_id)
    return operations.describe(source, operation, attempts)


@router.post("/sources/{source}/operations/{operation_id}/settle", response={202: dict[str, Any]})
@requires("operator", on=owners.call)
def settle_operation(request: HttpRequest, source: str, operation_id: str, body: SettlementRequest) -> Any:
    """`confirmed` needs the `result` that the agent is to get, `failed` an approval. `unknown` takes one back."""
    result = body.result if "result" in body.model_fields_set else settlements.NO_RESULT
    settlement = settlements.settle(source, operation_id, body.outcome, result, body.evidence, by=user_of(request))
    return Status(202, settlements.describe(settlement))


@router.post("/sources/{source}/operations/{operation_id}/lookup", response={202: dict[str, Any]})
@requires("operator", on=owners.call)
def look_up_operation(request: HttpRequest, source: str, operation_id: str) -> Any:
    """A worker runs the agent's own lookup, which can only confirm."""
    return Status(202, settlements.describe(settlements.look_up(source, operation_id, by=user_of(request))))


@router.get("/sources/{source}/holds")
@requires("viewer", on=places.source)
def list_holds(request: HttpRequest, source: str) -> list[dict[str, Any]]:
    """Calls that wait for a person's decision, oldest first."""
    return [operations.describe_hold(source, hold) for hold in operations.open_holds(config.source(source))]


@router.post("/sources/{source}/holds/{hold_id}/decide", response={202: dict[str, Any]})
@requires("operator", on=owners.call)
def decide_hold(request: HttpRequest, source: str, hold_id: str, body: DecisionRequest) -> Any:
    """`operation_id` says which of several `candidates` it is the same as. `new` needs an approval."""
    decided = settlements.decide(source, hold_id, body.decision, body.operation_id, body.evidence, by=user_of(request))
    return Status(202, settlements.describe(decided))


@router.get("/settlements/{settlement_id}")
@requires("viewer", on=places.record(Settlement, "settlement_id"))
def get_settlement(request: HttpRequest, settlement_id: str) -> dict[str, Any]:
    """A settling, lookup or decision. It is `queued` or `proposed` at first, and `applied` once it is in the ledger."""
    return settlements.describe(Settlement.find(settlement_id))


@router.post("/settlements/{settlement_id}/approve")
@requires("approver", on=places.record(Settlement, "settlement_id"))
def approve_settlement(request: HttpRequest, settlement_id: str, body: Approval) -> dict[str, Any]:
    settlements.approve(found := Settlement.find(settlement_id), body.digest, by=user_of(request))
    return settlements.describe(found)


@router.post("/settlements/{settlement_id}/reject")
@requires("operator", on=places.record(Settlement, "settlement_id"))
def reject_settlement(request: HttpRequest, settlement_id: str, body: Rejection) -> dict[str, Any]:
    review.reject(found := Settlement.find(settlement_id), body.note, user_of(request))
    return settlements.describe(found)


@router.post("/compensations", response={201: dict[str, Any]})
@requires("operator", on=owners.call)
def propose_compensation(request: HttpRequest, body: CompensationRequest) -> Any:
    return Status(
        201,
        compensations.describe(compensations.propose(body.source, body.operation_id, body.reason, by=user_of(request))),
    )


@router.get("/compensations")
@requires("viewer", on=places.source)
def list_compensations(
    request: HttpRequest, source: str, offset: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    """Newest first."""
    found = Compensation.latest(config.source(source).name)[offset : offset + limit]
    return [compensations.describe(compensation) for compensation in found]


@router.get("/compensations/{id}")
@requires("viewer", on=places.record(Compensation))
def get_compensation(request: HttpRequest, id: str) -> dict[str, Any]:
    return compensations.describe(Compensation.find(id))


@router.post("/compensations/{id}/approve")
@requires("approver", on=places.record(Compensation))
def approve_compensation(request: HttpRequest, id: str, body: Approval) -> dict[str, Any]:
    compensations.approve(found := Compensation.find(id), body.digest, by=user_of(request))
    return compensations.describe(found)


@router.post("/compensations/{id}/reject")
@requires("operator", on=places.record(Compensation))
def reject_compensation(request: HttpRequest, id: str, body: Rejection) -> dict[str, Any]:
    review.reject(found := Compensation.find(id), body.note, user_of(request))
    return compensations.describe(found)
