"""The API for forks, saved fakes and replays."""

from itertools import islice
from typing import Any

from django.http import HttpRequest, HttpResponse
from ninja import Router, Status

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.masking import mask
from agentdebug.web.schemas import Limit, Offset
from checkpoints.forks import lifecycle as forks
from checkpoints.forks import schemas, visibility
from checkpoints.forks.drafts import editing
from checkpoints.forks.exports import archives
from checkpoints.forks.inputs import bases, fakes, fork_store
from checkpoints.forks.models import Fork, Replay
from checkpoints.forks.replays import lifecycle as replays
from checkpoints.forks.sandbox import compared
from checkpoints.forks.views import download
from checkpoints.threads.documents import change_json

router = Router(tags=["sandbox"])
_FORK, _REPLAY = places.record(Fork, "fork_id"), places.record(Replay, "replay_id")
_CHANGES = 1000


@router.post("/forks", response={201: schemas.ForkReply}, exclude_unset=True)
@requires("operator", on=places.thread)
def create_fork(request: HttpRequest, body: schemas.ForkRequest) -> Any:
    """Copies a thread into the sandbox, and runs the copy.

    Read the fork's history like any thread's, from the source `sandbox`.
    """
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
    if body.replies:
        asked = editing.with_replies(asked, body.source, body.thread_id, body.replies, user_of(request))
    return Status(201, forks.describe(forks.create(body.source, body.thread_id, asked, by=user_of(request))[0]))


