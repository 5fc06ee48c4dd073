"""Runs many production threads again under today's code: the check to make before a deploy."""

import math
from collections.abc import Sequence
from typing import Any

from django.db import transaction
from django.db.models import Count

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.core.errors import BadInput, Conflict, Problem
from agentdebug.core.fields import key_of
from agentdebug.launcher.projects import load_project, revision_of
from agentdebug.runs.leases import Claim
from agentdebug.runs.models import Run
from agentdebug.runs.queue import enqueue
from agentdebug.web.filters import words
from checkpoints.forks import findings
from checkpoints.forks.inputs import live as live_calls
from checkpoints.forks.inputs.bases import Bases
from checkpoints.forks.lifecycle import expiry
from checkpoints.forks.models import Replay, Replayed
from checkpoints.forks.replays.lanes import Lane
from checkpoints.forks.replays.verdicts import VERDICTS
from checkpoints.forks.states import ReplayState
from checkpoints.threads.index import thread_list
from checkpoints.threads.index.heads import index_of
from checkpoints.threads.index.selection import Selection
from checkpoints.threads.registry import store_named

MAX_LISTED = 10_000
BAD_COUNT = f"Replay 1 to {MAX_LISTED:,} threads at a time."
_THREADS_A_LANE = 25  # fewer are not worth importing the project again
_MAX_LANES = 8


def of_listed(source: str, status: str, limit: int, *, by: User, base: str = "", live: bool = False) -> Replay:
    """Starts a replay of the newest threads of the index."""
    require(by, "operator", "replay threads", Place(source))
    if not 0 < limit <= MAX_LISTED:
        raise BadInput(BAD_COUNT)
    threads, _ = thread_list.page(index_of(store_named(source)), Selection(status=status), limit=limit)
    return create(source, [thread.thread_id for thread in threads], by=by, base=base, live=live)[0]


def of_named(source: str, thread_ids: Sequence[str], *, by: User, base: str = "", live: bool = False) -> Replay:
    require(by, "operator", "replay threads", Place(source))
    if len(thread_ids) > MAX_LISTED:
        raise BadInput(BAD_COUNT)
    return create(source, existing(source, thread_ids), by=by, base=base, live=live)[0]


def existing(source: str, thread_ids: Sequence[str]) -> list[str]:
    """Returns each of these thread ids once. Raises `NotFound` for a thread that the source does not have."""
    with store_named(source).read() as reader:
        return [reader.head(thread_id).header.ref.thread_id for thread_id in dict.fromkeys(thread_ids)]


def create(
    source: str,
    thread_ids: Sequence[str],
    *,
    by: User,
    base: str = "",
    live: bool = False,
    lanes: int = _MAX_LANES,
    wake_worker: bool = True,
) -> tuple[Replay, list[Run]]:
    """Stores a replay, and queues a run for each lane. `base` is a git ref, or the absolute path of a folder."""
    require(by, "operator", "replay threads", Place(source))
    store = store_named(source)
    if store.capabilities.fork:
        raise Conflict(store.capabilities.fork)
    project = load_project(store.config)
    if base:
        Bases(store.config, project, base).named  # noqa: B018  (raises if there is none)
    if live:
        live_calls.checked(store.config, {})
    lanes = min(lanes, store.config.max_readers, math.ceil(len(thread_ids) / _THREADS_A_LANE))
    with transaction.atomic():
        state = ReplayState.RUNNING if thread_ids else ReplayState.FINISHED
        replay = Replay.objects.create(
            source=source, state=state, created_by=by, expires_at=expiry(source), base=base, live=live
        )
        # Neighbours in time share a base, which each lane has to import.
        Replayed.objects.bulk_create(
            Replayed(replay=replay, lane=n * lanes // len(thread_ids), thread_id=id_)
            for n, id_ in enumerate(thread_ids)
        )
        replay.audit(by, "created", threads=len(thread_ids), base=base or None, live=live or None)
        subjects = [f"{replay.pk}/{lane}" for lane in range(lanes)]
        return replay, [
            enqueue(
                "replay", s, key_of("replay", s), "This replay is running already.", source, wake_worker=wake_worker
            )
            for s in subjects
        ]


def counts(replay: Replay) -> dict[str, int]:
    """Counts the threads by verdict. Those that are still to come have the empty verdict."""
    return dict(replay.replayed_set.values_list("verdict").annotate(Count("pk")))


def describe(replay: Replay) -> dict[str, Any]:
    found = counts(replay)
    about = {"id": replay.pk, "source": replay.source, "state": replay.state, "message": replay.message}
    about |= {"revision": replay.revision or None, "live": replay.live}
    return {**about, "threads": sum(found.values()), "verdicts": {name: found.get(name, 0) for name in VERDICTS}}


def causes(replay: Replay) -> list[dict[str, Any]]:
    """Counts the threads that are not the same by their cause, the commonest first."""
    rows = (
        replay.replayed_set.exclude(verdict__in=("", "same")).values("verdict", "cause").annotate(threads=Count("pk"))
    )
    found = [{**row, "cause": row["cause"] or words(row["verdict"])} for row in rows]
    return sorted(found, key=lambda row: (-row["threads"], VERDICTS.index(row["verdict"]), row["cause"]))


def bases(replay: Replay) -> list[dict[str, Any]]:
    """Counts the threads by the graph that they were run on and the base that they were compared with."""
    rows = replay.replayed_set.exclude(base="").values("base", "graph").annotate(threads=Count("pk"))
    return [dict(row) for row in rows.order_by("-threads", "base", "graph")]


def results(replay: Replay) -> list[dict[str, Any]]:
    done = replay.replayed_set.exclude(verdict="").order_by("pk")
    rows = done.values("thread_id", "verdict", "detail", "checkpoint_id", "cause", "base", "graph", "diff")
    return [{**row, "diff": findings.diff_in(row["diff"])} for row in rows]


def perform(subject: str, claim: Claim) -> None:
    replay_id, lane = subject.split("/")
    replay = Replay.find(replay_id)
    store = store_named(replay.source)
    Replay.objects.filter(pk=replay.pk).update(revision=revision_of(load_project(store.config)))
    Lane(replay, store, claim).run(list(replay.replayed_set.filter(lane=int(lane), verdict="").order_by("pk")))
    with claim.finishing():
        Replay.objects.select_for_update().get(pk=replay.pk)  # lanes that end together take turns
        if not replay.replayed_set.filter(verdict="").exists():
            replay.move([ReplayState.RUNNING], ReplayState.FINISHED)


def give_up(subject: str, problem: Problem) -> None:
    for replay in Replay.objects.filter(pk=int(subject.partition("/")[0])):
        replay.move([ReplayState.RUNNING], ReplayState.REFUSED, message=str(problem))
