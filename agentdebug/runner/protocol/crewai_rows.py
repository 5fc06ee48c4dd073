"""Describes the rows of a CrewAI thread. They hold its events, and never its agents, whose settings have the key.

A first row has a `run` and `events`. A row with a parent has only the events that follow its parent's.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from .rows import JsonObject

if TYPE_CHECKING:
    from typing import NotRequired

Event = JsonObject
MESSAGES, OUTPUTS = "agent_messages", "task_outputs"
STARTS = ("flow_started", "crew_kickoff_started", "lite_agent_execution_started")
FORKED = "checkpoint_fork_completed"
THREAD_VARIABLE = "AGENTDEBUG_THREAD"
"""Tells the SDK which thread is resumed. The SDK spells it too, as neither can count on importing the other."""
_KEPT = (
    *("flow_", "method_execution_", "crew_kickoff_", "task_", "lite_agent_", "llm_call_", "tool_usage_"),
    "human_feedback_",
)
_SERIALIZED_DEPTH = 5
_BULKY = {"agent", "task", "crew", "from_agent", "from_task", "available_functions", "callbacks"}


class Effect(TypedDict):
    """Holds a tool call that is known to have happened."""

    id: str  # of the event that records it
    tool: str
    arguments: Any
    result: Any


class Run(TypedDict):
    """Says whose events a row holds."""

    version: str  # of the CrewAI that wrote them
    thread_id: str
    name: str
    tasks: list[tuple[str, str]]  # the ids and names of a crew's, in order
    records_end: bool
    step: int  # of the row's last moment
    moments: dict[str, int]  # how many of the events it takes to tell each moment
    said: list[str]  # the event behind each of the agents' messages, or "" for a prompt
    effects: NotRequired[list[Effect]]  # for a resume: from every branch of the run


class PlainEdit(TypedDict):
    """Describes one change to a moment's values."""

    kind: Literal["added", "removed", "changed"]
    path: list[Any]
    new: Any
    inserted: bool
    event: NotRequired[str]  # the one behind the message that is changed


class Mark(TypedDict, total=False):
    """Says what agentdebug did between two events.

    It rides in an event of CrewAI's own, in the one field that CrewAI keeps when it restores a checkpoint.
    """

    kind: Literal["fork", "update", "resume", "stop"]  # only an update and a resume make a moment
    moment: str  # the id that a repair's moment was approved with
    edits: list[PlainEdit]
    stands_in: str  # the method that counts as finished
    result: Any  # what it counts as having returned
    due: list[str]
    unsent: list[str]  # the start events of tool calls that were stopped before they began
    metadata: JsonObject


def is_kept(kind: str) -> bool:
    return (kind.startswith(_KEPT) and kind != "flow_created") or kind == FORKED


def is_false_end(event: Event) -> bool:
    """Tells whether an event says that a call has finished, although it was cut off.

    CrewAI emits it, without an output, when a tool that is called in words raises what is no `Exception`.
    """
    return event["type"] == "tool_usage_finished" and bool(event.get("tool_class")) and event.get("output", "") is None


def was_blocked(end: Event) -> bool:
    return type(output := end.get("output")) is str and output.startswith("Tool execution blocked by hook")


def bulk_of(kind: str) -> set[str]:
    """Returns the fields that are left out of an event. The tools that a model is offered are part of its request."""
    return _BULKY if kind == "llm_call_started" else _BULKY | {"tools"}


def notes_of(event: Event) -> JsonObject:
    """Returns what agentdebug has noted on an event."""
    notes = (event.get("fingerprint_metadata") or {}).get("agentdebug")
    return notes if isinstance(notes, dict) else {}


def with_notes(event: Event, **notes: Any) -> Event:
    return {**event, "fingerprint_metadata": {"agentdebug": {**notes_of(event), **notes}}}


def mark_of(event: Event) -> Mark | None:
    return notes_of(event).get("mark") if event["type"] == FORKED else None


