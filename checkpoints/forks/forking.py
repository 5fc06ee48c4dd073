"""Making a fork, and giving it the answers that it stops for."""

from collections.abc import Mapping
from typing import Any

import msgspec
from django.db import transaction

from agentdebug.access.masking import mask
from agentdebug.access.models import User
from agentdebug.access.roles import require
from agentdebug.errors import BadInput, Conflict
from agentdebug.projects import load_project
from agentdebug.runs.models import Run
from agentdebug.runs.queueing import enqueue
from checkpoints.forks import copying
from checkpoints.forks.models import WAITING, Fork, Origin
from checkpoints.forks.sandbox import Sandbox
from checkpoints.history.planning import UNNAMED
from checkpoints.history.values import Value
from checkpoints.threads import edits, handover
from checkpoints.threads.registry import source_of, store_named


def create(
    source_name: str,
    thread_id: str,
    *,
    at: str = "",
    values: Mapping[str, Value] | None = None,
    as_node: str = "",
    fakes: Mapping[str, Value] | None = None,
    follow: bool = False,
    by: User,
    wake_worker: bool = True,
) -> tuple[Fork, Run]:
    require(by, "operator", "fork a thread")
    source = source_of(source_name, thread_id)
    if source.capabilities.fork:
        raise Conflict(source.capabilities.fork)
    parent = source.fork if isinstance(source, Sandbox) else None
    origin = (parent.source, parent.thread_id) if parent else (source_name, thread_id)
    load_project(store_named(origin[0]).config)
    with source.read() as reader:
        step = reader.step(reader.locate(thread_id, at)) if at else reader.head(thread_id)
        changes = edits.edits_for(reader.states.at(step.header.ref), values or {})
        levels = copying.levels_of(reader, step.header)
        start, sequel = copying.start_rows(reader, levels), copying.sequel(reader, levels[0].ref)
        job = handover.job_for(reader, reader.head(thread_id), start)
        job |= {
            "rows": None,
            "thread": {**job["thread"], "id": origin[1]},
            "due": [name for name in sequel[0].next if name != UNNAMED],
            "recording": copying.recording(reader, sequel, levels),
            "turns": copying.turns(reader, sequel),
            "sequel": [(item.header.step, item.id) for item in sequel],
        }
    with transaction.atomic():
        fork = Fork.objects.create(
            source=origin[0],
            thread_id=origin[1],
            state="queued",
            created_by=by,
            parent=parent,
            ns=step.header.ref.ns,
            checkpoint_id=step.id,
            step=step.header.step,
            layout=job["layout"],
            edits=changes,
            as_node=as_node,
            fakes=dict(fakes or {}),
            follow=follow,
            graph=parent.graph if parent else "",
        )
        Origin.objects.create(fork=fork, start=start.pack(), job=msgspec.json.encode(job))
        fork.audit(by, "created", checkpoint_id=step.id, paths=[change["label"] for change in changes])
        return fork, enqueue("fork", fork.pk, fork.pk, "It is running already.", wake_worker=wake_worker)


def answer(fork: Fork, answers: Mapping[str, Value], *, by: User) -> None:
    """With no answers, a fork that stopped at a breakpoint goes on."""
    require(by, "operator", "answer a fork")
    if fork.state not in WAITING:
        raise Conflict(f"This fork is {fork.state}, not waiting for an answer.")
    if strangers := answers.keys() - {ask["key"] for ask in fork.asks}:
        raise BadInput(f"The fork is not asking {min(strangers)!r}. It may have moved on.")
    if fork.asks and not answers:
        raise BadInput("Give an answer to at least one of the calls.")
    with transaction.atomic():
        if not fork.move(WAITING, "queued", by, answers={**fork.answers, **answers}):
            raise Conflict("Someone else has just answered it.")
        enqueue("fork", fork.pk, fork.pk, "It is running already.")


def describe(fork: Fork) -> dict[str, Any]:
    return {
        "id": fork.pk,
        "state": fork.state,
        "message": fork.message,
        "source": fork.source,
        "thread_id": fork.thread_id,
        "parent_fork_id": fork.parent_id,
        "checkpoint_id": fork.checkpoint_id,
        "created_by": fork.created_by.name,
        "edits": edits.described(fork.edits),
        "as_node": fork.as_node or None,
        "fakes": mask(fork.fakes),
        "follow": fork.follow,
        "graph": fork.graph or None,
        "containment": fork.containment or None,
        "same_as_source": fork.same_as_source,
        "steps": fork.steps,
        "asks": fork.asks if fork.state in WAITING else [],
        "details": fork.details,
    }
