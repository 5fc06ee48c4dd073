"""Gives a CrewAI thread's events as rows for a runner, up to any of its moments."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from agentdebug.runner.protocol.crewai_rows import Event, Run, begins_branch
from checkpoints.history.diffs import Change
from checkpoints.history.storage.rows import Blob, StoredCheckpoint, StoredRows
from checkpoints.sources.base.json_states import Moment
from checkpoints.sources.base.logs import Start
from checkpoints.sources.crewai.records import Record

_OPENING = ("method_execution_started", "task_started")


class Place(NamedTuple):
    """Where a moment lies in one branch."""

    record: Record
    way: Sequence[tuple[Moment, int, int]]  # each moment, the place of its event, and how many messages it has
    number: int  # in the way
    said: Sequence[str]

    @property
    def is_tip(self) -> bool:
        """Tells whether the run stopped here, even if it was restored or repaired afterwards."""
        return all(moment.source != "loop" for moment, _, _ in self.way[self.number + 1 : self.number + 2])

    def end_of(self, number: int) -> int:
        """Returns how many events come before the moment that follows this one of the way."""
        return self.way[number + 1][1] if number + 1 < len(self.way) else len(self.record.events)

    @property
    def events(self) -> list[Event]:
        """Returns the events up to the moment. Of a step that went on, only the start of a method or task is added."""
        own, events = self.way[self.number][1] + 1, self.record.events
        after = events[own : self.end_of(self.number)]
        kept = (event for event in after if self.is_tip or event["type"] in _OPENING or begins_branch(event))
        return [*events[:own], *kept]

    @property
    def run(self) -> Run:
        record, (moment, _, messages) = self.record, self.way[self.number]
        return {
            "version": record.version,
            "thread_id": record.thread_id,
            "name": record.name,
            "tasks": record.tasks,
            "records_end": record.records_end,
            "step": moment.step or 0,
            "moments": {self.way[number][0].id: self.end_of(number) for number in range(1, self.number + 1)},
            "said": list(self.said[:messages]),
        }


class CrewaiLog:
    def __init__(self) -> None:
        self.places: dict[str, Place] = {}

    def add(self, moment_id: str, place: Place) -> None:
        self.places.setdefault(moment_id, place)

    def place(self, moment_id: str) -> Place:
        """Returns a moment's place. The moment that takes a run's input stands for the next, which has it as state."""
        place = self.places[moment_id]
        return place if place.number else self.places[place.way[1][0].id]

    def branch(self, moment_id: str) -> StoredRows:
        """Returns a row for the moment's own run, after one for each earlier kickoff of the thread."""
        rows: list[StoredCheckpoint] = []
        id_: str | None = moment_id
        while id_:
            place = self.place(id_)
            rows.insert(0, row_of(place.way[place.number][0].id, place.run, place.events))
            id_ = place.way[0][0].parent_id
        return StoredRows(rows)

    def start(self, moment_id: str, last_id: str, edits: Sequence[Change]) -> Start:
        first, last = self.place(moment_id), self.place(last_id)
        id_ = first.way[first.number][0].id
        return Start(id_, self.branch(id_), StoredRows([row_of(last_id, last.run, last.events)]))

    def derived(self, moment_id: str) -> dict[str, Blob]:
        return {}


def row_of(id_: str, run: Run, events: Sequence[Event]) -> StoredCheckpoint:
    return StoredCheckpoint("", id_, None, "{}", "json", json.dumps({"run": run, "events": events}).encode())
