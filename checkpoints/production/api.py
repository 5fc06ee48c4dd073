from typing import Any, Literal

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.web.schemas import Body, Offset
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.batches import proposals as batch_proposals
from checkpoints.production.common import interventions
from checkpoints.production.common.api import Thread, add_review_routes
from checkpoints.production.models import Batch, FenceChange, Repair, Resume
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import proposals, undo
from checkpoints.production.reports import recovery
from checkpoints.production.resumes import lifecycle as resumes
from checkpoints.production.resumes.preflight import preflight
from checkpoints.threads.registry import store_named

router = Router(tags=["repairs and resumes"])


class RepairRequest(Thread):
    set: dict[str, Any] = {}
    insert: dict[str, Any] = {}
    remove: list[str] = []
    reason: str
    head: str | None = None
    as_node: str | None = None
    goto: list[str] = []
    at: str = ""
    fix: str = ""
    fork: str = ""
    migration: str = ""


class ResumeRequest(Thread):
    answers: dict[str, Any] = {}
    context: dict[str, Any] | None = None
    reason: str = ""
    head: str | None = None


class UndoRequest(Body):
    reason: str = ""


class QuarantineRequest(Thread):
    reason: str


class FenceRequest(Body):
    install: bool = True


class BatchRequest(Body):
    source: str
    action: Literal["repair", "resume"]
    reason: str
    group: Offset = 0
    shape: str = ""
    repaired_by: Offset = 0
    thread_ids: list[str] = []
    set: dict[str, Any] = {}
    as_node: str = ""
    fix: str = ""
    migration: str = ""
    per_minute: float = 30
    failures_allowed: int = 0
    include_uncertain: bool = False
    pause_after_first: bool = False
    contexts: dict[str, dict[str, Any]] = {}


@router.get("/sources/{source}/fixes")
@requires("viewer", on=places.thread)
def list_fixes(request: HttpRequest, source: str, id: str) -> list[dict[str, Any]]:
    """The repairs that the thread's findings call for. Propose one by giving its `id` as `fix`."""
    store = store_named(source)
    with store.read() as reader:
        found = proposals.fixes_for(store, interventions.case_of(store, reader, id))
    note_read(user_of(request), source, id)
    return [proposals.describe_fix(fix) for fix in found]


@router.post("/repairs", response={201: dict[str, Any]})
@requires("operator", on=places.thread)
def propose_repair(request: HttpRequest, body: RepairRequest) -> Any:
    """It is rehearsed first. Its `digest` and `changes` appear once it is `proposed`. `at` rewinds."""
    more = body.model_dump(exclude={"source", "thread_id", "set", "reason"}, exclude_none=True)
    repair = proposals.propose(body.source, body.thread_id, body.set, body.reason, **more, by=user_of(request))
    return Status(201, repairs.describe(repair))


@router.post("/repairs/{id}/undo", response={201: dict[str, Any]})
@requires("operator", on=places.record(Repair))
def undo_repair(request: HttpRequest, id: str, body: UndoRequest) -> Any:
    """Proposes another repair, which needs its own approval."""
    return Status(201, repairs.describe(undo.undo(Repair.find(id), body.reason, by=user_of(request))))


@router.get("/sources/{source}/preflight")
@requires("viewer", on=places.thread)
def get_preflight(request: HttpRequest, source: str, id: str) -> dict[str, Any]:
    store = store_named(source)
    with store.read() as reader:
        plan = preflight(store, reader, id)
    note_read(user_of(request), source, id)
    return plan.as_json()


@router.post("/resumes", response={201: dict[str, Any]})
@requires("operator", on=places.thread)
def propose_resume(request: HttpRequest, body: ResumeRequest) -> Any:
    """`answers` maps interrupt ids to values. `context` is the graph's. 409 if the preflight blocks it."""
    resume = resumes.propose(
        body.source,
        body.thread_id,
        body.answers,
        body.reason,
        head=body.head or "",
        context=body.context,
        by=user_of(request),
    )
    return Status(201, resumes.describe(resume))


