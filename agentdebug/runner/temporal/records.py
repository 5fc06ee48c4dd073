"""Lists what a history says came from outside: the outcome of each call, and each signal, update and cancellation."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent

from .calls import Call, Outcome
from .histories import History, details_of, kind_of

LOCAL_MARKER = "core_local_activity"
_ENDINGS = ("completed", "failed", "timed_out", "canceled", "terminated")
_CALLERS = {"activity_task": "scheduled_event_id", "child_workflow_execution": "initiated_event_id"}
UPDATE, SIGNAL = "workflow_execution_update_accepted", "workflow_execution_signaled"
CANCELLATION = "workflow_execution_cancel_requested"


@dataclass(eq=False)
class RecordedCall:
    event_id: int
    name: str
    payloads: "list[Payload] | None"  # None where the input is not known
    milliseconds: int = 0  # of a timer
    outcome: "Outcome | None" = None
    ended_id: int = 0
    due: int = 0  # when the workflow learnt of the outcome, in nanoseconds


@dataclass(eq=False)
class Message:
    """A signal, an update or a request to cancel."""

    event: HistoryEvent
    due: int

    @property
    def name(self) -> str:
        kind, details = kind_of(self.event), details_of(self.event)
        if kind == CANCELLATION:
            return "cancellation"
        return str(details.accepted_request.input.name if kind == UPDATE else details.signal_name)


class Record:
    def __init__(self, history: History, local_inputs: "Mapping[int, list[Payload]] | None" = None) -> None:
        """A history lacks the inputs of local activities. `local_inputs` has those that are known, by number."""
        self.calls: dict[int, RecordedCall] = {}
        self.messages: list[Message] = []
        task_times = _next_task_times(history.events)
        began = 0
        for event in history.events:
            kind, details, due = (
                kind_of(event),
                details_of(event) if kind_of(event) else None,
                task_times[event.event_id],
            )
            began = due if kind == "workflow_task_started" else began
            if kind in (SIGNAL, CANCELLATION, UPDATE):  # an update is recorded after the task that was given it
                self.messages.append(Message(event, began if kind == UPDATE else due))
            elif call := _requested(event, kind, details, local_inputs or {}):
                self.calls[event.event_id] = call
            elif (ended := _ended(kind, details)) and (call := self.calls.get(ended[0])):
                call.outcome, call.ended_id, call.due = ended[1], event.event_id, due


def local_inputs(commands: Iterable[Any]) -> dict[int, list[Payload]]:
    return {call.command.seq: call.payloads for call in map(Call.of, commands) if call and call.kind == "local"}


def _next_task_times(events: list[HistoryEvent]) -> dict[int, int]:
    """Returns for each event when the next workflow task started, which is the time that the workflow sees."""
    times, time = {}, events[-1].event_time.ToNanoseconds()
    for event in reversed(events):
        time = event.event_time.ToNanoseconds() if kind_of(event) == "workflow_task_started" else time
        times[event.event_id] = time
    return times


def _requested(
    event: HistoryEvent, kind: str, details: Any, inputs: Mapping[int, list[Payload]]
) -> RecordedCall | None:
    id_ = event.event_id
    if kind == "activity_task_scheduled":
        return RecordedCall(id_, details.activity_type.name, list(details.input.payloads))
    if kind == "start_child_workflow_execution_initiated":
        return RecordedCall(id_, f"child {details.workflow_type.name}", list(details.input.payloads))
    if kind == "timer_started":
        return RecordedCall(id_, "timer", None, details.start_to_fire_timeout.ToMilliseconds())
    if kind == "marker_recorded" and details.marker_name == LOCAL_MARKER:
        data = json.loads(details.details["data"].payloads[0].data)
        result = details.details["result"].payloads if "result" in details.details else ()
        outcome = Outcome("failed", failure=details.failure) if details.HasField("failure") else _completed(result)
        if not data.get("backoff"):  # or else another attempt follows
            return RecordedCall(id_, data["activity_type"], inputs.get(data["seq"]), 0, outcome, id_)
    return None


def _completed(result: Iterable[Payload]) -> Outcome:
    return Outcome(result=next(iter(result), None))


def _ended(kind: str, details: Any) -> "tuple[int, Outcome] | None":
    """Returns the call that an event ends, and how."""
    if kind == "timer_fired":
        return details.started_event_id, Outcome()
    for caller, field in _CALLERS.items():
        if (ending := kind.removeprefix(f"{caller}_")) in _ENDINGS:
            failed = Outcome(ending, failure=getattr(details, "failure", None))
            return getattr(details, field), _completed(details.result.payloads) if ending == "completed" else failed
    return None
