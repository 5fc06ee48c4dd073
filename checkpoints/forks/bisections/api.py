"""The API for bisections."""

from typing import Any

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.web.schemas import Limit, Offset
from checkpoints.forks import lifecycle as forks
from checkpoints.forks import visibility
from checkpoints.forks.bisections import lifecycle as bisections
from checkpoints.forks.bisections.schemas import BisectionReply, BisectionRequest
from checkpoints.forks.inputs import bases
from checkpoints.forks.models import Bisection

router = Router(tags=["sandbox"])
_BISECTION = places.record(Bisection, "bisection_id")


@router.post("/bisections", response={201: BisectionReply})
@requires("operator", on=places.thread)
def create_bisection(request: HttpRequest, body: BisectionRequest) -> Any:
    """Runs forks until it has the commit, the values or the step that decide a thread's outcome."""
    asked = bisections.Question(**{**body.model_dump(exclude={"source", "thread_id"}), "base": bases.ref(body.base)})
    made, _ = bisections.create(body.source, body.thread_id, asked, by=user_of(request))
    return Status(201, bisections.describe(made))


@router.get("/bisections", response=list[BisectionReply])
@requires("viewer", on=places.anywhere)
def list_bisections(
    request: HttpRequest, source: str = "", thread_id: str = "", offset: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    """Lists the bisections that you may see, newest first."""
    found = visibility.bisections_for(user_of(request), source, thread_id)
    return [bisections.describe(bisection) for bisection in found[offset : offset + limit]]


@router.get("/bisections/{bisection_id}", response=BisectionReply)
@requires("viewer", on=_BISECTION)
def get_bisection(request: HttpRequest, bisection_id: str) -> dict[str, Any]:
    """Returns a bisection, with each fork that it has tried so far."""
    return bisections.describe(Bisection.find(bisection_id))


@router.post("/bisections/{bisection_id}/cancel", response=BisectionReply)
@requires("operator", on=_BISECTION)
def cancel_bisection(request: HttpRequest, bisection_id: str) -> dict[str, Any]:
    """Stops a bisection and the forks that it is running."""
    forks.cancel(bisection := Bisection.find(bisection_id), by=user_of(request))
    return bisections.describe(bisection)
