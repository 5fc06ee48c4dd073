"""Gives a workflow's runs to a runner as rows: one for each event, with notes on where its steps and values are."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from agentdebug.core.errors import BadInput
from checkpoints.history.diffs import Change
from checkpoints.history.paths import format_path
from checkpoints.history.states import VARIABLES
from checkpoints.history.storage.rows import Blob, StoredCheckpoint, StoredRows
from checkpoints.history.values import Path
from checkpoints.sources.base.json_states import Moment, encoded
from checkpoints.sources.base.logs import Start
from checkpoints.sources.temporal.events import WorkflowRun

_NOT_EDITABLE = {
    VARIABLES: "A workflow's variables follow from its history. Change its input, an activity's result or a signal.",
    "output": "A workflow's output follows from its history. Change its input, an activity's result or a signal.",
    "results": "A fork can change what a result holds, but not add or remove one. To answer a later call, fake it.",
    "signals": "A fork can change what a signal holds, remove a signal, or add one at the end of the list.",
    "input": "A fork can change a workflow's input, but not remove it.",
}


@dataclass
class ToldRun:
    """One run, with what telling it has shown."""

    run: WorkflowRun
    after: Moment | None = None  # the last moment of the run before
    moments: list[tuple[Moment, int]] = field(default_factory=list)  # each with the event that made it
    values: dict[int, Path] = field(default_factory=dict)  # where an event's payload stands in the state
    followed: bool = False  # by a later run

    @cached_property
    def tasks(self) -> dict[str, int]:
        """Returns for each moment the event at which the workflow's code went on from it.

        That is the start of a workflow task, unless no worker has started one yet.
        """
        events = [event for event in self.run.events if not event.closes_run]
        found, task, failed = {}, 0, False
        ids = {event_id for _, event_id in self.moments}
        for event in reversed(events):
            if event.kind == "workflowTaskStarted" and not (failed and task):
                task = event.id
            elif event.kind.startswith("workflowTask") and event.kind != "workflowTaskScheduled":
                failed = event.kind != "workflowTaskCompleted" and not event.is_reset
            if event.id in ids:
                found[event.id] = task or events[-1].id
        last = max((event.id for event in events if event.kind == "workflowTaskStarted"), default=events[-1].id)
        return {moment.id: found.get(event_id, last) for moment, event_id in self.moments}

    @cached_property
    def starts(self) -> list[Moment]:
        """Returns the moments from which a workflow can go on. That leaves out its input and its end."""
        closing = self.run.events[-1].id if self.run.events[-1].closes_run else 0
        return [moment for moment, event_id in self.moments if moment.source != "input" and event_id != closing]

    def rows(self, last: Moment | None = None, chosen: Moment | None = None) -> StoredRows:
        """Returns the run's events, or those up to where it went on from the `last` moment."""
        notes: dict[int, dict[str, Any]] = {event_id: {"value": path} for event_id, path in self.values.items()}
        before = self.after
        notes[1]["after"] = before and {"id": before.id, "step": before.step, "time": str(before.time)}
        notes[1]["followed"] = self.followed
        for moment in (moment for moment, _ in self.moments if moment.source != "input"):
            notes.setdefault(self.tasks[moment.id], {}).setdefault("moments", []).append(moment.id)
        for moment in self.starts:
            note = notes[self.tasks[moment.id]]
            note["step"] = moment.step
            note |= {"chosen": True} if moment is chosen else {}
            note |= {"pinned": True} if moment is last and moment.metadata["event_id"] == self.tasks[moment.id] else {}
        return StoredRows(
            [
                StoredCheckpoint(
                    "", f"{self.run.id}/{e.id:08}", None, json.dumps(notes.get(e.id, {})), "json", encoded(e.document)
                )
                for e in self.run.events[: self.tasks[last.id] if last else None]
            ]
        )


class WorkflowLog:
    """Implements `Log` over the runs of one workflow."""

    def __init__(self, runs: Sequence[ToldRun]) -> None:
        self._runs = runs

    def run_of(self, moment_id: str) -> ToldRun:
        """Returns the newest run that has this moment. A reset copies the moments before it."""
        return next(told for told in reversed(self._runs) if moment_id in told.tasks)

    def branch(self, moment_id: str) -> StoredRows:
        return self.run_of(moment_id).rows()

    def derived(self, moment_id: str) -> dict[str, Blob]:
        told = self.run_of(moment_id)
        variables = told.run.notes.get(told.tasks[moment_id], {}).get(VARIABLES)
        is_input = moment_id == told.moments[0][0].id
        return {} if variables is None or is_input else {VARIABLES: Blob("json", encoded(variables))}

    def start(self, moment_id: str, last_id: str, edits: Sequence[Change]) -> Start:
        """Starts before the first edited value arrived, since all that the workflow did afterwards may depend on it."""
        told = self.run_of(last_id)
        chosen = next((moment for moment in reversed(told.starts) if moment.id <= moment_id), told.starts[0])
        first = min(_edited_events(told, edits), default=len(told.run.events) + 1)
        earlier = (moment for moment in reversed(told.starts) if moment.id <= chosen.id)
        start = next((moment for moment in earlier if told.tasks[moment.id] < first), told.starts[0])
        last = next((moment for moment in told.starts if moment.id == last_id), None)
        is_tip = last is None or last_id == told.moments[-1][0].id
        # The runs that a reset left behind share steps with this one, and hold what was done from those.
        left = [other.rows() for other in self._runs if other is not told and other.run.origin == told.run.origin]
        record = StoredRows.merged([told.rows(None if is_tip else last, chosen), *left])
        return Start(start.id, told.rows(start), record)


def why_fixed(key: str) -> str | None:
    """Returns why nothing under a key of a workflow's state can be edited, or None if something can."""
    return _NOT_EDITABLE[key] if key in (VARIABLES, "output") else None


def _edited_events(told: ToldRun, edits: Sequence[Change]) -> list[int]:
    """Returns the events whose payloads the edits change. Raises `BadInput` for an edit that no history could hold."""
    found, signals = [], sum(path[0] == "signals" for path in told.values.values())
    for edit in edits:
        path, key = edit.path, str(edit.path[0])
        inside = [id_ for id_, place in told.values.items() if path[: len(place)] == place]
        around = [id_ for id_, place in told.values.items() if place[: len(path)] == path and place != path]
        if inside and (edit.kind == "changed" or path != told.values[inside[0]]):
            found += inside
        elif key == "signals" and edit.kind == "removed" and around and signals:
            if min(around) < told.tasks[told.starts[0].id]:
                raise BadInput(f"{format_path(path)} came with the workflow's start, so it can only be changed.")
            found += around
        elif not (key == "signals" and edit.kind == "added" and len(path) < 3):
            raise BadInput(_NOT_EDITABLE.get(key, f"A workflow has no {key}. {_NOT_EDITABLE[VARIABLES]}"))
    return found
