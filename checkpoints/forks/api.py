from itertools import islice
from typing import Any, Literal

from django.http import HttpRequest, HttpResponse
from ninja import Router, Status

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.masking import mask
from agentdebug.web.schemas import Body, Limit, Offset
from checkpoints.forks import lifecycle as forks
from checkpoints.forks import visibility
from checkpoints.forks.exports import archives
from checkpoints.forks.inputs import bases, fakes, fork_store
from checkpoints.forks.models import AT_ONCE, ONE_STEP, Fork, Replay
from checkpoints.forks.replays import lifecycle as replays
from checkpoints.forks.sandbox import compared
from checkpoints.forks.views import download
from checkpoints.threads.documents import change_json

router = Router(tags=["sandbox"])
_FORK, _REPLAY = places.record(Fork, "fork_id"), places.record(Replay, "replay_id")
_CHANGES = 1000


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
    memory: list[str] = []  # namespaces of long-term memory to copy, or `*`
    base: str = ""  # a git ref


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
    threads: list[str] = []  # in place of the newest
    base: str = ""  # a git ref
    live: bool = False


@router.post("/forks", response={201: dict[str, Any]})
@requires("operator", on=places.thread)
def create_fork(request: HttpRequest, body: ForkRequest) -> Any:
    """Its history is read like any thread's, from the source `sandbox`."""
    asked = forks.Experiment(
        at=body.at or "",
        values=body.set,
        as_node=body.as_node or "",
        fakes=body.fakes,
        fake_set=body.fake_set or "",
        follow=body.follow,
        context=body.context,
        live=body.live.model_dump() if body.live else None,
        until=body.place(),
        memory=body.memory,
        base=bases.ref(body.base),
    )
    return Status(201, forks.describe(forks.create(body.source, body.thread_id, asked, by=user_of(request))[0]))


@router.get("/forks")
@requires("viewer", on=places.anywhere)
def list_forks(
    request: HttpRequest, source: str = "", thread_id: str = "", offset: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    found = visibility.forks_for(user_of(request), source, thread_id)
    return [forks.describe(fork) for fork in found[offset : offset + limit]]


@router.get("/forks/{fork_id}")
@requires("viewer", on=_FORK)
def get_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    return forks.describe(visibility.fork_for(user_of(request), fork_id))


@router.delete("/forks/{fork_id}")
@requires("operator", on=_FORK)
def delete_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """Another person's takes the approver role."""
    forks.delete(visibility.fork_for(user_of(request), fork_id), by=user_of(request))
    return {"id": fork_id, "state": "deleted"}


@router.get("/forks/{fork_id}/steps/{int:number}")
@requires("viewer", on=_FORK)
def get_step(request: HttpRequest, fork_id: str, number: int) -> dict[str, Any]:
    """One of its `steps`, counted from 0, with its model requests, traceback and output."""
    detail = forks.step_detail(visibility.fork_for(user_of(request), fork_id), number)
    note_read(user_of(request), "sandbox", fork_id)
    return detail


@router.get("/forks/{fork_id}/memory")
@requires("viewer", on=_FORK)
def get_memory(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """The namespaces that it was given, and what it has put into its own Store or deleted there."""
    fork = visibility.fork_for(user_of(request), fork_id)
    note_read(user_of(request), "sandbox", fork_id)
    return {"namespaces": fork.memory, "writes": fork_store.changes(fork)}


@router.get("/forks/{fork_id}/comparison")
@requires("viewer", on=_FORK)
def get_comparison(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """The first step at which it differs from what it was copied from, and the differences there."""
    fork = visibility.fork_for(user_of(request), fork_id)
    with compared(fork) as comparison:
        found = comparison.divergence()
        differences = list(islice(comparison.changes(found["step"]), _CHANGES)) if found else []
    for opened in (fork.copied_from, ("sandbox", fork_id)):
        note_read(user_of(request), *opened)
    return {"divergence": mask(found), "changes": [change_json(change) for change in differences]}


@router.post("/forks/{fork_id}/answer")
@requires("operator", on=_FORK)
def answer_fork(request: HttpRequest, fork_id: str, body: Answers) -> dict[str, Any]:
    """`answers` maps the `key` of each of its `asks` to a value. A paused fork needs none."""
    fork = visibility.fork_for(user_of(request), fork_id)
    forks.answer(fork, body.answers, body.place(), by=user_of(request))
    return forks.describe(fork)


@router.post("/forks/{fork_id}/cancel")
@requires("operator", on=_FORK)
def cancel_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    forks.cancel(fork := visibility.fork_for(user_of(request), fork_id), by=user_of(request))
    return forks.describe(fork)


@router.post("/forks/{fork_id}/export")
@requires("operator", on=_FORK)
def export_fork(request: HttpRequest, fork_id: str, body: Expectation) -> HttpResponse:
    """A zip of the masked thread and a pytest. By default it expects what the fork did, or no error if it failed."""
    fork = visibility.fork_for(user_of(request), fork_id)
    expected = {**archives.suggested(fork), **body.model_dump(exclude_none=True)}
    return download(fork, archives.archive(fork, **expected, by=user_of(request)))


@router.get("/sources/{source}/fakes")
@requires("viewer", on=places.source)
def list_fake_sets(request: HttpRequest, source: str) -> dict[str, Any]:
    return {name: mask(found) for name, found in fakes.sets_of(source, by=user_of(request)).items()}


@router.put("/sources/{source}/fakes/{name}")
@requires("operator", on=places.source)
def save_fake_set(request: HttpRequest, source: str, name: str, body: Fakes) -> dict[str, Any]:
    """It belongs to the source's project. An empty set is deleted."""
    fakes.save_set(source, name, body.fakes, by=user_of(request))
    return {"name": name}


@router.post("/replays", response={201: dict[str, Any]})
@requires("operator", on=places.source)
def create_replay(request: HttpRequest, body: ReplayRequest) -> Any:
    """Runs the newest threads, or those named, again under today's code."""
    choices: dict[str, Any] = {"by": user_of(request), "base": bases.ref(body.base), "live": body.live}
    if body.threads:
        return Status(201, replays.describe(replays.of_named(body.source, body.threads, **choices)))
    return Status(201, replays.describe(replays.of_listed(body.source, body.status, body.limit, **choices)))


@router.get("/replays")
@requires("viewer", on=places.anywhere)
def list_replays(request: HttpRequest, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
    return [replays.describe(replay) for replay in visibility.replays_for(user_of(request))[offset : offset + limit]]


@router.get("/replays/{replay_id}")
@requires("viewer", on=_REPLAY)
def get_replay(request: HttpRequest, replay_id: str) -> dict[str, Any]:
    replay = Replay.find(replay_id)
    found = {"causes": replays.causes(replay), "bases": replays.bases(replay), "results": replays.results(replay)}
    return {**replays.describe(replay), **found}


@router.post("/replays/{replay_id}/cancel")
@requires("operator", on=_REPLAY)
def cancel_replay(request: HttpRequest, replay_id: str) -> dict[str, Any]:
    forks.cancel(replay := Replay.find(replay_id), by=user_of(request))
    return replays.describe(replay)
