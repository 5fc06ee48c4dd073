"""Runs a fork in the contained runner, and keeps what it writes."""

import base64
import json

import msgspec

from agentdebug import config
from agentdebug.access.masking import mask
from agentdebug.errors import Problem
from agentdebug.projects import load_project
from agentdebug.runs.process import Frame, RunnerRefused, run_job
from agentdebug.runs.queueing import Claim, Kind, register
from checkpoints.forks.copying import MAX_STEPS
from checkpoints.forks.models import WORKING, Batch, Fork, Origin
from checkpoints.forks.sandbox import Sandbox, start_rows, written_rows
from checkpoints.history.decoding import Decoder, read_metadata
from checkpoints.history.rows import Blob, Ref, StoredRows
from checkpoints.history.values import same, without_message_ids
from checkpoints.threads.registry import add_source, source_of


def _run(fork_id: str, claim: Claim) -> None:
    fork = Fork.find(fork_id)
    with claim.transaction():
        fork.move(WORKING, "running")
    source = config.source(fork.source)
    project = load_project(source)
    copied = json.loads(bytes(Origin.objects.values_list("job", flat=True).get(fork=fork)))
    start, rows = start_rows(fork), written_rows(fork)
    job = {
        **copied,
        **{name: getattr(fork, name) for name in ("ns", "edits", "as_node", "follow", "answers", "fakes")},
        "mode": "fork",
        "graphs": project.graphs_for(source.graph, fork.graph, copied["graph_hint"]),
        "thread_id": fork.pk,
        "metadata": {"agentdebug_fork": fork.pk},
        "start": start,
        "rows": rows,
        "turns_taken": _turns(rows or start) - _turns(start),
        "max_steps": MAX_STEPS,
    }

    def keep(frame: Frame) -> None:
        with claim.transaction():
            if frame["type"] == "rows":
                Batch.objects.create(fork=fork, rows=msgspec.convert(frame["rows"], StoredRows).pack())
            else:
                fork.steps.append(mask(frame["step"]))
                Fork.objects.filter(pk=fork.pk).update(steps=fork.steps)

    try:
        result = run_job(job, source, project, claim, keep)
    except RunnerRefused as refusal:
        with claim.finishing():
            fork.move(WORKING, "refused", message=str(refusal), details=refusal.details)
        return
    # The same question may come again, and must then be asked again.
    spent = {ask["key"] for ask in fork.asks if ask["kind"] == "interrupt"}
    outcome = {
        "message": result["error"],
        "details": f"{result['traceback']}\n{result['output']}".strip(),
        "asks": [_readable(ask) for ask in result.get("asks", ())],
        "answers": {key: value for key, value in fork.answers.items() if key not in spent},
        "graph": result["graph"],
        "containment": result["containment"],
        "same_as_source": _same_as_source(fork, copied["sequel"], result["outcome"]),
    }
    with claim.finishing():
        fork.move(WORKING, result["outcome"], **outcome)


def _turns(rows: StoredRows) -> int:
    return sum(not row.ns and read_metadata(row.metadata).get("source") == "input" for row in rows.checkpoints)


def _readable(ask: Frame) -> Frame:
    blobs = {key: Blob(ask[key]["type"], base64.b64decode(ask[key]["data"])) for key in ("request", "hint")}
    return {**ask, **{key: mask(Decoder().value(blob)) for key, blob in blobs.items()}}


def _same_as_source(fork: Fork, sequel: list[tuple[int, str]], outcome: str) -> bool | None:
    """Against the source's state after as many steps. A fork that was cut short, or follows, must be at its end."""
    with Sandbox(fork.pk).read() as reader:
        head = reader.head(fork.pk)
        ours = reader.states.at(head.header.ref).values
    reached = dict(sequel[-1:] if fork.follow or outcome in ("needs_answer", "failed") else sequel)
    if head.header.step not in reached:
        return False
    name, thread_id = (config.SANDBOX_SOURCE, fork.parent_id) if fork.parent_id else (fork.source, fork.thread_id)
    try:
        with source_of(name, thread_id).read() as reader:
            step = reader.step(Ref(thread_id, "", reached[head.header.step or 0]))
            theirs = reader.states.at(step.header.ref).values
    except Problem:  # the source is down or pruned
        return None
    return step.next == head.next and same(without_message_ids(ours), without_message_ids(theirs))


def _give_up(fork_id: str, reason: str) -> None:
    Fork.find(fork_id).move(WORKING, "refused", message=reason)


register("fork", Kind("sandbox", _run, _give_up))
add_source(config.SANDBOX_SOURCE, Sandbox)
