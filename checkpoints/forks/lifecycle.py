"""Makes, steers, describes and deletes forks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from django.db import transaction
from django.utils import timezone

from agentdebug import config
from agentdebug.access.audit import WORKER
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.core import encryption
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import BadInput, Conflict, NotFound
from agentdebug.launcher.projects import load_project
from agentdebug.masking import mask, mask_text
from agentdebug.runner.protocol.rows import Edit, Packed
from agentdebug.runs import queue
from agentdebug.runs.models import Run
from checkpoints.forks import findings
from checkpoints.forks.inputs import fakes, fork_store, jobs, live
from checkpoints.forks.inputs.bases import Bases
from checkpoints.forks.inputs.stored_rows import unpacked
from checkpoints.forks.models import AT_ONCE, ONE_STEP, Bisection, Draft, Fork, Origin, Replay, StepDetail
from checkpoints.forks.sandbox import Sandbox, copied_job
from checkpoints.forks.states import HAS_RUN, WAITING, WORKING, ForkState, ReplayState
from checkpoints.history.diffs import Change
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.history.values import Value, fields_of, form_of
from checkpoints.threads import edits, names
from checkpoints.threads.registry import source_of

_RUNNING = "This fork is running already. Wait until it stops."


@dataclass(frozen=True)
class Experiment:
    """What an operator asks of a new fork."""

    at: str = ""
    values: Mapping[str, Value] = field(default_factory=dict)
    as_node: str = ""
    fakes: Mapping[str, Value] = field(default_factory=dict)
    fake_set: str = ""
    follow: bool = False
    context: Mapping[str, Value] | None = None
    live: Mapping[str, Any] | None = None
    until: str = ""
    memory: Sequence[str] = ()  # namespaces of long-term memory to copy
    base: str = ""  # a git ref, or the absolute path of a folder
    changes: Sequence[Change] = ()  # edits that nobody typed, which come before the `values`
    replies: Sequence[Mapping[str, Value]] = ()  # each is a `WrittenReply`
    commit: str = ""  # to run under, in the place of today's code
    any_wording: bool = False  # with `follow`, it gets the later turns whatever the agent has said


class Prepared(NamedTuple):
    """A fork that has been copied from its source, and is not stored yet."""

    fork: Fork
    origin: Origin


def production_of(source_name: str, thread_id: str) -> tuple[str, str]:
    """Returns the production source and thread that a fork of this thread would belong to."""
    if source_name != config.SANDBOX_SOURCE:
        return source_name, thread_id
    parent = Fork.find(thread_id)
    return parent.source, parent.thread_id


def create(
    source_name: str, thread_id: str, asked: Experiment, *, by: User, wake_worker: bool = True
) -> tuple[Fork, Run]:
    return start(prepared(source_name, thread_id, asked, by=by), wake_worker=wake_worker)


def prepared(source_name: str, thread_id: str, asked: Experiment, *, by: User) -> Prepared:
    """Checks what is asked, and copies the thread. It reads the source, so call it outside a transaction."""
    require(by, "operator", "fork a thread", Place(source_name, thread_id))
    source = source_of(source_name, thread_id)
    if source.capabilities.fork:
        raise Conflict(source.capabilities.fork)
    parent = source.fork if isinstance(source, Sandbox) else None
    origin = production_of(source_name, thread_id)
    project = load_project(settings := config.source(origin[0]))
    if asked.base:
        Bases(settings, project, asked.base).named  # noqa: B018  (raises if there is none)
    saved = fakes.named_set(origin[0], asked.fake_set, by=by) if asked.fake_set else {}
    faked = {**saved, **fakes.checked(asked.fakes)}
    going_live = None if asked.live is None else live.checked(settings, asked.live)
    with source.read() as reader:
        step = reader.step(reader.locate(thread_id, asked.at)) if asked.at else reader.head(thread_id)
        changes = _edits(reader, step, asked)
        rows, job = jobs.copy_of(reader, step.header, origin[1], whole=asked.follow, edits=edits.as_changes(changes))
    job["own_fakes"] = list(asked.fakes)  # a saved set may also serve the project's other graphs
    if asked.any_wording:
        job["any_wording"] = True
    if parent:  # its steps ran under the code of their day, on the source's clock
        job |= {"began": parent.created_at.timestamp(), "commit": "", "times": copied_job(parent).get("times")}
    memory = fork_store.copy_for(origin[0], asked.memory, parent, step.header.step or 0, job["replaced"], by=by)
    fork = Fork(
        source=origin[0],
        thread_id=origin[1],
        state=ForkState.QUEUED,
        created_by=by,
        expires_at=expiry(origin[0]),
        parent_id=parent.pk if parent else "",
        ns=step.header.ref.ns,
        checkpoint_id=step.id,
        step=step.header.step,
        layout=job["layout"],
        encrypted_with=encryption.key_id() if job["encrypted"] else "",
        edits=changes,
        as_node=asked.as_node,
        fakes=faked,
        replies=list(asked.replies),
        follow=asked.follow,
        context=parent.context if parent and asked.context is None else asked.context,
        live=going_live,
        memory=memory.namespaces,
        until=asked.until,
        base=asked.base,
        commit=asked.commit,
        graph=parent.graph if parent else "",
    )
    remembered = msgspec.json.encode(memory.rows) if memory.rows else None
    return Prepared(fork, Origin(fork=fork, start=rows.pack(), job=msgspec.json.encode(job), memory=remembered))


def start(copy: Prepared, *, wake_worker: bool = True) -> tuple[Fork, Run]:
    """Stores a fork, and queues its run."""
    fork = copy.fork
    paths, budget = [edit["label"] for edit in fork.edits], fork.live and fork.live["max_calls"]
    with transaction.atomic():
        fork.save(force_insert=True)
        copy.origin.save(force_insert=True)
        about = {"checkpoint_id": fork.checkpoint_id, "paths": paths, "live": budget, "memory": fork.memory or None}
        fork.audit(fork.created_by, "created", **about, commit=fork.commit or None)
        return fork, queue.enqueue("fork", fork.pk, fork.pk, _RUNNING, fork.source, wake_worker=wake_worker)


def _edits(reader: Reader, step: Step, asked: Experiment) -> list[Edit]:
    """Turns typed values into edits. If a path is not in this step's own state, the error says where to look."""
    try:
        return edits.edits_for(reader.states.at(step.header.ref), asked.values, first=asked.changes)
    except BadInput as error:
        subgraphs = Subgraphs(reader, step.header.ref.thread_id)
        for task in step.tasks:
            if subgraphs.of(step, task):
                raise BadInput(
                    f"{error} To edit the state inside `{task.name}`, fork a step of that subgraph."
                ) from None
            if task.output and task.error is not None:
                hint = f"What `{task.name}` wrote is not in this state. Set the whole key, and route as `{task.name}`."
                raise BadInput(f"{error} {hint}") from None
        raise


