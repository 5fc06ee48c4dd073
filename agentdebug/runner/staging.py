"""Builds the rows of a repair. The server checks them and shows them; nothing is written from here."""

import dataclasses
import datetime as dt
from typing import Any

from .editing import NULL_TASK, Editor, without_counters
from .loading import Agent
from .saver import RowSaver, no_rows
from .wire import Frame, Refusal, Wire, packed

_CONTROL = ("__error__", "__interrupt__", "__resume__", "__error_source_node__")


def stage(job: Frame, wire: Wire) -> Frame:
    agent = Agent(job)
    config = agent.config(job["thread_id"])
    original = RowSaver(job, job["rows"], agent.serde)
    editor = Editor(agent.on(original), original, config, "")
    head, tasks = editor.saved(), editor.snapshot().tasks
    writes: dict[str, list[Frame]] = {task.id: [] for task in tasks}
    writes |= _by_task(original.write_rows("", head.checkpoint["id"]))
    values = {**editor.settled_values(), **editor.new_values(job["edits"])}

    checkpoint, names = head.checkpoint, {task.name for task in tasks}
    if node := job["as_node"]:
        checkpoint, values = _routed(job, agent, node, values, tasks, writes)
    elif writes.keys() - {task.id for task in tasks} - {NULL_TASK} and tasks:
        raise Refusal("This step holds results of @task calls or error handlers, which a new checkpoint would lose.")
    checkpoint = {
        **editor.with_values(checkpoint, values),
        "id": job["checkpoint_id"],
        "ts": dt.datetime.now(dt.timezone.utc).isoformat(),
        "updated_channels": None,
    }
    inherited = {key: value for key, value in head.metadata.items() if not key.startswith(("agentdebug_", "writes"))}
    inherited.pop("run_id", None)
    metadata = {**inherited, "source": "update", "step": head.metadata.get("step", -1) + 1, **job["provenance"]}

    # For the ledger: the tasks whose effects the new state knows of, because it keeps or replaces their results.
    absorbed = [
        task.id for task in tasks if task.name == node or (_output(writes[task.id]) and (not node or node in names))
    ]
    metadata |= {"agentdebug_absorbs": ",".join(absorbed)} if absorbed else {}
    staged = no_rows()
    original.emit = lambda rows: staged.update({table: staged[table] + found for table, found in rows.items()})
    original.put(head.config, checkpoint, without_counters(metadata, values), {})
    successors = {(task.name, task.path): task for task in editor.snapshot().tasks}
    for task in tasks:
        successor = successors.get((task.name, task.path))
        if successor and not (node and task.path[0] == "__pregel_push"):
            original.add(writes=_carried(original, writes[task.id], successor, job["checkpoint_id"]))
    return {"graph": agent.name, "rows": staged, "next": [task.name for task in successors.values()]}


def _output(rows: list[Frame]) -> list[Frame]:
    return [row for row in rows if row["channel"] not in _CONTROL]


def _by_task(rows: list[Frame]) -> dict[str, list[Frame]]:
    grouped: dict[str, list[Frame]] = {}
    for row in rows:
        grouped.setdefault(row["task_id"], []).append(row)
    return grouped


def _routed(
    job: Frame, agent: Agent, node: str, values: dict[str, Any], tasks: Any, writes: dict[str, list[Frame]]
) -> tuple[Any, dict[str, Any]]:
    """The checkpoint after `node` has routed on the new values, made on a copy of the rows."""
    earlier = [row for row in job["rows"]["writes"] if row["checkpoint_id"] != job["head_id"]]
    draft = RowSaver(job, {**job["rows"], "writes": earlier}, agent.serde)
    editor = Editor(agent.on(draft), draft, agent.config(job["thread_id"]), "")
    editor.set_in_place(values)
    finished = {}
    # Standing in for a task that is due completes its step, so the siblings' results belong in the new state.
    for task in tasks if any(task.name == node for task in tasks) else ():
        output = _output(writes[task.id])
        if (output and task.name in finished) or (output and task.name == node and task.path[0] == "__pregel_push"):
            raise Refusal(f"Several {task.name} tasks ran in this step, and their results cannot be kept apart.")
        if output and task.name != node:
            finished[task.name] = {
                row["channel"]: draft.load(row)
                for row in output
                if not row["channel"].startswith(("branch:", "join:", "__"))
            }
    editor.route_as(node, finished)
    return editor.saved().checkpoint, editor.settled_values()


def _carried(saver: RowSaver, rows: list[Frame], task: Any, checkpoint_id: str) -> list[Frame]:
    """A task's rows under the id that it has on the new checkpoint.

    Finished work and open questions move. Answers do not: they were given about the old state.
    """
    place = {"checkpoint_id": checkpoint_id, "task_id": task.id}
    channels = {row["channel"] for row in rows}
    if channels - set(_CONTROL):
        return [{**row, **place} for row in rows]
    if channels != {"__interrupt__"}:
        return []
    questions = [
        dataclasses.replace(question, id=type(question).from_ns(None, f"{task.name}:{task.id}").id)
        for question in saver.load(rows[0])
    ]
    return [{**rows[0], **place, **packed(saver.serde.dumps_typed(questions))}]
