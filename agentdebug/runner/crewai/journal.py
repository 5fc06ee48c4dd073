"""Hands a run's new events to the worker as they happen. CrewAI's own checkpoints lag, so they are switched off."""

import datetime as dt
import json
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from ..protocol.crewai_rows import FORKED, Event, Mark, with_notes
from ..protocol.rows import CheckpointRow, JsonObject, Rows, packed
from ..sandbox import scopes
from .entries import seconds_of
from .threads import Thread

_TICK = 2e-6


class Journal:
    def __init__(self, thread: Thread, send: Callable[[Rows], object], waits: Sequence[str]) -> None:
        """An event whose type is among the `waits` is sent only with the next one."""
        self._send, self._waits, self._row_id = send, waits, thread.row_id
        self._time, self._after = seconds_of(thread.events[-1]), thread.events[-1]["event_id"]
        self._waiting: list[Event] = []
        self.changed = threading.Condition()  # its lock keeps the events in order

    def add(self, event: Event) -> None:
        with self.changed:
            # Events are read in the order of their times, and the last writer's clock may be ahead of ours.
            self._time = max(_now(), self._time + _TICK)
            self._waiting.append({**event, "timestamp": iso(self._time)})
            if event["type"] not in self._waits:
                self.flush()

    def flush(self) -> None:
        with self.changed:
            if self._waiting:
                id_ = f"{iso(self._time)[:19].replace('-', '').replace(':', '')}_{new_id()[:8]}"
                row = row_of(id_, self._row_id, self._after, self._waiting)
                self._row_id, self._after, self._waiting = id_, self._waiting[-1]["event_id"], []
                self._send({"checkpoints": [row], "blobs": [], "writes": []})


def row_of(
    id_: str, parent_id: str, after: str, events: Sequence[Event], metadata: "JsonObject | None" = None
) -> CheckpointRow:
    """Returns a row of events. `after` names the event that they follow, by which a writer sees another run's."""
    data = json.dumps({"after": after, "events": events}).encode()
    return {
        "ns": "",
        "id": id_,
        "parent_id": parent_id,
        "metadata": json.dumps(metadata or {}),
        **packed(("json", data)),
    }


def new_event(kind: str, **fields: Any) -> Event:
    return {"type": kind, "timestamp": iso(_now()), **fields, "event_id": new_id()}


def marked(mark: Mark, **fields: Any) -> Event:
    return with_notes(new_event(FORKED, **{"branch": "agentdebug", **fields}), mark=mark)


def new_id() -> str:
    with scopes.entered(None):  # or it would be drawn like the project's own ids
        return str(uuid.uuid4())


def iso(seconds: float) -> str:
    return dt.datetime.fromtimestamp(seconds, dt.timezone.utc).isoformat(timespec="microseconds")


def _now() -> float:
    return time.time_ns() / 1e9  # the sandbox replaces the other clocks