def begins_branch(event: Event) -> bool:
    return (event["type"] in STARTS and not event.get("parent_event_id")) or event["type"] == FORKED


def lines_in(rows: Iterable[tuple[str, str | None, str, bytes]]) -> dict[str, tuple[Run, list[Event]]]:
    """Returns the run and all the events that lead up to each row. A row is its id, parent, metadata and data."""
    lines: dict[str, tuple[Run, list[Event]]] = {}
    for id_, parent_id, metadata, data in rows:
        document = json.loads(data)
        run, before = lines[parent_id] if parent_id else (document["run"], [])
        lines[id_] = run, [*before, *signed(document["events"], metadata)]
    return lines


def signed(events: list[Event], metadata: str) -> list[Event]:
    """Moves a row's metadata into the mark that the row begins with."""
    if not (events and (mark := mark_of(events[0])) and (given := json.loads(metadata))):
        return events
    return [with_notes(events[0], mark={**mark, "metadata": given}), *events[1:]]


def edited(value: Any, path: list[Any], edit: PlainEdit) -> Any:
    """Returns a copy of a plain value with the edit made at this path."""
    if not path:
        return edit["new"]
    key, copy = path[0], value.copy()
    if len(path) > 1:
        copy[key] = edited(value[key], path[1:], edit)
    elif edit["kind"] == "removed":
        del copy[key]
    elif isinstance(copy, list) and edit["kind"] == "added":
        copy.insert(key, edit["new"])
    else:
        copy[key] = edit["new"]
    return copy


def parsed(arguments: Any) -> Any:
    """Returns a call's arguments, which CrewAI records as an object or as JSON text."""
    try:
        return json.loads(arguments)
    except (TypeError, ValueError, RecursionError):
        return arguments


def in_full(value: Any, depth: int = 0) -> Any:
    """Undoes CrewAI's recording of a request or a reply, which keeps only the `repr` of what lies deep inside."""
    if depth < _SERIALIZED_DEPTH:
        if type(value) is dict:
            return {key: in_full(part, depth + 1) for key, part in value.items()}
        return [in_full(item, depth + 1) for item in value] if type(value) is list else value
    try:
        return json.loads(json.dumps(ast.literal_eval(value)))
    except (TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
        return value


def reply_in(event: Event) -> JsonObject:
    """Returns the `content` and the `tool_calls` of a model's reply."""
    response = event.get("response")
    if event.get("call_type") == "tool_call" and type(response) is list and all(type(c) is dict for c in response):
        calls = [{**call, "args": parsed(call["args"])} for call in map(tool_call, response)]
        return {"content": "", "tool_calls": calls}
    return {"content": response if type(response) is str else json.dumps(in_full(response, 1)), "tool_calls": []}


def tool_call(item: JsonObject) -> JsonObject:
    """Reads a model's tool call, in the shape that OpenAI, Anthropic, Gemini or Bedrock gives it."""
    if "function" not in item:  # the first two are objects, which CrewAI counts as one level more
        item = in_full(item, 2 if "function_call" in item or item.get("type") == "tool_use" else 1)
    inner = item.get("function") or item.get("function_call") or item.get("toolUse") or item
    arguments: Any = next((inner[key] for key in ("arguments", "input", "args") if key in inner), {})
    return {"id": item.get("id") or inner.get("toolUseId"), "name": inner.get("name"), "args": arguments}


def task_name(text: Any) -> str:
    """Returns a task's name, or the description that stands for it, cut to 60 characters."""
    words = " ".join(str(text or "task").encode(errors="backslashreplace").decode().split())
    return words if len(words) <= 60 else words[:60].rpartition(" ")[0] + "…"


def output_in(event: Event) -> Any:
    """Returns a finished task's output, as a moment's values show it."""
    output = event["output"]
    return output.get("json_dict") or output.get("pydantic") or output.get("raw")
