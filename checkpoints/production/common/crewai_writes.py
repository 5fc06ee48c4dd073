"""Adds a checkpoint to a CrewAI source, as a file or as a row, on a branch of agentdebug's own.

The rows that were approved hold only events. The agents' settings, with their keys, are copied from the checkpoint
that the new one follows, and so never pass through agentdebug's database.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeGuard

from agentdebug.core.addresses import Location, PathAddress
from agentdebug.core.databases import Session, connect
from agentdebug.core.errors import Conflict, Rejected
from agentdebug.runner.protocol.crewai_rows import Event, mark_of, signed
from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import StoredCheckpoint, StoredRows
from checkpoints.sources.base.event_logs import utc_time
from checkpoints.sources.base.folders import File
from checkpoints.sources.crewai import documents
from checkpoints.sources.crewai.checkpoints import CheckpointThreads, CrewaiCheckpoint, Line, whole_ones
from checkpoints.sources.crewai.folder import CrewaiFolder, FolderThreads, id_of
from checkpoints.sources.crewai.logs import CrewaiLog
from checkpoints.sources.crewai.records import read_record
from checkpoints.sources.crewai.table import CrewaiTable, TableThreads
from checkpoints.sources.kinds import kind_of

_BRANCH = re.compile(r"agentdebug-(repair|resume)-\d+")


class _New(NamedTuple):
    id: str
    parent_id: str | None
    branch: str
    data: bytes
    beside: CrewaiCheckpoint


def serves(address: Location) -> TypeGuard[PathAddress]:
    return isinstance(address, PathAddress) and kind_of(address) in (CrewaiFolder, CrewaiTable)


@dataclass(frozen=True)
class _Writer:
    reader: Reader
    _threads: CheckpointThreads
    _store: Callable[[_New], None]

    def add(self, thread_id: str, rows: StoredRows) -> None:
        """Adds the one row of a repair, or of a resume's next events. Raises `Conflict` if another run has written."""
        (row,) = rows.checkpoints
        added = json.loads(row.data)
        events = signed(added["events"], row.metadata)
        chronicle, records = self._threads.with_keys(thread_id)
        assert isinstance(chronicle.log, CrewaiLog)
        if any(event["event_id"] == events[0]["event_id"] for record, _ in records for event in record.events):
            return  # the write got through, and its answer did not
        is_repair = (mark_of(events[0]) or {}).get("kind") == "update"
        place = chronicle.log.place(str(row.parent_id) if is_repair else chronicle.head.id)
        if place.events[-1]["event_id"] != added["after"]:
            raise Conflict(f"Another run wrote to the thread at the same time: its head is now {chronicle.head.id}.")
        line, events = next(line for record, line in records if record is place.record), [*place.events, *events]
        parent_id, branch, older = _parent_id(line, events), _branch_of(events), whole_ones(line)[0]
        data = documents.document(older.read(), events, parent_id, branch)
        self._store(_New(_id_for(row, events[-1]), parent_id, branch, data, older))


def _id_for(row: StoredCheckpoint, last: Event) -> str:
    return f"{utc_time(last['timestamp']):%Y%m%dT%H%M%S}_{hashlib.sha256(row.data).hexdigest()[:8]}"


def _branch_of(events: list[Event]) -> str:
    return next(name for event in reversed(events) if _BRANCH.fullmatch(name := str(event.get("branch"))))


def _parent_id(line: Line, events: list[Event]) -> str | None:
    """Returns the newest checkpoint that holds nothing but these events. A parent is no longer read by itself."""
    own = {event["event_id"] for event in events}
    for saved in whole_ones(line):
        if all(event["event_id"] in own for event in read_record(saved.read()).events):
            return id_of(saved) if isinstance(saved, File) else saved.name
    return None


def _as_file(source: Path, new: _New) -> None:
    assert isinstance(new.beside, File)
    older = Path(new.beside.path)
    location = older.parents[str(json.loads(older.read_bytes()).get("branch") or "main").count("/") + 1]
    if not location.is_relative_to(source):
        raise Conflict(f"A new branch would lie outside this source. Give the folder {location} as the source.")
    folder, like, temporary = location / new.branch, older.stat(), ""
    try:
        folder.mkdir(mode=older.parent.stat().st_mode & 0o7777, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(prefix=".", suffix=".part", dir=folder)
        with open(descriptor, "wb") as file:  # it holds the keys, so it gets no wider rights than the older one
            os.fchmod(descriptor, like.st_mode & 0o777)
            file.write(new.data)
            file.flush()
            os.fsync(descriptor)
        os.rename(temporary, folder / f"{new.id}_p-{new.parent_id or 'none'}.json")
    except OSError as error:
        with suppress(OSError):
            os.unlink(temporary)
        raise Rejected(f"{folder} cannot be written: {error.strerror}.") from None


def _as_row(session: Session, new: _New) -> None:
    # CrewAI reads text as well as JSONB, which an older SQLite cannot make.
    values = [new.id, new.id.partition("_")[0], new.parent_id, new.branch, new.data.decode()]
    session.rows("INSERT INTO checkpoints (id, created_at, parent_id, branch, data) VALUES (?, ?, ?, ?, ?)", values)


@contextmanager
def writing(address: PathAddress, decoder: Decoder) -> Iterator[_Writer]:
    """Opens a source for one `add`. A table is locked against other writers meanwhile, and a folder cannot be."""
    if kind_of(address) is CrewaiFolder:
        files = FolderThreads(decoder, address.path)
        yield _Writer(Reader(files, decoder), files, lambda new: _as_file(address.path, new))
        return
    with connect(address, write=True) as session:
        rows = TableThreads(decoder, address.path)
        yield _Writer(Reader(rows, decoder), rows, lambda new: _as_row(session, new))
