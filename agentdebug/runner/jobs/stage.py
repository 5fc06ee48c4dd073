"""Builds the rows of a repair. The server checks them and shows them; nothing is written from here."""

import copy
import dataclasses
import datetime as dt
from functools import partial
from typing import Any

from pydantic import ValidationError

from ..common.references import attribute
from ..common.tracebacks import reason_of
from ..errors import Refusal
from ..graphs.edits import NULL_TASK, REMOVED, Editor, without_counters
from ..graphs.loader import Agent
from ..graphs.ownership import must_be_the_threads_own
from ..graphs.saver import RowSaver, no_rows
from ..graphs.task_calls import Call, calls_in
from ..protocol import received
from ..protocol.results import StageResult
from ..protocol.rows import JsonObject, Rows, WriteRow, packed
from .examine import pauses_of, validation

_CONTROL = ("__error__", "__interrupt__", "__resume__", "__error_source_node__")
_ROUTES = ("branch:", "join:", "start:", "__pregel_tasks")
_NO_WRITES = "__no_writes__"


def stage(job: received.Stage) -> StageResult:
    try:
        return _Staging(job).stage()
    except ValidationError as error:  # its own text quotes the state
        raise Refusal(f"The graph would refuse this state: {reason_of(error)}") from None


class _Staging:
    def __init__(self, job: received.Stage) -> None:
        self._job, self._agent = job, Agent(job)
        must_be_the_threads_own(self._agent, job)
        self._ns, self._base_id, self._node = job["ns"], job["parent_id"], job["as_node"]
        self._saver, self._editor = self._copy(job["rows"])
        self._tasks = self._editor.snapshot().tasks
        self._work: dict[str, list[WriteRow]] = {task.id: [] for task in self._tasks}
        for row in self._saver.write_rows(self._ns, self._base_id):
            self._work.setdefault(row["task_id"], []).append(row)
        planned = {NULL_TASK, *(task.id for task in self._tasks)}
        self._unplanned = {id_: rows[0]["task_path"] for id_, rows in self._work.items() if id_ not in planned}
        self._calls = calls_in(self._agent.graph, self._editor.saved(), self._tasks, self._unplanned)

    def _copy(self, rows: Rows, checkpoint_id: str = "") -> tuple[RowSaver, Editor]:
        saver, config = RowSaver(self._job, rows, self._agent.serde), self._agent.config(self._job["thread_id"])
        at = checkpoint_id or self._base_id
        return saver, Editor(self._agent.on(saver), saver, config, self._ns, at, through_tools=True)

    def _draft(self, values: dict[str, Any]) -> tuple[RowSaver, Editor]:
        """Returns a copy of the parent checkpoint with the new values, and without what its tasks wrote."""
        here = (self._ns, self._base_id)
        earlier = [row for row in self._job["rows"]["writes"] if (row["ns"], row["checkpoint_id"]) != here]
        saver, editor = self._copy({**self._job["rows"], "writes": earlier})
        editor.set_in_place(values)
        return saver, editor

    def stage(self) -> StageResult:
        job, editor = self._job, self._editor
        base, before = editor.saved(), editor.snapshot().values
        changed = editor.new_values(job["edits"], rerouted=bool(self._node))
        changed = _migrated(editor, job["migration"]) if job["migration"] else changed
        values, decided = {**editor.settled_values(), **changed}, {*job["decided"], *changed}
        self._must_know_the_graph({*base.checkpoint["channel_versions"], *values})
        results, unfinished = self._results(), [task for task in self._tasks if not _output(self._work[task.id])]
        stand_ins = self._stand_in(values, decided)
        for task in (task for task in self._tasks if task not in stand_ins and _output(self._work[task.id])):
            # A result that is still pending would undo the edit, or clash with it.
            kept = [
                row for row in self._work[task.id] if row["channel"] not in decided or editor.merges(row["channel"])
            ]
            self._work[task.id] = kept if _output(kept) else [*kept, self._nothing(task)]
        finished = [task for task in self._tasks if _output(self._work[task.id])]
        overruled = [result for result in results if result not in self._results()]
        for _, key in results if job["migration"] else ():
            if key in decided or key not in editor.graph.channels:
                raise Refusal(
                    f"A node has finished, and its pending result for {key!r} is still in the old shape."
                    " Repair this thread with edits instead of the migration."
                )

        checkpoint, carried = base.checkpoint, list(self._tasks)
        if self._node and (not stand_ins or len(finished) == len(self._tasks)):
            draft_saver, draft = self._draft(values)
            if stand_ins:
                draft_saver.add(writes=[row for task in finished for row in _output(self._work[task.id])])
                draft.complete_step()
                carried = []
            else:
                draft.route_as(self._node, goto=job["goto"])
                carried = [task for task in carried if task.path[0] != "__pregel_push"]
            checkpoint, values = draft.saved().checkpoint, draft.settled_values()
        elif self._tasks and any(_output(self._work[id_]) for id_ in self._unplanned.keys() - self._calls.keys()):
            raise Refusal(
                "This step holds the result of an error handler, or of a @task that today's code does not name."
                " A new checkpoint would lose it. Let the step finish, or rewind to an earlier one."
            )

        made = {
            "id": job["checkpoint_id"],
            "ts": dt.datetime.now(dt.timezone.utc).isoformat(),
            "updated_channels": None,
        }
        staged = no_rows()
        self._saver.emit = partial(_append, staged)
        checkpoint = {**editor.with_values(checkpoint, values), **made}
        self._saver.put(base.config, checkpoint, without_counters(self._metadata(base), values), {})
        repaired = self._copy(self._saver.rows(), job["checkpoint_id"])[1]
        after = repaired.snapshot()
        successors = {(task.name, task.path): task for task in after.tasks}
        moved = [task for task in carried if (task.name, task.path) in successors]
        for task in moved:
            self._carry(task, successors[task.name, task.path], repaired.saved())
        absorbed = [task for task in finished if stand_ins or task in moved]
        done = {id_: call.task for id_, call in self._calls.items() if _output(self._work[id_])}
        due = [(task.name, task.path) for task in after.tasks]
        dropped = [task for task in unfinished if task in stand_ins or (task.name, task.path) not in due]
        return {
            "graph": self._agent.name,
            "rows": staged,
            "next": [task.name for task in after.tasks],
            "absorbs": [*(t.id for t in absorbed), *(id_ for id_, t in done.items() if t in (*absorbed, *moved))],
            "replaced": [task.id for task in stand_ins],
            "overruled": overruled,
            "breakpoints": [task.name for task in after.tasks if task.name in pauses_of(editor.graph)["before"]],
            "skipped": list(dict.fromkeys(task.name for task in dropped if self._runs_a_subgraph(task))),
            **validation(editor.graph, before, after.values, [] if self._ns else job["invariants"]),
        }

    def _must_know_the_graph(self, keys: set[str]) -> None:
        """Refuses a subagent's repair if several graphs fit its checkpoint, and the choice could matter."""
        nodes = [task.name for task in self._tasks]
        for other in self._editor.lookalikes:
            if self._node or _wiring(other, keys, nodes) != _wiring(self._editor.graph, keys, nodes):
                raise Refusal(
                    "Several graphs of the project fit this subagent's checkpoint, and the repair depends on which one"
                    " wrote it. Repair the step that calls the tool instead."
                )

    def _runs_a_subgraph(self, task: Any) -> bool:
        return bool(self._editor.graph.nodes[task.name].subgraphs) or any(
            task.id in ns for ns in self._saver.checkpoints
        )

    def _results(self) -> list[tuple[str, str]]:
        """Returns a pair of a task and a key for each pending write to the state."""
        rows = [row for task in self._tasks for row in _output(self._work[task.id])]
        keys = [(row["task_id"], row["channel"]) for row in rows if not row["channel"].startswith((*_ROUTES, "__"))]
        return list(dict.fromkeys(keys))

    def _metadata(self, base: Any) -> JsonObject:
        own = ("agentdebug_", "writes", "run_id")
        inherited = {key: value for key, value in base.metadata.items() if not key.startswith(own)}
        return {**inherited, "source": "update", "step": base.metadata.get("step", -1) + 1, **self._job["provenance"]}

    def _stand_in(self, values: dict[str, Any], decided: set[str]) -> list[Any]:
        """Returns the tasks that the repair takes the place of. Each keeps its own results, and is routed again."""
        named = [task for task in self._tasks if task.name == self._node]
        if (index := self._job["send_index"]) is not None:
            named = [task for task in named if task.path[:2] == ("__pregel_push", index)]
        routed = [task for task in named if _output(self._work[task.id]) and not _erred(self._work[task.id])]
        stand_ins = [task for task in named if task not in routed] or named[-1:]
        if not stand_ins:
            return []
        old_routes = [row for row in self._work[stand_ins[0].id] if row["channel"].startswith(_ROUTES)]
        for task in stand_ins:
            state = [
                row for row in _output(self._work[task.id]) if not row["channel"].startswith((*_ROUTES, _NO_WRITES))
            ]
            self._work[task.id] = [row for row in state if row["channel"] not in decided]
        own = self._work[stand_ins[0].id]
        saver, draft = self._draft(values)
        draft.route_as(self._node, [(row["channel"], saver.load(row)) for row in own], self._job["goto"])
        routes = [row for row in saver.write_rows(self._ns, self._base_id) if row["channel"].startswith(_ROUTES)]
        decided |= {row["channel"] for row in own}
        own += routes or old_routes  # a node that routes by Command has no edges to follow
        for task in stand_ins:
            blank = self._nothing(task)
            renumbered: list[WriteRow] = [
                {**row, "task_id": blank["task_id"], "task_path": blank["task_path"], "idx": n}
                for n, row in enumerate(self._work[task.id])
            ]
            self._work[task.id] = renumbered or [blank]
        return stand_ins

    def _nothing(self, task: Any) -> WriteRow:
        """Returns the row by which LangGraph knows that a task has finished without a result."""
        from langgraph.pregel._algo import task_path_str

        return {
            "ns": self._ns,
            "checkpoint_id": self._base_id,
            "task_id": task.id,
            "task_path": task_path_str(task.path),
            "idx": 0,
            "channel": _NO_WRITES,
            **packed(self._saver.serde.dumps_typed(None)),
        }

    def _carry(self, task: Any, successor: Any, saved: Any) -> None:
        """Stores the rows of a task and of its `@task` calls, under the ids that they have on the new checkpoint."""
        calls = [Call(task, ()), *(call for call in self._calls.values() if call.task is task)]
        base = self._editor.saved()
        moves = [(call.place_in(base, task.id), call.place_in(saved, successor.id)) for call in calls]
        asked_in = {old.ns: new.ns for old, new in moves}
        for old, new in moves:
            rows = self._work[old.id] if old.id == task.id else _output(self._work[old.id]) or self._work[old.id]
            rows = [{**row, "checkpoint_id": self._job["checkpoint_id"], "task_id": new.id} for row in rows]
            self._saver.add(writes=self._carried(rows, new.ns, asked_in))

    def _carried(self, rows: list[WriteRow], ns: str, asked_in: dict[str, str]) -> list[WriteRow]:
        """Returns the rows that move: finished work and open questions. Answers were given about the old state.

        A question's id comes from the namespace that it was asked in. `asked_in` has the new one for each old one.
        """
        if _output(rows):
            return rows
        if {row["channel"] for row in rows} != {"__interrupt__"}:
            return []
        questions = []
        for question in self._saver.load(rows[0]):
            from_ns = partial(type(question).from_ns, None)
            now = next((new for old, new in asked_in.items() if from_ns(old).id == question.id), ns)
            questions.append(dataclasses.replace(question, id=from_ns(now).id))
        return [{**rows[0], **packed(self._saver.serde.dumps_typed(questions))}]


