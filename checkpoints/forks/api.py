from typing import Any, Literal

from django.http import HttpRequest, HttpResponse
from ninja import Router, Status

from agentdebug.access.masking import mask
from agentdebug.access.roles import user_of
from agentdebug.parameters import Body, Limit, Offset
from checkpoints.forks import exporting, fakes, forking, replaying
from checkpoints.forks.models import AT_ONCE, ONE_STEP, Fork, Replay
from checkpoints.forks.views import download
from checkpoints.threads.reading import note_read

router = Router(tags=["sandbox"])


class Stopping(Body):
    pause: Literal["at_once", "after_a_step"] | None = None
    until: str | None = None  # a node to pause before

    def place(self) -> str:
        return {"at_once": AT_ONCE, "after_a_step": ONE_STEP}[self.pause] if self.pause else self.until or ""


class Live(Body):
    prompt: str | None = None
    model: str | None = None
    temperature: float | None = None
    max_calls: int | None = None


class ForkRequest(Stopping):
    source: str
    thread_id: str
    at: str | None = None
    set: dict[str, Any] = {}
    as_node: str | None = None
    fakes: dict[str, Any] = {}
    fake_set: str | None = None
    follow: bool = False
    context: dict[str, Any] | None = None
    live: Live | None = None


class Answers(Stopping):
    answers: dict[str, Any] = {}


class Expectation(Body):
    outcome: str | None = None
    values: dict[str, Any] | None = None


class Fakes(Body):
    fakes: dict[str, Any]


class ReplayRequest(Body):
    source: str
    status: str = ""
    limit: int = 100


@router.post("/forks", response={201: dict[str, Any]})
def create_fork(request: HttpRequest, body: ForkRequest) -> Any:
    """Its history is read like any thread's, from the source `sandbox`."""
    asked = forking.Experiment(
        at=body.at or "",
        values=body.set,
        as_node=body.as_node or "",
        fakes=body.fakes,
        fake_set=body.fake_set or "",
        follow=body.follow,
        context=body.context,
        live=body.live.model_dump() if body.live else None,
        until=body.place(),
    )
    return Status(201, forking.describe(forking.create(body.source, body.thread_id, asked, by=user_of(request))[0]))


@router.get("/forks")
def list_forks(
    request: HttpRequest, source: str = "", thread_id: str = "", offset: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    return [forking.describe(fork) for fork in Fork.latest(source, thread_id)[offset : offset + limit]]


@router.get("/forks/{fork_id}")
def get_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    return forking.describe(Fork.find(fork_id))


@router.delete("/forks/{fork_id}")
def delete_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """Another person's takes the approver role."""
    forking.delete(Fork.find(fork_id), by=user_of(request))
    return {"id": fork_id, "state": "deleted"}


@router.get("/forks/{fork_id}/steps/{int:number}")
def get_step(request: HttpRequest, fork_id: str, number: int) -> dict[str, Any]:
    """One of its `steps`, counted from 0, with its model requests, traceback and output."""
    detail = forking.step_detail(Fork.find(fork_id), number)
    note_read(user_of(request), "sandbox", fork_id)
    return detail


@router.post("/forks/{fork_id}/answer")
def answer_fork(request: HttpRequest, fork_id: str, body: Answers) -> dict[str, Any]:
    """`answers` maps the `key` of each of its `asks` to a value. A paused fork needs none."""
    fork = Fork.find(fork_id)
    forking.answer(fork, body.answers, body.place(), by=user_of(request))
    return forking.describe(fork)


@router.post("/forks/{fork_id}/cancel")
def cancel_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    forking.cancel(fork := Fork.find(fork_id), by=user_of(request))
    return forking.describe(fork)


@router.post("/forks/{fork_id}/export")
def export_fork(request: HttpRequest, fork_id: str, body: Expectation) -> HttpResponse:
    """A zip of the masked thread and a pytest. By default it expects what the fork did, or no error if it failed."""
    fork = Fork.find(fork_id)
    expected = {**exporting.suggested(fork), **body.model_dump(exclude_none=True)}
    return download(fork, exporting.archive(fork, **expected, by=user_of(request)))


@router.get("/sources/{source}/fakes")
def list_fake_sets(request: HttpRequest, source: str) -> dict[str, Any]:
    return {name: mask(found) for name, found in fakes.sets_of(source).items()}


@router.put("/sources/{source}/fakes/{name}")
def save_fake_set(request: HttpRequest, source: str, name: str, body: Fakes) -> dict[str, Any]:
    """It belongs to the source's project. An empty set is deleted."""
    fakes.save_set(source, name, body.fakes, by=user_of(request))
    return {"name": name}


@router.post("/replays", response={201: dict[str, Any]})
def create_replay(request: HttpRequest, body: ReplayRequest) -> Any:
    """Runs the newest threads again under today's code."""
    return Status(
        201, replaying.describe(replaying.of_listed(body.source, body.status, body.limit, by=user_of(request)))
    )


@router.get("/replays/{replay_id}")
def get_replay(request: HttpRequest, replay_id: str) -> dict[str, Any]:
    replay = Replay.find(replay_id)
    return {**replaying.describe(replay), "results": replaying.results(replay)}


@router.post("/replays/{replay_id}/cancel")
def cancel_replay(request: HttpRequest, replay_id: str) -> dict[str, Any]:
    forking.cancel(replay := Replay.find(replay_id), by=user_of(request))
    return replaying.describe(replay)
