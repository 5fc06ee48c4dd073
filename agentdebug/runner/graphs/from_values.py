"""Completes a thread that came as values alone, as from an Agent Server, with what its graph can tell.

Such a source says which nodes ran and which were due, but not what a join had collected, what a Send carried,
which writes did the routing, or which class a value had.
"""

import functools
import json
import typing
from contextlib import suppress
from typing import Any, TypedDict

from langgraph.types import Send
from pydantic import TypeAdapter

from ..errors import Refusal
from ..protocol import received
from ..protocol.rows import CheckpointRow, packed, repack
from .edits import Editor
from .loader import Agent
from .saver import RowSaver

WENT_TO, _RAN_BEFORE = "__went_to__", "agentdebug_ran_before"
_SENDS, _TRIGGER, _UNNAMED = "__pregel_tasks", "branch:to:", "(unnamed)"


class Route(TypedDict):
    """Says where a task went, in a source that keeps no routing writes."""

    nodes: list[str] | None  # those that were due next, if the source tells
    alone: bool  # no other task ran in its step


def complete(agent: Agent, job: received.Fork) -> None:
    """Changes the checkpoints that a fork starts from, in place. Any that a saver wrote are left alone."""
    latest = {row["ns"]: row for row in sorted(job["start"]["checkpoints"], key=lambda row: row["id"])}
    saver = RowSaver(job, job["start"], agent.serde)
    for task in job["recording"]:
        if any(row["channel"] == WENT_TO for row in task["writes"]):
            hints = _hints(_graph_at(agent.graph, "|".join(level[1] for level in task["position"][:-1])))
            for write in (write for write in task["writes"] if write["channel"] in hints):
                repack(write, agent.serde.dumps_typed(_typed(saver.load(write), hints[write["channel"]])))
    for ns, row in latest.items() if job["layout"] == "whole" else ():
        checkpoint = saver.load(row)
        if _RAN_BEFORE not in checkpoint:
            continue
        ran, values = checkpoint.pop(_RAN_BEFORE), checkpoint["channel_values"]
        graph = _graph_at(agent.graph, ns)
        if not hasattr(graph, "builder"):
            raise Refusal(
                "This source does not store an entrypoint's input, so only a StateGraph can be forked from it."
            )
        values.update({key: _typed(values[key], hint) for key, hint in _hints(graph).items() if key in values})
        if _SENDS in values:
            values[_SENDS] = _sends(agent, job, row, checkpoint, ran[0] if ran else [])
        untold = values.pop(_TRIGGER + _UNNAMED, None)
        values.update(waiting := _waiting(graph, ran, values, with_full_joins=bool(untold)))
        if untold and not any(channel.startswith("join:") for channel in waiting):
            raise Refusal("This source does not store which node ran from this step. Fork from the step before.")
        version = max(checkpoint["channel_versions"].values(), default=saver.get_next_version(None))
        checkpoint["channel_versions"] = dict.fromkeys(values, version)
        repack(row, agent.serde.dumps_typed(checkpoint))


def _graph_at(root: Any, ns: str) -> Any:
    path = "|".join(part.partition(":")[0] for part in ns.split("|") if not part.isdigit())
    return next((graph for _, graph in root.get_subgraphs(namespace=path, recurse=True)), root) if ns else root


@functools.cache
def _hints(graph: Any) -> dict[str, Any]:
    """Returns the type of each state key, except for messages, which come with their types."""
    hints: dict[str, Any] = {}
    for schema in getattr(getattr(graph, "builder", None), "schemas", ()):
        with suppress(Exception):  # a name that only a type checker knows
            hints.update(typing.get_type_hints(schema))
    return {key: hint for key, hint in hints.items() if "Message" not in str(hint)}


def _typed(value: Any, hint: Any) -> Any:
    """Converts a value to the type in the state's schema, if that keeps its JSON. A wrong value stays wrong."""
    with suppress(Exception):
        adapter = TypeAdapter(hint)
        typed = adapter.validate_python(value)
        if _text(adapter.dump_python(typed, mode="json")) == _text(value):
            return typed
    return value


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True).replace("+00:00", "Z")