@router.post("/resumes/{id}/cancel")
@requires("operator", on=places.record(Resume))
def cancel_resume(request: HttpRequest, id: str) -> dict[str, Any]:
    """One that is running is `cancelling` until its step has ended."""
    resumes.cancel(found := Resume.find(id), by=user_of(request))
    return resumes.describe(found)


@router.get("/sources/{source}/report")
@requires("viewer", on=places.thread)
def get_report(request: HttpRequest, source: str, id: str, since: str = "") -> dict[str, Any]:
    """The recovery report, masked."""
    return recovery.report(source, id, since, by=user_of(request))


@router.post("/quarantines", response={201: dict[str, Any]})
@requires("operator", on=places.thread)
def quarantine_thread(request: HttpRequest, body: QuarantineRequest) -> Any:
    """Our resumes stop at once. `reaches` names the SDK and the fence once a worker has told them."""
    mark = quarantines.quarantine(body.source, body.thread_id, body.reason, by=user_of(request))
    return Status(201, quarantines.describe(mark))


@router.post("/quarantines/release")
@requires("operator", on=places.thread)
def release_thread(request: HttpRequest, body: Thread) -> dict[str, Any]:
    return quarantines.describe(quarantines.release(body.source, body.thread_id, by=user_of(request)))


@router.get("/sources/{source}/quarantine")
@requires("viewer", on=places.thread)
def get_quarantine(request: HttpRequest, source: str, id: str) -> dict[str, Any]:
    found = quarantines.of_thread(store_named(source), id)
    return {"quarantined": found is not None, **(found or {})}


@router.get("/sources/{source}/protection")
@requires("viewer", on=places.source)
def get_protection(request: HttpRequest, source: str) -> dict[str, Any]:
    """`level` is detection, sdk or fence. With the threads that are quarantined."""
    store = store_named(source)
    return {**quarantines.protection(store), "quarantined": quarantines.of_source(store)}


@router.post("/sources/{source}/fence", response={202: dict[str, Any]})
@requires("admin", on=places.source)
def change_fence(request: HttpRequest, source: str, body: FenceRequest) -> Any:
    """A worker installs or removes the trigger."""
    change, _ = quarantines.change_fence(source, body.install, by=user_of(request))
    return Status(202, {"id": change.pk, "state": change.state, "message": change.message})


@router.get("/fence-changes/{id}")
@requires("viewer", on=places.record(FenceChange))
def get_fence_change(request: HttpRequest, id: str) -> dict[str, Any]:
    change = FenceChange.find(id)
    return {"id": change.pk, "state": change.state, "message": change.message}


@router.post("/batches", response={201: dict[str, Any]})
@requires("operator", on=places.source)
def propose_batch(request: HttpRequest, body: BatchRequest) -> Any:
    """The threads are those of an inbox `group`, of a state `shape`, `repaired_by` a batch, or `thread_ids`."""
    threads = batch_proposals.chosen(
        body.source, **body.model_dump(include={"group", "shape", "repaired_by", "thread_ids"})
    )[:2]
    asked = body.model_dump(include={"set", "as_node", "fix", "migration"})
    pace = body.model_dump(
        include={"per_minute", "failures_allowed", "include_uncertain", "pause_after_first", "contexts"}
    )
    batch = batch_proposals.propose(body.source, *threads, body.action, body.reason, asked, **pace, by=user_of(request))
    return Status(201, batches.describe(batch))


@router.post("/batches/{id}/continue")
@requires("operator", on=places.record(Batch))
def continue_batch(request: HttpRequest, id: str) -> dict[str, Any]:
    batches.go_on(found := Batch.find(id), by=user_of(request))
    return batches.describe(found)


@router.post("/batches/{id}/cancel")
@requires("operator", on=places.record(Batch))
def cancel_batch(request: HttpRequest, id: str) -> dict[str, Any]:
    batches.cancel(found := Batch.find(id), by=user_of(request))
    return batches.describe(found)


add_review_routes(router, "repairs", Repair, repairs, repairs.bring_up_to_date, interventions.describe)
add_review_routes(router, "resumes", Resume, resumes, interventions.bring_up_to_date, interventions.describe)
add_review_routes(router, "batches", Batch, batches, batches.bring_up_to_date, review.describe)
