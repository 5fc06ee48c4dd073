from typing import Any, Literal

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug import config
from agentdebug.access.roles import user_of
from agentdebug.parameters import Body, Limit, Offset
from ledger import operations, settling

router = Router(tags=["ledger"])


class SettlementRequest(Body):
    outcome: Literal["confirmed", "failed"]
    evidence: str
    result: Any = None


@router.get("/sources/{source}/operations")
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
    return [operations.describe(operation) for operation in found or []]


@router.get("/sources/{source}/operations/{operation_id}")
def get_operation(request: HttpRequest, source: str, operation_id: str) -> dict[str, Any]:
    operation, attempts = operations.find(config.source(source), operation_id)
    return {**operations.describe(operation), "attempts": operations.describe_attempts(attempts)}


@router.post("/sources/{source}/operations/{operation_id}/settle", response={202: dict[str, Any]})
def settle_operation(request: HttpRequest, source: str, operation_id: str, body: SettlementRequest) -> Any:
    """A worker applies it. `result` is what the agent gets when it makes the call again."""
    settlement = settling.settle(source, operation_id, body.outcome, body.result, body.evidence, by=user_of(request))
    return Status(202, {"id": settlement.pk, "state": settlement.state})