def _sends(agent: Agent, job: received.Fork, row: CheckpointRow, checkpoint: Any, senders: list[str]) -> list[Send]:
    """Has the routers of the step before make the checkpoint's Sends again."""
    wanted = [send.node for send in checkpoint["channel_values"][_SENDS]]
    state = {key: value for key, value in checkpoint["channel_values"].items() if not is_route(key)}
    bare: CheckpointRow = {**row, **packed(agent.serde.dumps_typed({**checkpoint, "channel_values": state}))}

    def sent_by(node: str) -> list[Send]:
        draft = RowSaver(job, {"checkpoints": [bare], "blobs": [], "writes": []}, agent.serde)
        editor = Editor(agent.on(draft), draft, agent.config(job["thread_id"]), row["ns"])
        editor.route_as(node, {})
        return list(editor.saved().checkpoint["channel_values"].get(_SENDS, []))

    choices = [senders]
    if json.loads(row["metadata"]).get("source") == "update":  # the source does not tell which node it stood in for
        choices += [[node] for node in _graph_at(agent.graph, row["ns"]).builder.branches]
    for nodes in choices:
        with suppress(Exception):  # a router that cannot read this state is not the one
            made = [send for node in nodes for send in sent_by(node)]
            if [send.node for send in made] == wanted:
                return made
    raise Refusal(
        f"This source does not store what was sent to {wanted[0]!r}, and the graph's routers do not send it again."
        " Fork from the step before."
    )


def _waiting(graph: Any, ran: list[list[str]], values: dict[str, Any], *, with_full_joins: bool) -> dict[str, Any]:
    """Returns the channels of the joins and deferred nodes that earlier steps reached, and that are not due yet."""

    def since(node: str) -> set[str]:
        last = next((n + 1 for n, names in enumerate(ran) if node in names), len(ran))
        return {name for names in ran[:last] for name in names}

    waiting: dict[str, Any] = {}
    deferred = {name for name, node in graph.builder.nodes.items() if getattr(node, "defer", False)}
    for sources, target in graph.builder.waiting_edges:
        arrived = since(target) & set(sources)
        unfired = with_full_joins or target in deferred or arrived != set(sources)
        if arrived and unfired and _TRIGGER + target not in values:
            waiting[f"join:{'+'.join(sources)}:{target}"] = (arrived, False) if target in deferred else arrived
    for source, target in graph.builder.edges:
        if target in deferred and source in since(target) and _TRIGGER + target not in values:
            waiting[_TRIGGER + target] = (None, False)
    return waiting


def is_route(channel: str) -> bool:
    return channel.startswith(("branch:", "join:")) or channel == _SENDS


def _target(write: tuple[str, Any]) -> str:
    return str(write[1].node if write[0] == _SENDS else write[0].rpartition(":")[2])


def triggers_of(route: "Route | None") -> list[tuple[str, Any]]:
    return [(_TRIGGER + node, None) for node in dict.fromkeys(route["nodes"] or ())] if route else []


def routing(task: Any, recorded: list[tuple[str, Any]], route: Route) -> list[tuple[str, Any]]:
    """Returns what the task's edges and routers write, given its recorded result."""
    own = [write for write in task.writes if is_route(write[0])]
    task.writes.clear()
    task.writes.extend(write for write in recorded if not is_route(write[0]))
    for writer in task.writers:
        writer.invoke(None, task.config)
    found = [write for write in task.writes if is_route(write[0])]
    reached = set(map(_target, found))
    # What is left came from a Command. The node's own is taken if it got as far, as that may hold Sends.
    commanded = [write for write in own if _target(write) not in reached]
    found += [write for write in commanded if route["nodes"] is None or _target(write) in route["nodes"]]
    if route["alone"]:
        found += [write for write in triggers_of(route) if _target(write) not in set(map(_target, found))]
    return found if found or task.writes else [("__no_writes__", None)]