def _wiring(graph: Any, keys: set[str], nodes: list[str]) -> list[Any]:
    """Returns all of a graph that a change of values depends on: how it stores these keys, and starts these nodes."""
    channels = [graph.channels.get(key) for key in sorted(keys)]
    stored = [(type(channel), getattr(channel, "reducer", None)) for channel in channels]
    return [*stored, *(sorted(getattr(graph.nodes.get(node), "triggers", ())) for node in nodes)]


def _append(rows: Rows, more: Rows) -> None:
    rows["checkpoints"] += more["checkpoints"]
    rows["blobs"] += more["blobs"]
    rows["writes"] += more["writes"]


def _output(rows: list[WriteRow]) -> list[WriteRow]:
    return [row for row in rows if row["channel"] not in _CONTROL]


def _erred(rows: list[WriteRow]) -> bool:
    return any(row["channel"] == "__error__" for row in rows)


def _migrated(editor: Editor, reference: str) -> dict[str, Any]:
    """Returns the keys that a migration changes. A key that it leaves out stays, unless today's graph lacks it."""
    for key in editor.former_deltas():
        raise Refusal(
            f"{key!r} is stored as a DeltaChannel. Keep it as one in the graph until its threads are migrated."
        )
    old = {key: value for key, value in editor.values().items() if not key.startswith((*_ROUTES, "__"))}
    try:
        new = attribute(reference)(given := copy.deepcopy(old))
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"The migration raised {type(error).__name__}: {error}") from error
    new = given if new is None else new  # it may have changed the state in place
    if not isinstance(new, dict):
        raise Refusal(f"The migration must return the new state as a dict, but it returned a {type(new).__name__}.")
    changed = {key: value for key, value in new.items() if key not in old or _differs(old[key], value)}
    for key in changed.keys() - editor.graph.channels.keys():
        raise Refusal(
            f"The migration returned {key!r}, but the graph's state has no such key. Remove it from the result."
        )
    return {**changed, **dict.fromkeys(old.keys() - new.keys() - editor.graph.channels.keys(), REMOVED)}


def _differs(old: Any, new: Any) -> bool:
    try:
        return type(old) is not type(new) or bool(old != new) or repr(old) != repr(new)
    except Exception:  # an array, say
        return True
