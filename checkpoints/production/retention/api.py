"""The API's routes for prunes, erasures, holds and state shapes."""

from typing import Any

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug.access import places, visibility
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.web.schemas import Limit, Offset
from checkpoints.production.batches import shapes
from checkpoints.production.batches.schemas import ShapeListReply
from checkpoints.production.common.api import Description, add_review_routes
from checkpoints.production.common.schemas import ThreadWithReason
from checkpoints.production.models import Hold, HoldState, Prune
from checkpoints.production.retention import holds
from checkpoints.production.retention import lifecycle as prunes
from checkpoints.production.retention.schemas import (
    PruneReply,
    PruneRequest,
    PruneSummaryReply,
    PruneThreadReply,
    RetentionHoldReply,
)

router = Router(tags=["retention and schema changes"], exclude_unset=True)


@router.post("/prunes", response={201: PruneReply})
@requires("operator", on=places.source)
def propose_prune(request: HttpRequest, body: PruneRequest) -> Any:
    """Proposes to delete old threads. The `plan` appears once the state is `proposed`.

    With `every`, the approval makes the prune a standing policy.
    """
    return Status(201, prunes.describe(prunes.propose(**body.model_dump(), by=user_of(request))[0]))


@router.post("/erasures", response={201: PruneReply})
@requires("operator", on=places.thread)
def propose_erasure(request: HttpRequest, body: ThreadWithReason) -> Any:
    """Proposes to erase one thread, whatever its age. The reply is a prune."""
    return Status(201, prunes.describe(prunes.propose_erasure(**body.model_dump(), by=user_of(request))[0]))


@router.get("/prunes/{id}/threads", response=list[PruneThreadReply])
@requires("viewer", on=places.record(Prune))
def list_pruned_threads(request: HttpRequest, id: str, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
    """Returns the threads of a prune's plan, and what became of each."""
    return list(map(prunes.describe_thread, Prune.find(id).threads.order_by("pk")[offset : offset + limit]))


@router.post("/prunes/{id}/stop", response=PruneReply)
@requires("operator", on=places.record(Prune))
def stop_prune(request: HttpRequest, id: str) -> dict[str, Any]:
    """Stops a prune from deleting any more. If the prune is a standing policy, this ends the policy."""
    prunes.stop(found := Prune.find(id), by=user_of(request))
    return prunes.describe(found)


@router.get("/retention-holds", response=list[RetentionHoldReply])
@requires("viewer", on=places.anywhere)
def list_retention_holds(
    request: HttpRequest, source: str = "", offset: Offset = 0, limit: Limit = 50
) -> list[RetentionHoldReply]:
    """Returns the holds that are active."""
    found = Hold.latest(source).filter(visibility.records(user_of(request)), state=HoldState.ACTIVE)
    return list(map(RetentionHoldReply.of, found[offset : offset + limit]))


@router.post("/retention-holds", response={201: RetentionHoldReply})
@requires("operator", on=places.thread)
def place_retention_hold(request: HttpRequest, body: ThreadWithReason) -> Any:
    """Puts a thread on hold. Retention leaves the thread alone until the hold is released."""
    return Status(201, RetentionHoldReply.of(holds.place(**body.model_dump(), by=user_of(request))))


@router.post("/retention-holds/{id}/release", response=RetentionHoldReply)
@requires("operator", on=places.record(Hold))
def release_retention_hold(request: HttpRequest, id: str) -> RetentionHoldReply:
    """Releases a hold. Only an approver may release a hold that another person placed."""
    holds.release(found := Hold.find(id), by=user_of(request))
    return RetentionHoldReply.of(found)


@router.get("/sources/{source}/shapes", response=ShapeListReply)
@requires("viewer", on=places.source)
def list_shapes(request: HttpRequest, source: str) -> dict[str, Any]:
    """Returns the state shapes and schema markers among unfinished threads.

    To migrate the threads of a shape, give its `id` to a batch as `shape`.
    """
    return shapes.of_source(source).as_json()


add_review_routes(
    router,
    "prunes",
    Prune,
    approve=prunes.approve,
    bring_up_to_date=review.expire_if_due,
    in_lists=Description(PruneSummaryReply, prunes.brief),
    in_full=Description(PruneReply, prunes.describe),
)
