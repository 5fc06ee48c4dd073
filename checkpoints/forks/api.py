from typing import Any

from django.http import HttpRequest
from ninja import Router, Status

from agentdebug.access.roles import user_of
from agentdebug.parameters import Body, Limit, Offset
from checkpoints.forks import forking
from checkpoints.forks.models import Fork

router = Router(tags=["forks"])


class ForkRequest(Body):
    source: str
    thread_id: str
    at: str | None = None
    set: dict[str, Any] = {}
    as_node: str | None = None
    fakes: dict[str, Any] = {}
    follow: bool = False


class Answers(Body):
    answers: dict[str, Any] = {}


@router.post("/forks", response={201: dict[str, Any]})
def create_fork(request: HttpRequest, body: ForkRequest) -> Any:
    """Its history is read like any thread's, from the source `sandbox`."""
    fork, _ = forking.create(
        body.source,
        body.thread_id,
        at=body.at or "",
        values=body.set,
        as_node=body.as_node or "",
        fakes=body.fakes,
        follow=body.follow,
        by=user_of(request),
    )
    return Status(201, forking.describe(fork))


@router.get("/forks")
def list_forks(
    request: HttpRequest,
    source: str = "",
    thread_id: str = "",
    offset: Offset = 0,
    limit: Limit = 50,
) -> list[dict[str, Any]]:
    return [forking.describe(fork) for fork in Fork.latest(source, thread_id)[offset : offset + limit]]


@router.get("/forks/{fork_id}")
def get_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    return forking.describe(Fork.find(fork_id))


@router.post("/forks/{fork_id}/answer")
def answer_fork(request: HttpRequest, fork_id: str, body: Answers) -> dict[str, Any]:
    """`answers` maps the `key` of each of its `asks` to a value."""
    fork = Fork.find(fork_id)
    forking.answer(fork, body.answers, by=user_of(request))
    return forking.describe(fork)
