from typing import Any

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug.access import places, visibility
from agentdebug.access.roles import requires, user_of
from agentdebug.approvals import review
from agentdebug.web.schemas import Body, Limit, Offset
from checkpoints.production.batches import shapes
from checkpoints.production.common.api import Thread, add_review_routes
from checkpoints.production.models import Hold, HoldState, Prune
from checkpoints.production.retention import holds
from checkpoints.production.retention import lifecycle as prunes

router = Router(tags=["retention and schema changes"])


class PruneRequest(Body):
    source: str
    older_than: str
    reason: str
    keep_last: int = 0
    every: str = ""


class ThreadWithReason(Thread):
    reason: str


@router.post("/prunes", response={201: dict[str, Any]})
@requires("operator", on=places.source)
def propose_prune(request: HttpRequest, body: PruneRequest) -> Any:
    """Its `plan` appears once it is `proposed`. With `every`, the approval makes it a standing policy."""
    return Status(201, prunes.describe(prunes.propose(**body.model_dump(), by=user_of(request))[0]))


@router.post("/erasures", response={201: dict[str, Any]})
@requires("operator", on=places.thread)
def propose_erasure(request: HttpRequest, body: ThreadWithReason) -> Any:
    """A prune of one thread, whatever its age."""
    return Status(201, prunes.describe(prunes.propose_erasure(**body.model_dump(), by=user_of(request))[0]))


@router.get("/prunes/{id}/threads")
@requires("viewer", on=places.record(Prune))
def list_pruned_threads(request: HttpRequest, id: str, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
    return list(map(prunes.describe_thread, Prune.find(id).threads.order_by("pk")[offset : offset + limit]))


@router.post("/prunes/{id}/stop")
@requires("operator", on=places.record(Prune))
def stop_prune(request: HttpRequest, id: str) -> dict[str, Any]:
    """Ends its deleting, and its standing as a policy."""
    prunes.stop(found := Prune.find(id), by=user_of(request))
    return prunes.describe(found)


@router.get("/retention-holds")
@requires("viewer", on=places.anywhere)
def list_retention_holds(
    request: HttpRequest, source: str = "", offset: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    found = Hold.latest(source).filter(visibility.records(user_of(request)), state=HoldState.ACTIVE)
    return list(map(holds.describe, found[offset : offset + limit]))


@router.post("/retention-holds", response={201: dict[str, Any]})
@requires("operator", on=places.thread)
def place_retention_hold(request: HttpRequest, body: ThreadWithReason) -> Any:
    """Retention leaves the thread alone until this is released."""
    return Status(201, holds.describe(holds.place(**body.model_dump(), by=user_of(request))))


@router.post("/retention-holds/{id}/release")
@requires("operator", on=places.record(Hold))
def release_retention_hold(request: HttpRequest, id: str) -> dict[str, Any]:
    holds.release(found := Hold.find(id), by=user_of(request))
    return holds.describe(found)


@router.get("/sources/{source}/shapes")
@requires("viewer", on=places.source)
def list_shapes(request: HttpRequest, source: str) -> dict[str, Any]:
    """The state shapes and schema markers among unfinished threads. Give one's `id` to a batch as `shape`."""
    return shapes.of_source(source).as_json()


add_review_routes(router, "prunes", Prune, prunes, review.expire_if_due, prunes.brief)
