"""The base for sources that give their history as states in plain JSON, without LangGraph's channels."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from checkpoints.history.due_tasks import PULL, PUSH
from checkpoints.history.steps import ERROR, INTERRUPT, RESUME
from checkpoints.history.storage.decoder import Decoder, read_metadata
from checkpoints.history.storage.rows import (
    Blob,
    Body,
    DeclaredTask,
    Header,
    Ref,
    StoredCheckpoint,
    StoredRows,
    StoredWrite,
)
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.sources.base.whole_threads import Threadwise

_FORMAT = 4
_NO_WRITES = "__no_writes__"


@dataclass
class Work:
    """A task that runs from a moment. It is due unless it has an output, an error or a question."""

    id: str  # unique in its moment
    name: str
    output: dict[str, Any] | None = None  # by state key; empty if it finished and changed nothing
    error: str | None = None
    questions: Sequence[dict[str, Any]] = ()  # each with a "value", and perhaps an "id"
    answers: Sequence[Any] = ()
    send_index: int | None = None
    repeats: Sequence[tuple[str, Any]] = ()  # further writes to keys of its output


@dataclass
class Moment:
    """A checkpoint as an adapter describes it: the state at some time, and the tasks that ran from there."""

    id: str  # later ones sort later, as text; the greatest is the head
    parent_id: str | None
    time: datetime | None  # with a time zone
    step: int | None
    values: Mapping[str, Any]
    tasks: Sequence[Work] = ()
    source: str | None = "loop"  # or input, update or fork
    metadata: dict[str, Any] = field(default_factory=dict)
    ns: str = ""  # `name:id` of the task that it happened inside


def chat_message(role: str, **fields: Any) -> dict[str, Any]:
    """Returns a value that shows as a chat message.

    The roles are ai, human, system and tool, and the fields are LangChain's.
    """
    name = "AIMessage" if role == "ai" else f"{role.capitalize()}Message"
    return {"lc": 1, "type": "constructor", "id": ["langchain_core", "messages", name], "kwargs": fields}


def unreadable(kind: str, reason: str) -> dict[str, Any]:
    """Returns a value that shows as unreadable, with this reason."""
    return {"lc": 1, "type": "unreadable", "kind": kind, "reason": reason}


class Transcripts(Threadwise):
    """The catalogue of a source of plain JSON states. A subclass implements `stamps` and `moments`."""

    @abstractmethod
    def moments(self, thread_id: str) -> Sequence[Moment]:
        """Returns a thread's moments, in any order. There are none if there is no such thread."""

    def load(self, thread_id: str) -> MemoryRows:
        return MomentRows(thread_id, self.moments(thread_id), self.decoder)


class MomentRows(MemoryRows):
    """The rows of one thread, made from its moments.

    A state is encoded only when it is read, so moments may share their values.
    """

    def __init__(self, thread_id: str, moments: Sequence[Moment], decoder: Decoder) -> None:
        self.moments = {Ref(thread_id, moment.ns, moment.id): moment for moment in moments}
        rows = StoredRows(
            [StoredCheckpoint(m.ns, m.id, m.parent_id, _metadata(m), "json", b"") for m in moments],
            [],
            [write for moment in moments for task in moment.tasks for write in _writes(moment, task, self.blob)],
        )
        super().__init__(thread_id, "whole", rows, decoder)

    def blob(self, value: Any) -> Blob:
        return Blob("json", encoded(value))

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        return [
            Header(
                ref,
                moment.parent_id,
                read_metadata(self._checkpoints[ref].metadata),
                moment.time,
                [DeclaredTask(task.id, task.name, task.send_index) for task in moment.tasks],
            )
            for ref in refs
            if (moment := self.moments.get(ref))
        ]

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        for ref in refs:
            if moment := self.moments.get(ref):
                cells = {key: self.blob(value) for key, value in moment.values.items()}
                yield Body(ref, _FORMAT, moment.time.isoformat() if moment.time else None, cells=cells)

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        rows = super().stored(refs)
        rows.checkpoints = [
            StoredCheckpoint(row.ns, row.id, row.parent_id, row.metadata, "json", _whole(self.moments[ref]))
            for ref in refs
            if (row := self._checkpoints.get(ref))
        ]
        return rows


def encoded(value: Any) -> bytes:
    """Returns the value as compact JSON. Text outside ASCII is not escaped, so that a search finds its bytes."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _whole(moment: Moment) -> bytes:
    return encoded({"v": _FORMAT, "id": moment.id, "channel_values": dict(moment.values)})


def _metadata(moment: Moment) -> str:
    return encoded({**moment.metadata, "source": moment.source, "step": moment.step}).decode()


def _writes(moment: Moment, task: Work, blob_of: Callable[[Any], Blob]) -> Iterator[StoredWrite]:
    path = f"~{PULL}, {task.name}" if task.send_index is None else f"~{PUSH}, {task.send_index:010d}"
    output = () if task.output is None else (task.output or {_NO_WRITES: None}).items()
    special = {-1: (ERROR, task.error), -3: (INTERRUPT, list(task.questions)), -4: (RESUME, list(task.answers))}
    told = [(idx, pair) for idx, pair in special.items() if pair[1] not in (None, [])]
    for idx, (channel, value) in [*told, *enumerate([*output, *task.repeats])]:
        blob = blob_of(value)
        yield StoredWrite(moment.ns, moment.id, task.id, path, idx, channel, blob.type, bytes(blob.data))