def expiry(source: str) -> datetime:
    return timezone.now() + timedelta(days=config.source(source).sandbox.keep_days)


def answer(fork: Fork, answers: Mapping[str, Value], until: str = "", *, by: User) -> None:
    """Gives a waiting fork its answers, and queues it. A fork that is paused or at a breakpoint needs none."""
    require(by, "operator", "answer a fork", fork.place)
    fork.must_be_readable()
    if fork.state not in WAITING:
        raise Conflict(f"This fork is {fork.state}, not waiting for an answer.")
    if strangers := answers.keys() - {ask["key"] for ask in fork.asks}:
        raise BadInput(f"The fork is not asking {min(strangers)!r}. It may have moved on, so look at it again.")
    if fork.asks and not answers:
        raise BadInput("Give an answer to at least one of the calls.")
    for ask in fork.asks:
        if ask["kind"] == "node" and type(answers.get(ask["key"], {})) is not dict and not ask.get("any_value"):
            raise BadInput(f'Write the result of {ask["name"]} as a JSON object, such as {{"status": "paid"}}.')
        if ask["kind"] == "model":
            fakes.check_calls((fields_of(answers.get(ask["key"])) or {}).get("tool_calls", []))
    if fork.nodes and until not in ("", AT_ONCE, ONE_STEP, *fork.nodes):
        raise BadInput(f"The graph has no node `{mask_text(until)}`. {names.hint(until, fork.nodes)}")
    with transaction.atomic():
        if not fork.move(WAITING, ForkState.QUEUED, by, answers={**fork.answers, **answers}, until=until):
            raise Conflict("Someone else has just answered this fork. Look at it again.")
        queue.enqueue("fork", fork.pk, fork.pk, _RUNNING, fork.source)


def cancel(record: Fork | Replay | Bisection, *, by: User) -> None:
    require(by, "operator", f"cancel a {record.kind}", record.place)
    cancelled = ForkState.CANCELLED if isinstance(record, Fork) else ReplayState.CANCELLED
    with transaction.atomic():
        queue.cancel(record.kind, record.pk)  # first, as a worker locks its run first: or the two could deadlock
        if not record.move([old for old, new in record.transitions.items() if cancelled in new], cancelled, by):
            raise Conflict(f"This {record.kind} is {record.state}, so there is nothing to cancel.")
    if isinstance(record, Bisection):
        cancel_trials(record, by)


