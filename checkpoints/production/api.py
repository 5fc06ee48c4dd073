"""The API's routes for repairs, resumes, quarantines, batches and the recovery report."""

from typing import Any

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.approvals.schemas import ProposalReply
from checkpoints.production import upkeep
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.batches import proposals as batch_proposals
from checkpoints.production.batches.schemas import BatchReply, BatchRequest
from checkpoints.production.common import interventions
from checkpoints.production.common.api import Description, add_review_routes
from checkpoints.production.common.schemas import InterventionReply, ThreadWithReason
from checkpoints.production.models import Batch, FenceChange, Repair, Resume
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.quarantine.schemas import (
    FenceChangeReply,
    FenceRequest,
    ProtectionReply,
    QuarantineReply,
    QuarantineStatusReply,
    ReleaseRequest,
)
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import proposals, undo
from checkpoints.production.repairs.schemas import RepairFixReply, RepairReply, RepairRequest, UndoRequest
from checkpoints.production.reports import recovery
from checkpoints.production.reports.schemas import ReportReply
from checkpoints.production.resumes import lifecycle as resumes
from checkpoints.production.resumes.preflight import preflight
from checkpoints.production.resumes.schemas import ResumePreflightReply, ResumeReply, ResumeRequest
from checkpoints.threads.registry import store_named

router = Router(tags=["repairs and resumes"], exclude_unset=True, by_alias=True)


@router.get("/sources/{source}/fixes", response=list[RepairFixReply])
@requires("viewer", on=places.thread)
def list_fixes(request: HttpRequest, source: str, id: str) -> list[RepairFixReply]:
    """Returns the repairs that the doctor suggests for a thread. To propose one, give its `id` as `fix`."""
    store = store_named(source)
    with store.read() as reader:
        found = proposals.fixes_for(store, interventions.case_of(store, reader, id))
    note_read(user_of(request), source, id)
    return [RepairFixReply.of(fix) for fix in found]


@router.post("/repairs", response={201: RepairReply})
@requires("operator", on=places.thread)
def propose_repair(request: HttpRequest, body: RepairRequest) -> Any:
    """Proposes a repair, which is rehearsed first.

    Its `digest` and `changes` appear once its state is `proposed`. Give `at` to rewind to an earlier checkpoint.
    """
    more = body.model_dump(exclude={"source", "thread_id", "set", "reason"}, exclude_none=True)
    repair = proposals.propose(body.source, body.thread_id, body.set, body.reason, **more, by=user_of(request))
    return Status(201, repairs.describe(repair))


@router.post("/repairs/{id}/undo", response={201: RepairReply})
@requires("operator", on=places.record(Repair))
def undo_repair(request: HttpRequest, id: str, body: UndoRequest) -> Any:
    """Proposes another repair that undoes this one. The new repair needs its own approval."""
    return Status(201, repairs.describe(undo.undo(Repair.find(id), body.reason, by=user_of(request))))


@router.get("/sources/{source}/preflight", response=ResumePreflightReply)
@requires("viewer", on=places.thread)
def get_preflight(request: HttpRequest, source: str, id: str) -> dict[str, Any]:
    """Says whether a thread can be resumed without repeating a side effect, and why."""
    store = store_named(source)
    with store.read() as reader:
        plan = preflight(store, reader, id)
    note_read(user_of(request), source, id)
    return plan.as_json()


@router.post("/resumes", response={201: ResumeReply})
@requires("operator", on=places.thread)
def propose_resume(request: HttpRequest, body: ResumeRequest) -> Any:
    """Proposes a resume. The answer is 409 if the preflight blocks it.

    `answers` maps interrupt ids to values. `context` is the graph's runtime context.
    """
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


@router.post("/resumes/{id}/cancel", response=ResumeReply)
@requires("operator", on=places.record(Resume))
def cancel_resume(request: HttpRequest, id: str) -> dict[str, Any]:
    """Cancels a resume. A resume that is running stays `cancelling` until its step has ended."""
    resumes.cancel(found := Resume.find(id), by=user_of(request))
    return resumes.describe(found)


@router.get("/sources/{source}/report", response=ReportReply)
@requires("viewer", on=places.thread)
def get_report(request: HttpRequest, source: str, id: str, since: str = "") -> dict[str, Any]:
    """Returns a thread's recovery report, with secrets masked."""
    return recovery.report(source, id, since, by=user_of(request))


@router.post("/quarantines", response={201: QuarantineReply})
@requires("operator", on=places.thread)
def quarantine_thread(request: HttpRequest, body: ThreadWithReason) -> Any:
    """Quarantines a thread, which stops its resumes at once.

    `reaches` names the SDK and the fence once a worker has told them.
    """
    mark = quarantines.quarantine(body.source, body.thread_id, body.reason, by=user_of(request))
    return Status(201, quarantines.describe(mark))


