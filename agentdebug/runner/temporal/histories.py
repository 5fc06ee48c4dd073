"""Reads one run's history from rows, and writes events as rows.

A row is one event in Temporal's JSON, with the id `RUN/EVENT`. Its metadata has the server's notes on that event.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseError
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowHistory

from ..errors import Refusal
from ..protocol.rows import CheckpointRow, JsonObject, Rows, packed, unpacked

_SUFFIX = "_event_attributes"
_TICK_NANOSECONDS = 1_000


class History:
    """The events of one run, in order."""

    def __init__(self, run_id: str, events: Iterable[HistoryEvent], notes: "dict[int, JsonObject]") -> None:
        self.run_id, self.events, self.notes = run_id, list(events), notes

    @property
    def start(self) -> Any:
        return self.events[0].workflow_execution_started_event_attributes

    @property
    def now(self) -> int:
        """Returns the time of the last event, in nanoseconds."""
        return self.events[-1].event_time.ToNanoseconds()

    @property
    def is_closed(self) -> bool:
        endings = ("completed", "failed", "timed_out", "canceled", "terminated", "continued_as_new")
        return kind_of(self.events[-1]).removeprefix("workflow_execution_") in endings

    def up_to(self, event_id: int) -> "History":
        return History(self.run_id, self.events[:event_id], self.notes)

    def step_at(self, event_id: int) -> int:
        """Returns the number of the last step that the workflow had been given by this event."""
        return max((note["step"] for id_, note in self.notes.items() if "step" in note and id_ <= event_id), default=0)

    def add(self, kind: str, at: int = 0, /, **attributes: Any) -> HistoryEvent:
        """Appends an event, at this time or just after the one before."""
        fields: JsonObject = {"event_type": EventType.Value(f"EVENT_TYPE_{kind.upper()}"), kind + _SUFFIX: attributes}
        event = HistoryEvent(event_id=len(self.events) + 1, **fields)
        event.event_time.FromNanoseconds(max(at, self.now + _TICK_NANOSECONDS))
        self.events.append(event)
        return event

    def request_task(self) -> None:
        """Schedules a workflow task, unless one is under way."""
        last = next(filter(_is_task, map(kind_of, self.events[::-1])), "")
        if last not in ("workflow_task_scheduled", "workflow_task_started"):
            self.add("workflow_task_scheduled", attempt=1, start_to_close_timeout=self.start.workflow_task_timeout)

    def begin_task(self, at: int = 0) -> None:
        """Makes the history end as a workflow task starts, which is when the workflow's code runs."""
        if kind_of(self.events[-1]) == "workflow_task_started":
            return
        self.request_task()
        scheduled = next(event for event in self.events[::-1] if kind_of(event) == "workflow_task_scheduled")
        self.add("workflow_task_started", at, scheduled_event_id=scheduled.event_id)

    def rows(self, after: int = 0) -> Rows:
        return {"checkpoints": list(map(self._row, self.events[after:])), "blobs": [], "writes": []}

    def _row(self, event: HistoryEvent) -> CheckpointRow:
        data = packed(("json", json.dumps(MessageToDict(event)).encode()))
        place = f"{self.run_id}/{event.event_id:08}"
        notes = json.dumps(self.notes.get(event.event_id, {}))
        return {"ns": "", "id": place, "parent_id": None, "metadata": notes, "type": "json", "data": data["data"]}


def _is_task(kind: str) -> bool:
    return kind.startswith("workflow_task_")


def histories_in(rows: Rows) -> list[History]:
    runs: dict[str, list[CheckpointRow]] = {}
    for row in sorted(rows["checkpoints"], key=lambda row: row["id"]):
        runs.setdefault(row["id"].rpartition("/")[0], []).append(row)
    return [_history(run_id, found) for run_id, found in runs.items()]


def chosen_in(rows: Rows) -> "tuple[History, int]":
    """Returns the run of a fork's record, and the event from which it went on at the step that was asked for."""
    return next((run, id_) for run in histories_in(rows) for id_, note in run.notes.items() if note.get("chosen"))


def history_with(rows: Rows, moment_id: str) -> "tuple[History, int]":
    """Returns the newest run that has this step, and the event from which the workflow went on there."""
    found = [
        (history, id_)
        for history in histories_in(rows)
        for id_, note in history.notes.items()
        if moment_id in note.get("moments", ())
    ]
    return max(found, key=lambda pair: pair[0].now)


def _history(run_id: str, rows: list[CheckpointRow]) -> History:
    try:
        events = WorkflowHistory.from_json("", {"events": [json.loads(unpacked(row)[1]) for row in rows]}).events
    except (ParseError, ValueError, TypeError, AttributeError):  # their texts quote the payloads
        raise Refusal(
            "Temporal's SDK cannot read this history. If its payloads were decoded for display, export it again with"
            " `temporal workflow show -o json`."
        ) from None
    return History(run_id, events, {number: json.loads(row["metadata"]) for number, row in enumerate(rows, 1)})


def kind_of(event: HistoryEvent) -> str:
    return (event.WhichOneof("attributes") or "").removesuffix(_SUFFIX)


def details_of(event: HistoryEvent) -> Any:
    return getattr(event, kind_of(event) + _SUFFIX)


def values_of(payloads: Iterable[Payload]) -> list[Any]:
    """Returns the value of each payload, or its bytes as text where it is not JSON."""
    return [
        json.loads(payload.data)
        if payload.metadata.get("encoding", b"").startswith(b"json/")
        else payload.data.hex() or None
        for payload in payloads
    ]


def value_of(payloads: Iterable[Payload]) -> Any:
    """Returns payloads as the state shows them: one as its value, and several as a list."""
    values = values_of(payloads)
    return values[0] if len(values) == 1 else values or None


def payload_of(value: Any, like: "Payload | None" = None) -> Payload:
    """Encodes a plain value. A protobuf message keeps the type of the payload that it is `like`."""
    if value is None:
        return Payload(metadata={"encoding": b"binary/null"})
    is_message = like is not None and like.metadata.get("encoding") == b"json/protobuf"
    metadata = dict(like.metadata) if like and is_message else {"encoding": b"json/plain"}
    return Payload(metadata=metadata, data=json.dumps(value, separators=(",", ":")).encode())


def payloads_of(value: Any, count: int, name: str, like: Sequence[Payload] = ()) -> list[Payload]:
    """Encodes what `value_of` would show for `count` arguments of `name`."""
    if count == 1:
        return [payload_of(value, next(iter(like), None))]
    if not count and value not in (None, [], {}, ""):
        raise Refusal(f"`{name}` takes no value. Give null.")
    if count and not isinstance(value, list):
        raise Refusal(f"`{name}` takes {count} values. Give them as a list.")
    return [payload_of(part) for part in value or ()]