def cancel_trials(bisection: Bisection, by: User | str = WORKER) -> None:
    for fork in Fork.objects.filter(trial__bisection=bisection, state__in=WORKING):
        with transaction.atomic():
            queue.cancel(fork.kind, fork.pk)
            fork.move(WORKING, ForkState.CANCELLED, by)


def delete(fork: Fork, *, by: User) -> None:
    require(by, "operator" if by.pk == fork.created_by_id else "approver", "delete this fork", fork.place)
    remove(fork, by, "deleted")


def remove(record: Fork | Replay | Bisection, by: User | str, event: str) -> bool:
    """Deletes a fork, a replay or a bisection with all its rows. Returns False if it was gone already."""
    with transaction.atomic():
        queue.cancel(record.kind, record.pk)
        Run.objects.filter(kind=record.kind, subject=str(record.pk)).update(error="")
        if isinstance(record, Fork):
            Draft.objects.filter(parent_id=record.pk).delete()
            Draft.objects.filter(fork_id=record.pk).update(fork_id="")
        if removed := bool(type(record).objects.filter(pk=record.pk).delete()[0]):
            record.audit(by, event)
    return removed


def delete_expired() -> None:
    Draft.objects.filter(expires_at__lt=timezone.now()).delete()
    for model in (Fork, Replay, Bisection):
        for record in model.objects.filter(expires_at__lt=timezone.now())[:200]:
            remove(record, WORKER, "expired")


def _opened(content: Packed) -> dict[str, Any]:
    value = mask(Decoder(aes_key()).value(unpacked(content)))
    return dict.fromkeys(("request", "hint", "exact", "traceback"), value["reason"]) if form_of(value) else dict(value)


def asks_of(fork: Fork) -> list[dict[str, Any]]:
    return [
        {
            **{key: ask[key] for key in ("kind", "key", "node", "name")},
            "why": mask_text(ask.get("why", "")),
            **_opened(ask["content"]),
        }
        for ask in (fork.asks if fork.state in WAITING else ())
    ]


def step_detail(fork: Fork, number: int) -> dict[str, Any]:
    """Returns a step with the requests that its models got or would have got, its traceback and its output."""
    if number >= len(fork.steps):
        raise NotFound(f"This fork has run {len(fork.steps)} steps, numbered from 0.")
    stored = StepDetail.objects.filter(fork=fork, number=number).first()
    return {
        **fork.steps[number],
        "requests": [],
        "traceback": "",
        "output": "",
        **(_opened(stored.content) if stored and stored.content else {}),
    }


def findings_of(fork: Fork) -> list[dict[str, Any]]:
    """Returns what the fork noticed about changed code and changed requests."""
    return [
        {
            "kind": found["kind"],
            "step": found["step"],
            "text": found["text"],
            "diff": findings.diff_in(found.get("content")),
        }
        for found in fork.findings
    ]


def unused_fakes(fork: Fork) -> list[str]:
    """Returns the tools whose fakes have answered no call. The list is empty until the fork has stopped running."""
    used = {rule.rpartition("#")[0] for rule in _rules_used(fork)}
    return sorted(map(mask_text, fork.fakes.keys() - used)) if fork.state in HAS_RUN else []


def replies_of(fork: Fork) -> list[dict[str, Any]]:
    """Returns the written replies, and whether each has answered a call so far."""
    return [
        {"step": reply["replaces"]["step"], "reply": mask(reply["answer"]), "used": f"#{number}" in _rules_used(fork)}
        for number, reply in enumerate(fork.replies)
    ]


def _rules_used(fork: Fork) -> set[str]:
    return {call["rule"] for step in fork.steps for call in step["calls"] if "rule" in call}


def describe(fork: Fork) -> dict[str, Any]:
    """Returns a fork as the API and the command line show it. `ForkReply` lists the keys."""
    plain = ("state", "message", "source", "thread_id", "checkpoint_id", "follow", "expires_at", "steps", "details")
    return {
        "id": fork.pk,
        **{name: getattr(fork, name) for name in (*plain, "same_as_source", "divergence", "live_calls", "memory")},
        **{name: getattr(fork, name) or None for name in ("as_node", "graph", "containment", "revision", "commit")},
        "parent_fork_id": fork.parent_id or None,
        "created_by": fork.created_by.name,
        "edits": edits.described(fork.edits),
        "fakes": mask(fork.fakes),
        "live": mask(fork.live),
        "asks": asks_of(fork),
        "base": fork.base_used.get("words"),
        "findings": findings_of(fork),
        "replies": replies_of(fork),
        "unused_fakes": unused_fakes(fork),
    }
