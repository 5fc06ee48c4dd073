"""Builds the job that tells the runner what to do with a copy of a thread."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NotRequired, TypedDict, Unpack

import msgspec

from agentdebug.config import SourceConfig
from agentdebug.core.environment import aes_key
from agentdebug.launcher.projects import load_project
from agentdebug.runner.protocol.jobs import ForkJob, LiveMode, ThreadCopy, WrittenReply
from agentdebug.runner.protocol.messages import ForkMessage, StepReport
from agentdebug.runner.protocol.rows import Edit, JsonObject, MemoryRow
from checkpoints.forks.inputs import bases, snapshots, stored_rows
from checkpoints.history import lineage
from checkpoints.history.diffs import Change
from checkpoints.history.due_tasks import UNNAMED
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES, Decoder, read_metadata
from checkpoints.history.storage.ids import time_of
from checkpoints.history.storage.rows import Header, StoredRows
from checkpoints.sources.base.logs import Log, log_of
from checkpoints.sources.layouts import rows_from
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
    reader: Reader,
    header: Header,
    origin_id: str,
    *,
    whole: bool = False,
    path: Sequence[Header] = (),
    edits: Sequence[Change] = (),
) -> tuple[StoredRows, Copied]:
    """Returns the rows to start from, and all else that is taken from the source. Neither holds a real operation id.

    The recording is of the `path` if one is given, and otherwise of what followed: `whole`, or the nearer part.
    """
    if log := log_of(reader.rows, header.ref.thread_id):
        return _copy_of_log(reader, log, origin_id, path or snapshots.sequel(reader, header.ref, whole=whole), edits)
    levels = snapshots.levels_of(reader, header)
    start, path = snapshots.start_rows(reader, levels), path or snapshots.sequel(reader, levels[0].ref, whole=whole)
    sequel = reader.steps(path, MAX_VALUE_BYTES, as_planned=True)
    job: Copied = {
        **_facts(reader, levels[0], origin_id, start, sequel),
        "recording": snapshots.recording(reader, sequel, levels),
        "turns": snapshots.turns(reader, sequel),
        "updates": snapshots.updates(sequel),
    }
    written = (
        {stored_rows.channel_of(row): reader.decoder.value(stored_rows.unpacked(row))}
        for row in stored_rows.recorded_rows(job)
    )
    states = (reader.stored_states.at(level.ref).channels for level in levels)
    if replaced := stored_rows.stand_ins([*states, *written]):
        stored_rows.rewrite(start, job, stored_rows.replacing(replaced, reader.decoder))
    return start, {**job, "replaced": replaced}


def _copy_of_log(
    reader: Reader, log: Log, origin_id: str, path: Sequence[Header], edits: Sequence[Change]
) -> tuple[StoredRows, Copied]:
    """Copies one run of a framework that keeps a log. The log may move the start away from the first of the `path`."""
    first = path[0].ref
    run = [path[0], *takewhile(lambda header: header.source != "input", path[1:])]
    start = log.start(first.id, run[-1].ref.id, edits)
    ids = lineage.ancestry(reader.rows.links(first.thread_id, ""), max(run[-1].ref.id, start.moment_id))
    run = reader.rows.headers([first._replace(id=id_) for id_ in ids[ids.index(start.moment_id) :: -1]])
    facts = _facts(reader, run[0], origin_id, start.rows, reader.steps(run))
    return start.rows, {**facts, "record": runner_input.to_send(start.record), "replaced": {}}


def _facts(reader: Reader, root: Header, origin_id: str, start: StoredRows, sequel: Sequence[Step]) -> Copied:
    """Returns what a copy has whatever its framework, with an empty recording."""
    thread = runner_input.described(reader, reader.head(root.ref.thread_id), start)
    return {
        "thread_id": thread["thread_id"],
        "thread": {**thread["thread"], "id": origin_id},
        "graph_hint": thread["graph_hint"],
        "layout": thread["layout"],
        "rows": None,
        "inherited": thread["inherited"],
        "encrypted": thread["encrypted"],
        "pickled": thread["pickled"],
        "due": [name for name in sequel[0].next if name != UNNAMED],
        "recording": [],
        "turns": [],
        "updates": [],
        "times": snapshots.times(sequel),
        "began": snapshots.turn_began(reader, root),
        "commit": bases.commit_in(root.metadata),
        "sequel": [(item.header.step, item.id) for item in sequel],
    }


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


def reader_of(
    fork_id: str,
    layout: str,
    rows: StoredRows,
    source: SourceConfig | None,
    graph: str,
    notes: Mapping[str, JsonObject] | None = None,
) -> Reader:
    """Returns a reader of a fork's rows. `source` and `graph` name the code that ran, if it is still configured."""
    decoder = Decoder(aes_key())
    reader = Reader(rows_from(fork_id, layout, rows, decoder, notes), decoder)
    if log := log_of(reader.rows, fork_id):
        reader.states.derived = lambda ref: log.derived(ref.id)
        return reader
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
