from typing import Any

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.parameters import Approval, Body, Limit, Offset, Rejection
from checkpoints.repairs import interventions, repairing, resuming
from checkpoints.repairs.models import Repair, Resume
from checkpoints.repairs.preflight import preflight
from checkpoints.threads.reading import note_read
from checkpoints.threads.registry import store_named

router = Router(tags=["repairs and resumes"])


class RepairRequest(Body):
    source: str
    thread_id: str
    set: dict[str, Any] = {}
    reason: str
    head: str | None = None
    as_node: str | None = None


class ResumeRequest(Body):
    source: str
    thread_id: str
    answers: dict[str, Any] = {}
    reason: str = ""
    head: str | None = None


@router.post("/repairs", response={201: dict[str, Any]})
@requires("operator", on=places.thread)
def propose_repair(request: HttpRequest, body: RepairRequest) -> Any:
    """It is rehearsed first. Its `digest` and `changes` appear once it is `proposed`."""
    options = {"as_node": body.as_node or "", "head": body.head or ""}
    repair = repairing.propose(body.source, body.thread_id, body.set, body.reason, **options, by=user_of(request))
    return Status(201, repairing.describe(repair))


@router.post("/resumes", response={201: dict[str, Any]})
@requires("operator", on=places.thread)
def propose_resume(request: HttpRequest, body: ResumeRequest) -> Any:
    """`answers` maps interrupt ids to values. 409 if the preflight blocks it."""
    resume = resuming.propose(
        body.source, body.thread_id, body.answers, body.reason, head=body.head or "", by=user_of(request)
    )
    return Status(201, resuming.describe(resume))


@router.get("/sources/{source}/preflight")
@requires("viewer", on=places.thread)
def get_preflight(request: HttpRequest, source: str, id: str) -> dict[str, Any]:
    store = store_named(source)
    with store.read() as reader:
        plan = preflight(store, reader, id)
    note_read(user_of(request), source, id)
    return plan.as_json()


def _add_routes(plural: str, model: Any, use_cases: Any, bring_up_to_date: Any) -> None:
    """Repairs and resumes are listed, read, approved and rejected alike."""

    @router.get(f"/{plural}", operation_id=f"list_{plural}", url_name=f"list_{plural}", summary=f"List {plural}")
    @requires("viewer")
    def listed(
        request: HttpRequest,
        source: str = "",
        thread_id: str = "",
        offset: Offset = 0,
        limit: Limit = 50,
    ) -> list[dict[str, Any]]:
        return [interventions.describe(found) for found in model.latest(source, thread_id)[offset : offset + limit]]

    @router.get(f"/{plural}/{{id}}", operation_id=f"get_{plural[:-1]}", url_name=f"get_{plural}")
    @requires("viewer", on=places.record(model))
    def get(request: HttpRequest, id: str) -> Any:
        found = model.find(id)
        bring_up_to_date(found)
        return use_cases.describe(found)

    @router.post(f"/{plural}/{{id}}/approve", operation_id=f"approve_{plural[:-1]}", url_name=f"approve_{plural}")
    @requires("approver", on=places.record(model))
    def approve(request: HttpRequest, id: str, body: Approval) -> Any:
        """403 for the proposer or a lesser role; 409 if it is stale, or the digest is not its own."""
        found = model.find(id)
        use_cases.approve(found, body.digest, by=user_of(request))
        return use_cases.describe(found)

    @router.post(f"/{plural}/{{id}}/reject", operation_id=f"reject_{plural[:-1]}", url_name=f"reject_{plural}")
    @requires("operator", on=places.record(model))
    def reject(request: HttpRequest, id: str, body: Rejection) -> Any:
        found = model.find(id)
        review.reject(found, body.note, user_of(request))
        return use_cases.describe(found)


_add_routes("repairs", Repair, repairing, repairing.bring_up_to_date)
_add_routes("resumes", Resume, resuming, interventions.bring_up_to_date)
