"""Parses a CrewAI checkpoint into its events. The agents' settings are left out, as they hold the model's key."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentdebug.runner.protocol.crewai_rows import (
    STARTS,
    Event,
    begins_branch,
    bulk_of,
    is_false_end,
    is_kept,
    mark_of,
    task_name,
)
from agentdebug.runner.protocol.crewai_secrets import secrets_in
from checkpoints.sources.base.event_logs import printable, utc_time


class Record(NamedTuple):
    """What is kept of one checkpoint."""

    thread_id: str
    name: str  # of the flow, the crew or the agent
    events: list[Event]
    tasks: list[tuple[str, str]]  # the ids and names of a crew's, in order
    records_end: bool  # a checkpoint is written when the flow finishes
    version: str  # of CrewAI


def without_keys(data: bytes) -> bytes:
    """Masks the keys in a checkpoint's JSON wherever they occur.

    A provider repeats a key in its error, and a tool may return one.
    """
    keys = secrets_in(data)
    # A call's arguments are JSON inside the JSON, and so are escaped twice.
    keys |= {key.replace(b"\\", b"\\\\").replace(b'"', b'\\"') for key in keys}
    for key in sorted(keys, key=len, reverse=True):
        data = data.replace(key, b"[masked]")
    return data


def read_record(data: bytes, *, with_keys: bool = False) -> Record:
    """Parses a checkpoint. Only what goes back to production may be read `with_keys`."""
    document = json.loads(data if with_keys else without_keys(data))
    nodes = document["event_record"]["nodes"].values()
    events = [
        {key: part for key, part in event.items() if key not in bulk}
        for event in (node["event"] for node in nodes)
        if is_kept(event["type"]) and not is_false_end(event)
        for bulk in [bulk_of(event["type"])]
    ]
    events = _of_last_root(sorted(events, key=lambda event: utc_time(event["timestamp"])))
    root = events[0]
    kind = "flow" if "flow_name" in root else "crew" if "crew_name" in root else "agent"
    entities = [e for e in document["entities"] if e.get("entity_type") == kind and not e.get("executor_type")]
    entity = entities[0] if entities else {}
    if kind == "flow":
        # After a restore the file lists a blank flow first, and a fork has a new id. The events keep the first one.
        states = (event.get("state") for event in events if event.get("flow_name") == root["flow_name"])
        thread_id = next((state["id"] for state in states if state and state.get("id")), None)
        thread_id = thread_id or (root.get("inputs") or {}).get("id")
    else:
        thread_id = entity.get("id")
    _fill_in(events, {task["id"]: task.get("output") for task in entity.get("tasks") or ()})
    if kind == "flow" and entities:
        _catch_up(events, max(entities, key=lambda flow: len(flow.get("checkpoint_method_outputs") or ())))
    triggers = {name for e in entities if type(c := e.get("checkpoint")) is dict for name in c.get("on_events", ())}
    return Record(
        printable(thread_id or root["event_id"]),
        printable(root.get("flow_name") or root.get("crew_name") or entity.get("role") or kind),
        events,
        [(task["id"], task_name(task.get("name") or task.get("description"))) for task in entity.get("tasks") or ()],
        bool(triggers & {"*", "flow_finished"}),
        printable(document.get("crewai_version")),
    )


def _of_last_root(events: list[Event]) -> list[Event]:
    """Drops the events before the last outermost run began.

    The record of an agent that ran alone leaks into that of the process's next run.
    """
    names = [(e["type"], e.get("flow_name")) if e["type"] in STARTS else None for e in events]
    outermost = [name for name, e in zip(names, events, strict=True) if name and not e.get("parent_event_id")]
    return events[names.index(outermost[-1]) :] if outermost else events


def _fill_in(events: list[Event], outputs: dict[str, Any]) -> None:
    """Restores the fields that a restore has stripped from the events which CrewAI cannot load again."""
    by_id = {event["event_id"]: event for event in events}
    for event in events:
        start = by_id.get(event.get("started_event_id"), {})
        for name in ("flow_name", "method_name", "tool_name", "tool_args"):
            if name in start:
                event.setdefault(name, start[name])
        if event.get("tool_class") and start.get("tool_class"):  # in words, the start has the model's own spelling
            start["tool_name"] = event["tool_name"]
        if event["type"] == "task_completed":
            event.setdefault("output", outputs.get(event.get("task_id") or "") or {})


def _catch_up(events: list[Event], flow: dict[str, Any]) -> None:
    """Adds the end of each method that the file's state knows to have finished, and its events do not.

    A file's state can be ahead of its events, and a restore then skips such a method. Every end is named after its
    start, so it is the same one in each file that has it.
    """
    methods = [e for e in events if e["type"].startswith("method_") and e["flow_name"] == events[0]["flow_name"]]
    results: dict[str, list[Any]] = {}
    for item in flow.get("checkpoint_method_outputs") or ():
        if type(item) is dict and "method" in item:
            results.setdefault(item["method"], []).append(item.get("output"))
    unended: dict[str, Event] = {}
    for event in methods:
        if event["type"].endswith("_started"):
            unended[event["event_id"]] = event
        elif unended.pop(event.get("started_event_id") or "", None) and event["type"].endswith("_finished"):
            event["event_id"] = f"{event['started_event_id']} end"
    ends = Counter(event["method_name"] for event in methods if event["type"].endswith("_finished"))
    ends.update(mark["stands_in"] for event in events if (mark := mark_of(event)) and "stands_in" in mark)
    for id_, start in unended.items():
        if ends[name := start["method_name"]] < len(results.get(name, ())):
            later = events[events.index(start) + 1 :]
            restore = next((event for event in later if begins_branch(event)), None)
            place = events.index(restore) if restore else len(events)
            states = (e["state"] for e in events[place:] if e["type"] == "method_execution_started")
            end = {"type": "method_execution_finished", "event_id": f"{id_} end", "started_event_id": id_}
            end |= {"timestamp": (restore or events[-1])["timestamp"], "result": results[name][ends[name]]}
            events.insert(place, start | end | {"state": next(states, flow.get("checkpoint_state") or {})})
            ends[name] += 1


def with_errors(record: Record, ancestors: Iterator[Record]) -> Record:
    """Fills in the text of errors from the checkpoint's ancestors, since a restore strips that text."""
    lacking = {
        e["event_id"]: e for e in record.events if e["type"].endswith(("_failed", "_error")) and "error" not in e
    }
    while lacking and (ancestor := next(ancestors, None)):
        theirs = {event["event_id"]: event for event in ancestor.events}
        for id_, event in lacking.items():
            event |= theirs.get(id_, {})
        lacking = {id_: event for id_, event in lacking.items() if id_ in theirs and "error" not in event}
    return record
