"""Turns an Agent Server's history items into rows, and into checkpoints that a fork can start from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from checkpoints.history import lineage
from checkpoints.history.due_tasks import PUSH, SENDS, START, UNNAMED
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.ids import python_task_id
from checkpoints.history.storage.rows import Blob, Body, Header, Ref, StoredCheckpoint, StoredRows
from checkpoints.history.values import opaque, same
from checkpoints.sources.agent_server.api import Item, ThreadInfo, id_of, parent_of, part, time_in
from checkpoints.sources.base import encoder
from checkpoints.sources.base.json_states import Moment, MomentRows, Work

# The runner reads these two, when it starts a fork from such a checkpoint.
_WENT_TO, _RAN_BEFORE = "__went_to__", "agentdebug_ran_before"
_WHOLE = "__root__"
_FORMAT = 4
_VERSION = f"{1:032}.0"
_STEPS_REMEMBERED = 200
_OF_THE_GRAPH = ("counters_since_delta_snapshot",)  # values come rebuilt, so no channel here is a delta


@dataclass
class ServerMoment(Moment):
    """A moment that also names the subgraphs which are still to be fetched for it."""

    inside: Sequence[str] = ()  # the namespaces of its tasks' subgraphs


def moments_of(items: Sequence[Item], labels: dict[str, Any]) -> list[ServerMoment]:
    """Returns the moments for one namespace's history items.

    `labels` are the thread's own metadata, where Aegra names the graph.
    """
    moments = {moment.id: moment for moment in (_moment(item, labels) for item in items)}
    for moment in moments.values():
        parent = moments.get(moment.parent_id or "")
        if parent and moment.source == "loop" and not parent.tasks:
            # Some node ran. `langgraph dev` leaves out one that a join started, and every server one that is gone.
            parent.tasks = [Work(f"{parent.id}/0", UNNAMED, {})]
    unwritten: dict[str | None, dict[str, Any]] = {}
    for id_ in reversed(lineage.newest_first({id_: moment.parent_id for id_, moment in moments.items()})):
        moment = moments[id_]
        parent = moments.get(moment.parent_id or "")
        # The server shows a key that nothing has written yet with its reducer's empty value. A saver has no such key.
        if moment.source == "input" and moment.parent_id is None:
            unwritten[id_] = {key: value for key, value in moment.values.items() if not value}
        elif parent:
            written = {key for task in parent.tasks for key in task.output or () if moment.source == "loop"}
            empty = unwritten.get(parent.id, {}).items()
            unwritten[id_] = {k: v for k, v in empty if k not in written and same(moment.values.get(k), v)}
        moment.values = {key: value for key, value in moment.values.items() if key not in unwritten.get(id_, ())}
        if parent and moment.source == "loop":
            _note_route(parent, moment)
    for moment in moments.values():
        if not any(_WENT_TO in (task.output or ()) for task in moment.tasks):
            _note_route(moment, None)
    return list(moments.values())


def _note_route(moment: Moment, following: Moment | None) -> None:
    """Adds to each finished task's output which nodes came next.

    The API leaves out the writes that route, and a fork that copies a task needs to know where it went.
    """
    nodes = following and [task.name for task in following.tasks]
    route = {"nodes": None if nodes == [UNNAMED] else nodes, "alone": len(moment.tasks) == 1}
    for task in moment.tasks:
        if task.output is not None:
            task.output[_WENT_TO] = route


def _moment(item: Item, labels: dict[str, Any]) -> ServerMoment:
    metadata = item["metadata"] if type(item.get("metadata")) is dict else {}
    step, source, values = metadata.get("step"), metadata.get("source"), item.get("values")
    tasks = [task for task in _listed(item.get("tasks")) if type(task) is dict]
    inside = (
        part(task, "checkpoint", "checkpoint_ns") or part(task, "state", "configurable", "checkpoint_ns")
        for task in tasks
    )
    moment = ServerMoment(
        id_of(item),
        parent_of(item),
        time_in(item.get("created_at")),
        step if type(step) is int else None,
        values if type(values) is dict else {} if values is None else {_WHOLE: values},
        source=source if type(source) is str else None,
        metadata={key: value for key, value in {**labels, **metadata}.items() if key not in _OF_THE_GRAPH},
        ns=str(part(item, "checkpoint", "checkpoint_ns") or ""),
        inside=[ns for ns in inside if type(ns) is str and ns],
    )
    tasks = tasks or [{"name": name} for name in _listed(item.get("next"))]
    moment.tasks = [_work(moment, number, task) for number, task in enumerate(tasks)]
    return moment


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else []


def _work(moment: Moment, number: int, task: Item) -> Work:
    name, result, error = str(task.get("name")), task.get("result"), task.get("error")
    work = Work(str(task.get("id") or f"{moment.id}/{number}"), name)
    work.send_index = _send_index(moment, number, work, task.get("path"))
    work.questions = [
        {"value": part(asked, "value"), "id": part(asked, "id")} for asked in _listed(task.get("interrupts"))
    ]
    if type(error) is dict:
        work.error = f"{error.get('type') or error.get('name') or 'Error'}: {error.get('message')}"
    elif error is not None:
        work.error = str(error)
    if result is not None:
        writes = {
            key: _listed(part(value, "$writes")) or [value]
            for key, value in (result if type(result) is dict else {_WHOLE: result}).items()
        }
        work.output = {key: values[0] for key, values in writes.items()}
        work.repeats = [(key, value) for key, values in writes.items() for value in values[1:]]
    return work


def _send_index(moment: Moment, number: int, task: Work, path: Any) -> int | None:
    """Returns a task's index among the step's Sends, or None if no Send started it.

    Aegra gives no path, but Sends come first, and a task's id tells whether it is one.
    """
    match path:
        case [str(kind), int(index), *_] if kind == PUSH:
            return index
        case [_, *_]:
            return None
    place = f"{moment.ns}|{task.name}" if moment.ns else task.name
    try:
        sent = python_task_id(moment.id, _FORMAT, [place, str((moment.step or 0) + 1), task.name, PUSH, str(number)])
    except ValueError:
        return None
    return number if sent == task.id else None


class HistoryRows(MomentRows):
    """The rows of a thread whose history the server gave."""

    def __init__(
        self, thread_id: str, moments: Sequence[ServerMoment], decoder: Decoder, *, whole: bool = False
    ) -> None:
        super().__init__(thread_id, moments, decoder)
        self.told = moments
        self.unvisited = [] if whole else list(dict.fromkeys(ns for moment in moments for ns in moment.inside))

    def blob(self, value: Any) -> Blob:
        return Blob("msgpack", encoder.pack(encoder.converted(value, encoder.from_agent_server)))

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        for body in super().bodies(refs):
            body.cells |= {key: self.blob(given) for key, given in _input(self.moments[body.ref]).items()}
            yield body

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        """Returns checkpoints with made-up channels, which make the same tasks due as on the server.

        What only the graph can tell is left to the runner.
        """
        rows = StoredRows([], [], [write for ref in refs for write in self._writes.get(ref, ())])
        for ref in filter(self.moments.__contains__, refs):
            moment = self.moments[ref]
            values = encoder.converted({**moment.values, **_input(moment)}, encoder.from_agent_server)
            pulled = [task.name for task in moment.tasks if task.send_index is None and task.name != START]
            values |= {f"branch:to:{name}": [None, True] for name in pulled}  # as a deferred node needs it
            if sends := [encoder.send(task.name, None) for task in moment.tasks if task.send_index is not None]:
                values[SENDS] = sends
            checkpoint = {
                "v": _FORMAT,
                "id": moment.id,
                "ts": (moment.time or datetime.now(UTC)).isoformat(),
                "channel_values": values,
                "channel_versions": dict.fromkeys(values, _VERSION),
                "versions_seen": {},
                "updated_channels": None,
                _RAN_BEFORE: self._ran_before(ref),
            }
            metadata = self._checkpoints[ref].metadata
            row = StoredCheckpoint(ref.ns, ref.id, moment.parent_id, metadata, "msgpack", encoder.pack(checkpoint))
            rows.checkpoints.append(row)
        return rows

    def _ran_before(self, ref: Ref) -> list[list[str]]:
        """Returns the nodes of each earlier step of this run, the latest first."""
        ran: list[list[str]] = []
        moment = self.moments[ref]
        for _ in range(_STEPS_REMEMBERED):
            parent = self.moments.get(ref._replace(id=moment.parent_id or ""))
            if parent is None or moment.source == "input":
                break
            if moment.source == "loop":
                ran.append([task.name for task in parent.tasks])
            moment = parent
        return ran


def _input(moment: Moment) -> dict[str, Any]:
    """Returns the `__start__` channel of a moment that begins a run. The input is what its first task wrote."""
    for task in moment.tasks:
        if task.name == START:
            given = {key: value for key, value in (task.output or {}).items() if key != _WENT_TO}
            return {START: given.get(_WHOLE, given)}
    return {}


class MissingHistoryRows(MomentRows):
    """The rows that stand for a thread whose history the server would not give."""

    def __init__(self, thread: ThreadInfo, reason: str, decoder: Decoder) -> None:
        time = datetime.fromtimestamp(thread.updated, UTC)
        super().__init__(thread.id, [Moment("unreadable", None, time, None, {}, (), None, thread.metadata)], decoder)
        self._reason = reason

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        return [replace(header, tasks=None) for header in super().headers(refs)]

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return (Body(ref, unreadable=opaque("not given", self._reason)) for ref in refs if ref in self.moments)

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        return StoredRows([replace(row, type="not given") for row in super().stored(refs).checkpoints])
