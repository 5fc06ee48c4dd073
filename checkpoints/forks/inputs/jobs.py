"""Builds the job that tells the runner what to do with a copy of a thread."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, Unpack, cast

import msgspec

from agentdebug.config import SourceConfig
from agentdebug.core.environment import aes_key
from agentdebug.launcher.projects import load_project
from agentdebug.runner.protocol.jobs import ForkJob, LiveMode, ThreadCopy, WrittenReply
from agentdebug.runner.protocol.messages import ForkMessage, StepReport
from agentdebug.runner.protocol.rows import Edit, JsonObject, MemoryRow
from checkpoints.forks.inputs import bases, snapshots, stored_rows
from checkpoints.history.due_tasks import UNNAMED
from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES, Decoder, read_metadata
from checkpoints.history.storage.ids import time_of
from checkpoints.history.storage.rows import Header, Layout, StoredRows
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.threads import reducers, runner_input


class Copied(ThreadCopy):
    """Holds what is taken from a source thread, as a fork's `Origin` and an exported test store it."""

    rows: None
    replaced: NotRequired[dict[str, str]]  # the stand-in for each real operation id; the runner never gets these


class Choices(TypedDict, total=False):
    """Holds the keys of a `ForkJob` that differ from those of an unedited fork."""

    ns: str
    edits: list[Edit]
    as_node: str
    follow: bool
    context: JsonObject
    until: str
    fakes: JsonObject
    replies: list[WrittenReply]
    fakes_used: Mapping[str, int]
    answers: JsonObject
    interrupt_answers: list[list[Any]]
    live: LiveMode
    live_keys: list[str]
    memory: list[MemoryRow]
    memory_written: list[MemoryRow]


def copy_of(
    reader: Reader, header: Header, origin_id: str, *, whole: bool = False, path: Sequence[Header] = ()
) -> tuple[StoredRows, Copied]:
    """Returns the rows to start from, and all else that is taken from the source. Neither holds a real operation id.

    The recording is of the `path` if one is given, and otherwise of what followed: `whole`, or the nearer part.
    """
    head = reader.head(header.ref.thread_id)
    levels = snapshots.levels_of(reader, header)
    start, path = snapshots.start_rows(reader, levels), path or snapshots.sequel(reader, levels[0].ref, whole=whole)
    sequel = reader.steps(path, MAX_VALUE_BYTES, as_planned=True)
    thread = runner_input.described(reader, head, start)
    job: Copied = {
        "thread_id": thread["thread_id"],
        "thread": {**thread["thread"], "id": origin_id},
        "graph_hint": thread["graph_hint"],
        "layout": thread["layout"],
        "rows": None,
        "inherited": thread["inherited"],
        "encrypted": thread["encrypted"],
        "pickled": thread["pickled"],
        "due": [name for name in sequel[0].next if name != UNNAMED],
        "recording": snapshots.recording(reader, sequel, levels),
        "turns": snapshots.turns(reader, sequel),
        "updates": snapshots.updates(sequel),
        "times": snapshots.times(sequel),
        "began": snapshots.turn_began(reader, levels[0]),
        "commit": bases.commit_in(levels[0].metadata),
        "sequel": [(item.header.step, item.id) for item in sequel],
    }
    written = (
        {stored_rows.channel_of(row): reader.decoder.value(stored_rows.unpacked(row))}
        for row in stored_rows.recorded_rows(job)
    )
    states = (reader.stored_states.at(level.ref).channels for level in levels)
    if replaced := stored_rows.stand_ins([*states, *written]):
        stored_rows.rewrite(start, job, stored_rows.replacing(replaced, reader.decoder))
    return start, {**job, "replaced": replaced}


def runnable(
    copied: Copied,
    start: StoredRows,
    source: SourceConfig,
    fork_id: str,
    *,
    rows: StoredRows | None = None,
    graph: str = "",
    thread_id: str = "",
    **choices: Unpack[Choices],
) -> ForkJob:
    """Returns the job that runs a copy. `rows` are those of a fork that has run before."""
    taken = copied.copy()
    taken.pop("replaced", None)  # the sandbox must not learn the real ids
    sent: ThreadCopy = taken
    return {
        # What an earlier release copied lacks these.
        "began": _made_at(start),
        "commit": "",
        "updates": [],
        "imported_at": copied.get("began"),
        **sent,
        "ns": "",
        "edits": [],
        "as_node": "",
        "follow": False,
        "until": "",
        "fakes": {},
        "fakes_used": {},
        "replies": [],
        "answers": {},
        "interrupt_answers": [],
        "live": "",
        "live_keys": [],
        "memory": [],
        "memory_written": [],
        "base": {"changed": [], "unversioned": {}, "settings_changed_at": 0},
        "last_step": None,
        "replay": False,
        "checking": False,
        "own_thread_id": False,
        "gap": "",
        "fingerprints": {},
        **choices,
        "mode": "fork",
        "graphs": load_project(source).graphs_for(source.graph, graph, hint=copied["graph_hint"]),
        "thread_id": thread_id or fork_id,
        # The second tells a timeline where the fork waited between two steps.
        "metadata": {"agentdebug_fork": fork_id, "agentdebug_run": len(rows.checkpoints) if rows else 0},
        "start": runner_input.to_send(start),
        "rows": None if rows is None else runner_input.to_send(rows),
        "turns_taken": _turns(rows or start) - _turns(start),
    }


def _made_at(rows: StoredRows) -> float:
    moment = time_of(max((row.id for row in rows.checkpoints), default=""))
    return moment.timestamp() if moment else 0


def _turns(rows: StoredRows) -> int:
    return sum(not row.ns and read_metadata(row.metadata).get("source") == "input" for row in rows.checkpoints)


def reader_of(fork_id: str, layout: str, rows: StoredRows, source: SourceConfig | None, graph: str) -> Reader:
    """Returns a reader of a fork's rows. `source` and `graph` name the code that ran, if it is still configured."""
    decoder = Decoder(aes_key())
    reader = Reader(MemoryRows(fork_id, cast(Layout, layout), rows, decoder), decoder)
    return reducers.with_reducers(reader, source, graph) if source else reader


class Trial:
    """Collects what a fork writes, where nothing is to be stored."""

    ID = "fork-trial"

    def __init__(self) -> None:
        self._batches: list[StoredRows] = []
        self.steps: list[StepReport] = []

    def keep(self, message: ForkMessage) -> None:
        if message["type"] == "rows":
            self._batches.append(msgspec.convert(message["rows"], StoredRows))
        elif message["type"] == "step":
            self.steps.append(message["step"])

    def reader(self, layout: str, source: SourceConfig, graph: str) -> Reader:
        return reader_of(self.ID, layout, StoredRows.merged(self._batches), source, graph)
