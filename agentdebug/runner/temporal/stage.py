"""Builds the events that a server would add for a reset or a signal, so that a reviewer sees what the repair does."""

import json

from ..errors import Refusal
from ..protocol import received
from ..protocol.results import StageResult
from . import edits, gate
from .histories import History, details_of, history_with, kind_of
from .records import SIGNAL

_NEW_RUN = "the new run"


def stage(job: received.Stage) -> StageResult:
    """The first row is the event that the server is asked for. Its metadata names the repair."""
    history, task_id = history_with(job["rows"], job["parent_id"])
    if job["edits"] and history.is_closed:
        raise Refusal("The workflow has ended, so it takes no signal. Reset it first.")
    if not job["edits"] and kind_of(history.events[task_id - 1]) != "workflow_task_started":
        raise Refusal("No worker has taken this step up yet, so Temporal cannot reset the workflow to it.")
    if job["edits"]:
        known, history = len(history.events), history.up_to(len(history.events))
        replay = gate.replayed(job, history)
        if replay.converter.payload_codec:
            raise Refusal("This workflow's payloads go through a codec, so send the signal with your own client.")
        (signal,) = edits.added_signals(replay.workflow, job["edits"])
        asked = history.add(SIGNAL)
        details_of(asked).CopyFrom(details_of(signal))
    else:
        ids = {
            "scheduled_event_id": details_of(history.events[task_id - 1]).scheduled_event_id,
            "started_event_id": task_id,
        }
        base, known, history = history.run_id, 0, History(_NEW_RUN, history.events[:task_id], dict(history.notes))
        cause = "WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW"
        asked = history.add("workflow_task_failed", cause=cause, base_run_id=base, new_run_id=_NEW_RUN, **ids)
    replay = gate.replayed(job, history)
    if replay.misfit:
        raise Refusal(f"Today's code could not go on from this repair: {replay.misfit}")
    history.request_task()
    history.notes = {1: history.notes[1], asked.event_id: {**job["provenance"], "agentdebug_id": job["checkpoint_id"]}}
    rows = history.rows(known)
    rows["checkpoints"].sort(key=lambda row: "agentdebug_id" not in json.loads(row["metadata"]))
    return {
        "graph": replay.workflow.reference,
        "rows": rows,
        "next": [],
        "absorbs": [],
        "replaced": [],
        "overruled": [],
        "breakpoints": [],
        "skipped": [],
        "schema_enforced": False,
        "schema_errors": [],
        "invariants": [],
    }
