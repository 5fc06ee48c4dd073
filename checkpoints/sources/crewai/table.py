"""Reads the table of CrewAI's `SqliteProvider`. It keeps the same checkpoints as a folder does, in SQLite's JSONB."""

import errno
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from agentdebug.core.addresses import SqliteAddress
from agentdebug.core.databases import connect
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.event_logs import Chronicles, EventLogAdapter, utc_time
from checkpoints.sources.crewai.checkpoints import CAPABILITIES, CheckpointThreads, CrewaiCheckpoint

_CONSTANTS = (b"null", b"true", b"false")
_NUMBERS, _TEXTS, _ARRAY, _OBJECT = (3, 5), (7, 8), 11, 12  # the other kinds come only from JSON5 or from SQL


class Row(NamedTuple):
    path: Path
    name: str
    size: int

    @property
    def time(self) -> datetime:
        with suppress(ValueError):
            return utc_time(self.name.partition("_")[0])
        return datetime.fromtimestamp(0, UTC)

    def read(self) -> bytes:
        with connect(SqliteAddress(self.path)) as session:
            for (data,) in session.rows("SELECT data FROM checkpoints WHERE id = ?", [self.name]):
                return data.encode() if type(data) is str else as_text(data, 0)[0]
        raise OSError(errno.ENOENT, "It has been pruned")


def as_text(data: bytes, start: int) -> tuple[bytes, int]:
    """Returns the JSONB element at `start` as JSON, and where it ends. SQLite can do this only from 3.45 on."""
    kind, size, at = data[start] & 15, data[start] >> 4, start + 1
    if size > 11:
        width = 1 << (size - 12)
        size, at = int.from_bytes(data[at : at + width]), at + width
    if (end := at + size) > len(data):
        raise ValueError("cut short")
    if kind in _TEXTS:
        return b'"%s"' % data[at:end], end
    if kind in _NUMBERS:
        return data[at:end], end
    if kind not in (_ARRAY, _OBJECT):
        return _CONSTANTS[kind], end
    parts = []
    while at < end:
        part, at = as_text(data, at)
        parts.append(part)
    if kind == _ARRAY:
        return b"[%s]" % b",".join(parts), end
    return b"{%s}" % b",".join(map(b":".join, zip(parts[::2], parts[1::2], strict=True))), end


class TableThreads(CheckpointThreads):
    def listed(self) -> dict[Hashable, tuple[CrewaiCheckpoint, Hashable]]:
        with connect(SqliteAddress(self.path)) as session:
            rows = session.rows("SELECT id, parent_id, length(data) FROM checkpoints")
        return {id_: (Row(self.path, str(id_), size or 0), parent) for id_, parent, size in rows}


class CrewaiTable(EventLogAdapter):
    title = "CrewAI checkpoints"
    capabilities = replace(CAPABILITIES, lock=None)

    @classmethod
    def recognises(cls, path: Path, tables: dict[str, set[str]]) -> bool:
        return {"id", "parent_id", "branch", "data"} <= tables.get("checkpoints", set())

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Chronicles]:
        yield TableThreads(decoder, self.path)
