"""Builds what the runner is told about a thread. The runner gets rows, and never the source's address."""

import re

import msgspec

from agentdebug.core.errors import Conflict
from agentdebug.launcher.projects import Project
from agentdebug.runner.protocol.jobs import StoredThread, ThreadJob
from agentdebug.runner.protocol.rows import Rows
from checkpoints.history import lineage
from checkpoints.history.deltas import delta_channels
from checkpoints.history.due_tasks import START, UNNAMED
from checkpoints.history.messages import calls_of
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Header, Ref, StoredRows
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.history.values import fields_of, is_message, walk
from checkpoints.sources.redis.adapter import RedisRows
from checkpoints.threads.index.heads import graph_name

_ANCESTOR_BYTES = 32 * 2**20
_NOT_CONFIGURATION = ("source", "step", "parents", "writes", "run_id", "thread_id", "counters_since_delta_snapshot")
_NAMES_A_GRAPH = re.compile("graph|agent(?!debug)|assistant|workflow")
_FOREIGN_PREFIXES = ("checkpoint_", "agentdebug_", "langgraph_", "ls_", "lc_", "__")


def with_ancestors(reader: Reader, header: Header, wanted: int = 0) -> list[Ref]:
    """Returns the checkpoint, its parent, and up to `wanted` ancestors as their size allows.

    A thread with a DeltaChannel gets all its ancestors, because the value is rebuilt from them.
    """
    ref = header.ref
    ids = lineage.ancestry(reader.rows.links(ref.thread_id, ref.ns), ref.id)
    if not any(map(delta_channels, reader.rows.window(*ref, 10))):
        size = sum(reader.stored_states.at(ref, max_bytes=0).sizes.values())
        ids = ids[: max(2, min(wanted, _ANCESTOR_BYTES // (size + 1)))]
    return [ref._replace(id=id_) for id_ in ids]


def rows_to_continue(reader: Reader, head: Step) -> StoredRows:
    """Returns every row that LangGraph would load to carry on from the head."""
    thread_id = head.header.ref.thread_id
    subgraphs = Subgraphs(reader, thread_id)
    steps = [head, *subgraphs.live(head), *(reader.head(thread_id, ns) for ns in subgraphs.lasting)]
    if isinstance(reader.rows, RedisRows) and not all(reader.rows.is_loaded_next(step.header.ref) for step in steps):
        raise Conflict(
            "The Redis saver would not load this thread's newest checkpoint: its checkpoint_latest key is gone or"
            " names another. A run may be writing now, or the thread was stored by an unsupported version."
        )
    return reader.rows.stored(list(dict.fromkeys(r for step in steps for r in with_ancestors(reader, step.header))))


def to_send(rows: StoredRows) -> Rows:
    """Converts rows into their form in a job."""
    sent: Rows = msgspec.to_builtins(rows)
    return sent


def job_for(reader: Reader, head: Step, rows: StoredRows, project: Project, *graphs: str | None) -> ThreadJob:
    """Returns what every job about a stored thread has. The first of `graphs` that the project has is chosen."""
    thread = described(reader, head, rows)
    # Key by key, since mypy does not allow `**thread` in a type that has more optional keys.
    return {
        "thread_id": thread["thread_id"],
        "thread": thread["thread"],
        "graph_hint": thread["graph_hint"],
        "layout": thread["layout"],
        "rows": to_send(rows),
        "inherited": thread["inherited"],
        "encrypted": thread["encrypted"],
        "pickled": thread["pickled"],
        "graphs": project.graphs_for(*graphs, hint=thread["graph_hint"]),
    }


def described(reader: Reader, head: Step, rows: StoredRows) -> StoredThread:
    """Returns what the runner needs to find the thread's graph, and to read these rows of the thread."""
    ref = head.header.ref
    recent = reader.page(ref.thread_id, limit=50).steps
    nodes = {task.name for step in (head, *recent) for task in step.tasks if task.planned} - {START, UNNAMED}
    channels = reader.stored_states.at(ref, max_bytes=2**20).channels
    calls = [call for item in walk(channels) if is_message(item) for call in calls_of(item)]
    arguments: dict[str, set[str]] = {}
    for call in calls:
        arguments.setdefault(str(call["name"]), set()).update(map(str, fields_of(call.get("args")) or ()))
    inputs = {step.id for step in recent if step.header.source == "input"}
    first = next((step.next for step in recent if step.header.parent_id in inputs and step.header.source == "loop"), [])
    labels = [value for key, value in head.header.metadata.items() if type(value) is str and _NAMES_A_GRAPH.search(key)]
    return {
        "thread_id": ref.thread_id,
        "thread": {
            "id": ref.thread_id,
            "nodes": sorted(nodes),
            "channels": list(channels),
            "tools": sorted(arguments),
            "arguments": {tool: sorted(names) for tool, names in arguments.items()},
            "first": [node for node in first if node != UNNAMED],  # the nodes that a turn began with
            "labels": labels,
        },
        "graph_hint": graph_name(head.header),
        "layout": reader.rows.layout,
        # LangGraph copies a run's scalar configuration into its metadata.
        "inherited": {
            key: value
            for key, value in head.header.metadata.items()
            if type(value) in (str, int, float, bool)
            if key not in _NOT_CONFIGURATION and not key.startswith(_FOREIGN_PREFIXES)
        },
        "encrypted": any("+" in kind for kind in rows.types),
        "pickled": any(kind.startswith("pickle") for kind in rows.types),
    }