@router.post("/quarantines/release", response=QuarantineReply)
@requires("operator", on=places.thread)
def release_thread(request: HttpRequest, body: ReleaseRequest) -> dict[str, Any]:
    """Lifts a thread's quarantine. It stays `releasing` until a worker has told the SDK and the fence."""
    return quarantines.describe(quarantines.release(body.source, body.thread_id, body.reason, by=user_of(request)))


@router.get("/sources/{source}/quarantine", response=QuarantineStatusReply)
@requires("viewer", on=places.thread)
def get_quarantine(request: HttpRequest, source: str, id: str) -> dict[str, Any]:
    """Says whether a thread is quarantined, by whom and why."""
    found = quarantines.of_thread(store_named(source), id)
    return {"quarantined": found is not None, **(found or {})}


@router.get("/sources/{source}/protection", response=ProtectionReply)
@requires("viewer", on=places.source)
def get_protection(request: HttpRequest, source: str) -> dict[str, Any]:
    """Says how well the source is protected from other writers, and lists its quarantined threads."""
    store = store_named(source)
    return {**quarantines.protection(store), "quarantined": quarantines.of_source(store)}


@router.post("/sources/{source}/fence", response={202: FenceChangeReply})
@requires("admin", on=places.source)
def change_fence(request: HttpRequest, source: str, body: FenceRequest) -> Any:
    """Asks a worker to install or remove the database fence."""
    change, _ = quarantines.change_fence(source, body.install, by=user_of(request))
    return Status(202, FenceChangeReply.of(change))


@router.get("/fence-changes/{id}", response=FenceChangeReply)
@requires("viewer", on=places.record(FenceChange))
def get_fence_change(request: HttpRequest, id: str) -> FenceChangeReply:
    """Says whether the worker has changed the fence yet."""
    return FenceChangeReply.of(FenceChange.find(id))


@router.post("/batches", response={201: BatchReply})
@requires("operator", on=places.source)
def propose_batch(request: HttpRequest, body: BatchRequest) -> Any:
    """Proposes the same repair, or a resume, for many threads.

    Choose the threads with one of `group` (of the inbox), `shape`, `repaired_by` (a batch's id) and `thread_ids`.
    """
    choice = body.model_dump(include={"group", "shape", "repaired_by", "thread_ids"})
    threads, origin, _ = batch_proposals.chosen(body.source, **choice)
    asked = body.model_dump(include={"set", "as_node", "fix", "migration"})
    pace = body.model_dump(
        include={"per_minute", "failures_allowed", "include_uncertain", "pause_after_first", "contexts"}
    )
    batch = batch_proposals.propose(
        body.source, threads, origin, body.action, body.reason, asked, **pace, by=user_of(request)
    )
    return Status(201, BatchReply.of(batch))


@router.post("/batches/{id}/continue", response=BatchReply)
@requires("operator", on=places.record(Batch))
def continue_batch(request: HttpRequest, id: str) -> BatchReply:
    """Lets a batch go on that has paused after its first thread."""
    batches.go_on(found := Batch.find(id), by=user_of(request))
    return BatchReply.of(found)


@router.post("/batches/{id}/cancel", response=BatchReply)
@requires("operator", on=places.record(Batch))
def cancel_batch(request: HttpRequest, id: str) -> BatchReply:
    """Cancels a batch. The thread that is under way is left to end."""
    batches.cancel(found := Batch.find(id), by=user_of(request))
    return BatchReply.of(found)


get_repair = add_review_routes(
    router,
    "repairs",
    Repair,
    approve=repairs.approve,
    bring_up_to_date=repairs.bring_up_to_date,
    in_lists=Description(InterventionReply, interventions.describe),
    in_full=Description(RepairReply, repairs.describe),
    end_if_out_of_date=upkeep.end_if_out_of_date,
)
add_review_routes(
    router,
    "resumes",
    Resume,
    approve=resumes.approve,
    bring_up_to_date=interventions.bring_up_to_date,
    in_lists=Description(InterventionReply, interventions.describe),
    in_full=Description(ResumeReply, resumes.describe),
    end_if_out_of_date=upkeep.end_if_out_of_date,
)
add_review_routes(
    router,
    "batches",
    Batch,
    approve=batches.approve,
    bring_up_to_date=batches.bring_up_to_date,
    in_lists=Description(ProposalReply, review.describe),
    in_full=Description(BatchReply, BatchReply.of),
    end_if_out_of_date=upkeep.end_if_out_of_date,
)
