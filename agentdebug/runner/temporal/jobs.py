"""Hands each job about a Temporal workflow to the function for its mode."""

import json
import logging

from ..errors import Refusal
from ..protocol import received
from ..protocol.results import ExamineResult, Level, RebuildResult, Result
from ..protocol.rows import Packed, packed
from ..sandbox import containment
from ..wire import Wire
from . import fork, gate, stage
from .histories import history_with
from .replays import Replay
from .workers import workflow_for


def contain(job: received.Job, level: Level, wire: Wire) -> None:
    containment.install_hooks(job["containment"], level)
    logging.getLogger("temporalio.worker").setLevel(logging.CRITICAL)  # each result says what failed


def perform(job: received.SingleJob, wire: Wire) -> Result:
    match job["mode"]:
        case "fork":
            return gate.compare(job, wire) if job["replay"] else fork.fork(job, wire)
        case "stage":
            return stage.stage(job)
        case "examine":
            return _examine(job)
        case "rebuild":
            return _rebuild(job)
    raise Refusal("That is not possible for a Temporal workflow.")


def _examine(job: received.Examine) -> ExamineResult:
    if job["invariants"]:
        raise Refusal("Invariants are not checked on a Temporal workflow. Take them out of this source's config.")
    history, _ = history_with(job["rows"], job["head_id"])
    replay = gate.replayed(job, history)
    return {
        "graph": replay.workflow.reference,
        "misfit": gate.misfit_of(replay, history),
        "tools": replay.workflow.activities,
        "signals": list(filter(None, replay.workflow.signals)),
        "pauses": {"before": [], "after": []},
        "nodes": [],
        "keys": [],
        "edges": [],
        "missing_inside": [],
        "missing_classes": [],
        "schema_errors": [],
        "violations": [],
    }


def _rebuild(job: received.Rebuild) -> RebuildResult:
    """Returns the workflow's variables at the wanted steps of one run, or why they are not known."""
    history, _ = history_with(job["rows"], job["wanted"][0])
    tasks = {
        moment: id_
        for id_, note in history.notes.items()
        for moment in note.get("moments", ())
        if moment in job["wanted"]
    }
    replay = Replay(workflow_for(job, history), history, job["thread"]["id"], set(tasks.values())).run()
    values: dict[str, dict[str, Packed]] = {moment: {} for moment in tasks}
    for moment, id_ in tasks.items():
        if replay.misfit and (id_ > replay.task_id or (replay.mismatch and id_ == replay.task_id)):
            reason = f"Today's code does not fit: {replay.misfit}"
            replay.variables[id_] = {"lc": 1, "type": "unreadable", "kind": "variables", "reason": reason}
        if id_ in replay.variables:
            values[moment]["variables"] = packed(("json", json.dumps(replay.variables[id_]).encode()))
    return {"values": values, "of_deepagents": []}
