"""Replays a whole history, and says where today's code would do something else."""

import asyncio
from collections.abc import Iterator
from typing import Any

from ..protocol import received
from ..protocol.results import Finding, ForkResult
from ..sandbox import origins
from ..wire import Wire
from .calls import Call
from .events import cancelled_by
from .histories import History, chosen_in, details_of, kind_of, values_of
from .records import Record
from .replays import Replay
from .workers import workflow_for


def replayed(job: received.WithGraph, history: History) -> Replay:
    """Replays a run. An open one is also given its next task, as a worker with today's code would give it."""
    tried = history.up_to(len(history.events))
    if not history.is_closed:
        tried.begin_task()
    return Replay(workflow_for(job, history), tried, job["thread"]["id"]).run()


def was_failing(history: History) -> bool:
    """Tells whether the run's latest workflow task failed in the source."""
    ends = [event for event in history.events if kind_of(event) in ("workflow_task_completed", "workflow_task_failed")]
    return bool(ends) and kind_of(ends[-1]) == "workflow_task_failed" and not details_of(ends[-1]).new_run_id


def misfit_of(replay: Replay, history: History) -> str:
    """Says why today's code cannot take the run over. A task that fails as it did in the source is no news."""
    return (
        "" if replay.failure and was_failing(history) and replay.task_id > _last_completed(history) else replay.misfit
    )


def compare(job: received.Fork, wire: Wire) -> ForkResult:
    history, _ = chosen_in(job["record"])
    replay = replayed(job, history)
    wire.send({"type": "rows", "rows": job["record"]})
    found = list(_differences(replay, history))[:1]
    files, graph = sorted(origins.imported_files()), replay.workflow.reference
    return {
        "graph": graph,
        "nodes": [],
        "outcome": "finished",
        "asks": [],
        "findings": found,
        "files": files,
        "code": {},
    }


def _last_completed(history: History) -> int:
    """Returns the event at which the last task started that the source completed."""
    ends = (details_of(event) for event in reversed(history.events) if kind_of(event) == "workflow_task_completed")
    return next((end.started_event_id for end in ends), 0)


def _differences(replay: Replay, history: History) -> Iterator[Finding]:
    def finding(task_id: int, cause: str, text: str = "") -> Finding:
        sentence = text or f"{cause[:1].upper()}{cause[1:]}."
        return {"kind": "diverged", "step": history.step_at(task_id) + 1, "cause": cause, "text": sentence}

    name = history.start.workflow_type.name
    if misfit := misfit_of(replay, history):
        cause = f"`{name}` now raises an error" if replay.failure else f"`{name}` is not deterministic"
        yield finding(replay.task_id, cause, f"Today's code does not fit: {misfit}")
    # The SDK compares only the kinds and the names of commands, and lets a command come late.
    last = _last_completed(history)
    done = [(turn.task_id, each) for turn in replay.turns if turn.task_id <= last for each in turn.commands]
    cancelled = {
        (task, cancelled_by(kind, getattr(each, kind))) for task, each in done for kind in [each.WhichOneof("variant")]
    }
    recorded = [call for call in Record(history).calls.values() if call.payloads is not None or call.name == "timer"]
    for task, each in done:
        # The server never hears of a call that is cancelled in the task that made it.
        if (call := Call.of(each)) is None or call.kind == "local" or (task, call.key) in cancelled:
            continue
        was = next((other for other in recorded if other.name == call.name and other.event_id > task), None)
        if was is None or history.step_at(was.event_id) != history.step_at(task):
            yield finding(task, f"`{call.name}` is called where the source did not call it")
            continue
        recorded.remove(was)
        before = [was.milliseconds] if call.kind == "timer" else _decoded(replay, was.payloads)
        if call.request != before:
            cause, place = f"`{call.name}` is given another input", _first_difference(before, call.request)
            yield finding(task, cause, f"{cause}, at `{place}`." if place else "")
    result = history.events[-1].workflow_execution_completed_event_attributes.result.payloads
    for task, end in (pair for pair in done if pair[1].HasField("complete_workflow_execution")):
        if not history.is_closed:
            yield finding(task, f"`{name}` ends, where the source went on")
        elif result and _decoded(replay, result) != values_of([end.complete_workflow_execution.result]):
            yield finding(task, f"`{name}` returns another result")
    if was_failing(history) and not (history.is_closed or replay.failure):
        yield finding(len(history.events), f"`{name}` no longer fails")


def _first_difference(was: Any, now: Any) -> str:
    """Returns the keys that lead to the first part that differs, such as `refund.cents`."""
    if isinstance(was, list) and isinstance(now, list):
        return next((_first_difference(a, b) for a, b in zip(was, now, strict=False) if a != b), "")
    if isinstance(was, dict) and isinstance(now, dict):
        key = next(key for key in {**was, **now} if was.get(key, ...) != now.get(key, ...))
        return f"{key}.{_first_difference(was.get(key), now.get(key))}".rstrip(".")
    return ""


def _decoded(replay: Replay, payloads: Any) -> list[Any]:
    codec = replay.converter.payload_codec
    return values_of(asyncio.run(codec.decode(list(payloads))) if codec and payloads else payloads)
