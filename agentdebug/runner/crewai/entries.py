"""Pairs a run's events into entries: one for each method, task, call and question."""

import dataclasses
import datetime as dt
import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal

from ..protocol.crewai_rows import Event, in_full, notes_of, parsed, task_name
from ..protocol.rows import JsonObject

Kind = Literal["method", "task", "model", "tool", "question"]
_KINDS: dict[str, Kind] = {
    "method_execution": "method",
    "task": "task",
    "llm_call": "model",
    "tool_usage": "tool",
    "human_feedback": "question",
    "flow_input": "question",
}
_OPENING, _FAILING = ("started", "requested"), ("failed", "error")
_CLOSING = ("finished", "completed", "received", *_FAILING)
_PARAMETERS = ("temperature", "top_p", "max_tokens", "seed", "frequency_penalty", "presence_penalty", "n")
# Some providers make the ids up in each run, and keep their own objects beside a call.
_INCIDENTAL = ("id", "tool_call_id", "raw_tool_call_parts", "cache_breakpoint")


@dataclasses.dataclass(eq=False)
class Entry:
    kind: Kind
    name: str
    start: Event
    began: int  # the place of its start among the events
    signature: str  # equal for calls that ask the same
    end: "Event | None" = None
    ended: int = 0
    used: bool = False  # it has answered for something
    done: bool = False  # its end has been recorded again

    @property
    def error(self) -> str:
        failed = self.end and self.end["type"].rpartition("_")[2] in _FAILING
        return str(self.end.get("error") or "An error without a message") if self.end and failed else ""

    @property
    def succeeded(self) -> bool:
        return self.end is not None and not self.error

    @property
    def span(self) -> tuple[float, float]:
        return seconds_of(self.start), seconds_of(self.end or self.start)

    def holds(self, other: "Entry") -> bool:
        return self.began < other.began and 0 < other.ended < self.ended


def entries_in(events: Sequence[Event]) -> list[Entry]:
    """Returns the entries in the order in which they began."""
    found: list[Entry] = []
    unended: list[Entry] = []
    for place, event in enumerate(events):
        family, _, phase = event["type"].rpartition("_")
        kind = _KINDS.get(family)
        if kind is None or (kind == "method" and event["flow_name"] != events[0].get("flow_name")):
            continue
        if phase in _OPENING:
            found.append(Entry(kind, name_of(kind, event), event, place, signature_of(kind, event)))
            unended.append(found[-1])
        elif phase in _CLOSING:
            entry = next((entry for entry in reversed(unended) if entry.kind == kind and _ends(event, entry)), None)
            if entry:
                entry.end, entry.ended = event, place
                entry.signature = signature_of(kind, event) if kind == "task" else entry.signature
                unended.remove(entry)
    return found


def _ends(event: Event, entry: Entry) -> bool:
    if entry.kind == "model":
        return event.get("call_id") == entry.start.get("call_id")
    if entry.kind == "tool":  # the events of parallel calls name the wrong start
        return signature_of("tool", event) == entry.signature
    if entry.kind == "task":
        return event.get("task_id") == entry.start.get("task_id")
    return name_of(entry.kind, event) == entry.name


def name_of(kind: Kind, event: Event) -> str:
    if kind == "task":
        return task_name(event.get("task_name"))
    return str(event.get({"model": "model", "tool": "tool_name"}.get(kind, "method_name")) or "")


def signature_of(kind: Kind, event: Event) -> str:
    if kind == "model":
        return digest(request_in(event))
    if kind == "tool":
        return digest([event.get("tool_name"), parsed(event.get("tool_args"))])
    if kind == "task":  # only its end has the description, which tells apart the tasks of parallel crews
        return digest([name_of(kind, event), (event.get("output") or {}).get("description")])
    return digest([name_of(kind, event), event.get("message"), event.get("output")])


def request_in(start: Event) -> JsonObject:
    """Returns what a model was asked, by the aspects that a fork's findings compare."""
    given = in_full(start.get("messages")) or []
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(map(_essential, given))
    parameters = {name: start[name] for name in _PARAMETERS if start.get(name) is not None}
    return {
        "model": start.get("model"),
        "parameters": {**parameters, **({"stop": sorted(stop)} if (stop := start.get("stop_sequences")) else {})},
        "system": [message.get("content") for message in messages if message.get("role") == "system"],
        "tools": in_full(start.get("tools")) or [],
        "messages": [message for message in messages if message.get("role") != "system"],
    }


def _essential(message: JsonObject) -> JsonObject:
    kept = {key: part for key, part in message.items() if key not in _INCIDENTAL and part is not None}
    if calls := message.get("tool_calls"):
        functions = (call.get("function") or call for call in calls)
        kept["tool_calls"] = [{"name": f.get("name"), "args": parsed(f.get("arguments"))} for f in functions]
    return kept


def makes_moment(event: Event, flow: "str | None") -> bool:
    if event["type"] == "method_execution_finished":
        return bool(event["flow_name"] == flow)
    return event["type"] in ("task_completed", "llm_call_completed", "tool_usage_finished", "tool_usage_error")


def origins_of(events: Sequence[Event]) -> set[str]:
    """Returns the ids of these events, and of the recorded events that they repeat."""
    return {id_ for event in events for id_ in (event["event_id"], notes_of(event).get("of")) if id_}


def seconds_of(event: Event) -> float:
    time = dt.datetime.fromisoformat(event["timestamp"].replace("Z", "+00:00"))
    return (time if time.tzinfo else time.replace(tzinfo=dt.timezone.utc)).timestamp()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]
