"""Parses Temporal's history events, in the JSON of any of its tools."""

import base64
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from checkpoints.sources.base.event_logs import MALFORMED, printable, utc_time
from checkpoints.sources.base.json_states import unreadable

ENDS = ("Completed", "Failed", "TimedOut", "Canceled", "Terminated")
_RUN_ENDS = {f"workflowExecution{end}" for end in (*ENDS, "ContinuedAsNew")}
_SUFFIX = "EventAttributes"


class Event(NamedTuple):
    id: int
    time: datetime
    kind: str  # as its attributes are named: tools spell `eventType` in several ways
    details: dict[str, Any]
    document: dict[str, Any]

    @property
    def closes_run(self) -> bool:
        return self.kind in _RUN_ENDS

    @property
    def is_reset(self) -> bool:
        return self.kind == "workflowTaskFailed" and is_named(self.details.get("cause"), "RESET_WORKFLOW")


class WorkflowRun(NamedTuple):
    """One run of a workflow, with its events."""

    events: list[Event]
    description: dict[str, Any] | None = None  # what Describe said of it, which the history leaves out
    notes: Mapping[int, dict[str, Any]] = {}  # by event, where the run was read from rows

    @property
    def origin(self) -> str:
        """Returns the id of the run that wrote the first event. A reset copies the events up to its point."""
        return str(self.events[0].details.get("originalExecutionRunId") or self.events[0].time.isoformat())

    @property
    def beginning(self) -> Event:
        """Returns the first event that is this run's own: its last reset, or else the workflow's start."""
        return next((event for event in reversed(self.events) if event.is_reset), self.events[0])

    @property
    def id(self) -> str:
        return str(self.beginning.details.get("newRunId") or self.origin)


def event_in(document: dict[str, Any]) -> Event:
    key = next((key for key in document if key.endswith(_SUFFIX)), "")
    details = dict(document.get(key) or {})
    return Event(
        int(document["eventId"]), utc_time(document["eventTime"]), key.removesuffix(_SUFFIX), details, document
    )


def events_in(documents: list[dict[str, Any]]) -> list[Event]:
    """Parses events and puts them in order. Pages may overlap. Raises ValueError if any is missing."""
    events = {event.id: event for event in map(event_in, documents)}
    ordered = [events[id_] for id_ in sorted(events)]
    if not ordered or ordered[-1].id != len(ordered) or ordered[0].kind != "workflowExecutionStarted":
        raise ValueError("events are missing")
    return ordered


def is_named(value: Any, name: str) -> bool:
    """Returns whether an enum has this name, spelt TIMEOUT_TYPE_SCHEDULE_TO_START or, formerly, ScheduleToStart."""
    return str(value).replace("_", "").upper().endswith(name.replace("_", ""))


def seconds(duration: Any) -> float:
    try:
        return float(duration.removesuffix("s"))
    except MALFORMED:
        return 0


def name_of(named: Any) -> str:
    return printable((named or {}).get("name") or "(unnamed)")


def value_of(payloads: Any) -> Any:
    """Decodes payloads: one as its value, and several as a list. The HTTP API's shorthand gives bare values."""
    values = payloads if type(payloads) is list else [_decoded(item) for item in (payloads or {}).get("payloads") or ()]
    return values[0] if len(values) == 1 else values or None


def _decoded(payload: Any) -> Any:
    try:
        encoding, data = payload["metadata"]["encoding"], payload.get("data", "")
        if encoding.startswith(("json/", "binary/")):  # the web UI has decoded it
            return data
        encoding, data = base64.b64decode(encoding).decode(), base64.b64decode(data)
        if encoding in ("json/plain", "json/protobuf"):
            return json.loads(data)
    except MALFORMED:
        return unreadable("damaged", "The payload is not what its encoding says.")
    if encoding == "binary/null":
        return None
    return unreadable(encoding[:40], f"Its {len(data):,} bytes are binary, or need the workflow's own codec.")


def failure_text(failure: Any) -> str:
    """Returns a failure's type and message. For the wrapper of an activity or a child, it uses the cause."""
    failure = failure or {}
    if failure.get("cause") and {"activityFailureInfo", "childWorkflowExecutionFailureInfo"} & failure.keys():
        return failure_text(failure["cause"])
    kind = (failure.get("applicationFailureInfo") or {}).get("type")
    return printable(": ".join(str(part) for part in (kind, failure.get("message")) if part))