@router.get("/forks", response=list[schemas.ForkReply], exclude_unset=True)
@requires("viewer", on=places.anywhere)
def list_forks(
    request: HttpRequest, source: str = "", thread_id: str = "", offset: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    """Lists the forks that you may see, newest first."""
    found = visibility.forks_for(user_of(request), source, thread_id)
    return [forks.describe(fork) for fork in found[offset : offset + limit]]


@router.get("/forks/{fork_id}", response=schemas.ForkReply, exclude_unset=True)
@requires("viewer", on=_FORK)
def get_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """Returns a fork, with the steps that it has run and the answers that it waits for."""
    return forks.describe(visibility.fork_for(user_of(request), fork_id))


@router.delete("/forks/{fork_id}", response=schemas.ForkDeletedReply)
@requires("operator", on=_FORK)
def delete_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """Deletes a fork. Deleting another person's fork takes the approver role."""
    forks.delete(visibility.fork_for(user_of(request), fork_id), by=user_of(request))
    return {"id": fork_id, "state": "deleted"}


@router.get("/forks/{fork_id}/steps/{int:number}", response=schemas.ForkStepDetailReply, exclude_unset=True)
@requires("viewer", on=_FORK)
def get_step(request: HttpRequest, fork_id: str, number: int) -> dict[str, Any]:
    """Returns one of a fork's `steps`, counted from 0, with its model requests, traceback and output."""
    detail = forks.step_detail(visibility.fork_for(user_of(request), fork_id), number)
    note_read(user_of(request), "sandbox", fork_id)
    return detail


@router.get("/forks/{fork_id}/memory", response=schemas.ForkMemoryReply)
@requires("viewer", on=_FORK)
def get_memory(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """Returns the namespaces that a fork was given, and what it has put into its own Store or deleted there."""
    fork = visibility.fork_for(user_of(request), fork_id)
    note_read(user_of(request), "sandbox", fork_id)
    return {"namespaces": fork.memory, "writes": fork_store.changes(fork)}


@router.get("/forks/{fork_id}/comparison", response=schemas.ForkComparisonReply, exclude_unset=True)
@requires("viewer", on=_FORK)
def get_comparison(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """Returns the first step at which a fork differs from the thread that it copies, and the differences there."""
    fork = visibility.fork_for(user_of(request), fork_id)
    with compared(fork) as comparison:
        found = comparison.divergence()
        differences = list(islice(comparison.changes(found["step"]), _CHANGES)) if found else []
    for opened in (fork.copied_from, ("sandbox", fork_id)):
        note_read(user_of(request), *opened)
    return {"divergence": mask(found), "changes": [change_json(change) for change in differences]}


@router.post("/forks/{fork_id}/answer", response=schemas.ForkReply, exclude_unset=True)
@requires("operator", on=_FORK)
def answer_fork(request: HttpRequest, fork_id: str, body: schemas.ForkAnswersRequest) -> dict[str, Any]:
    """Answers a waiting fork, and lets it go on.

    `answers` maps the `key` of each of the fork's `asks` to a value. A paused fork needs no answers.
    """
    fork = visibility.fork_for(user_of(request), fork_id)
    forks.answer(fork, body.answers, body.place(), by=user_of(request))
    return forks.describe(fork)


@router.post("/forks/{fork_id}/cancel", response=schemas.ForkReply, exclude_unset=True)
@requires("operator", on=_FORK)
def cancel_fork(request: HttpRequest, fork_id: str) -> dict[str, Any]:
    """Stops a fork that is running or waiting."""
    forks.cancel(fork := visibility.fork_for(user_of(request), fork_id), by=user_of(request))
    return forks.describe(fork)


@router.post("/forks/{fork_id}/export")
@requires("operator", on=_FORK)
def export_fork(request: HttpRequest, fork_id: str, body: schemas.ForkExportRequest) -> HttpResponse:
    """Downloads a fork as a test: a zip of the masked thread and a pytest.

    By default the test expects what the fork did. If the fork failed, the test expects no error.
    """
    fork = visibility.fork_for(user_of(request), fork_id)
    expected = {**archives.suggested(fork), **body.model_dump(exclude_none=True)}
    return download(fork, archives.archive(fork, **expected, by=user_of(request)))


@router.get("/sources/{source}/fakes", response=dict[str, dict[str, Any]])
@requires("viewer", on=places.source)
def list_fake_sets(request: HttpRequest, source: str) -> dict[str, Any]:
    """Returns the saved sets of fakes by name. Each set maps a tool to its fake."""
    return {name: mask(found) for name, found in fakes.sets_of(source, by=user_of(request)).items()}


@router.put("/sources/{source}/fakes/{name}", response=schemas.FakeSetSavedReply)
@requires("operator", on=places.source)
def save_fake_set(request: HttpRequest, source: str, name: str, body: schemas.FakeSetRequest) -> dict[str, Any]:
    """Saves a set of fakes for the source's project. Saving an empty set deletes it."""
    fakes.save_set(source, name, body.fakes, by=user_of(request))
    return {"name": name}


@router.post("/replays", response={201: schemas.ReplayReply})
@requires("operator", on=places.source)
def create_replay(request: HttpRequest, body: schemas.ReplayRequest) -> Any:
    """Runs the newest threads, or those named, again under today's code."""
    choices: dict[str, Any] = {"by": user_of(request), "base": bases.ref(body.base), "live": body.live}
    if body.threads:
        return Status(201, replays.describe(replays.of_named(body.source, body.threads, **choices)))
    return Status(201, replays.describe(replays.of_listed(body.source, body.status, body.limit, **choices)))


@router.get("/replays", response=list[schemas.ReplayReply])
@requires("viewer", on=places.anywhere)
def list_replays(request: HttpRequest, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
    """Lists the replays that you may see, newest first."""
    return [replays.describe(replay) for replay in visibility.replays_for(user_of(request))[offset : offset + limit]]


@router.get("/replays/{replay_id}", response=schemas.ReplayDetailReply)
@requires("viewer", on=_REPLAY)
def get_replay(request: HttpRequest, replay_id: str) -> dict[str, Any]:
    """Returns a replay, with the verdict on each thread that it has finished."""
    replay = Replay.find(replay_id)
    found = {"causes": replays.causes(replay), "bases": replays.bases(replay), "results": replays.results(replay)}
    return {**replays.describe(replay), **found}


@router.post("/replays/{replay_id}/cancel", response=schemas.ReplayReply)
@requires("operator", on=_REPLAY)
def cancel_replay(request: HttpRequest, replay_id: str) -> dict[str, Any]:
    """Stops a replay that is running."""
    forks.cancel(replay := Replay.find(replay_id), by=user_of(request))
    return replays.describe(replay)
