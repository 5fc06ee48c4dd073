"""Reads the tables of LangGraph's SqliteSaver, for Python and JavaScript."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from agentdebug.core.databases import SqliteSession
from agentdebug.core.errors import BadInput
from checkpoints.history.storage.decoder import Decoder, read_metadata
from checkpoints.history.storage.rows import (
    Blob,
    Body,
    Header,
    Layout,
    Ref,
    StoredCheckpoint,
    StoredRows,
    StoredWrite,
    Write,
)
from checkpoints.sources.base.one_by_one import OneByOne
from checkpoints.sources.base.protocols import Head, Probe, Tally
from checkpoints.sources.sql.rows import NAMESPACE, OLD_LAYOUT, SqlRows, blob_of, within

_MAX_PARAMETERS = 500
_LARGE_BYTES, _TAIL_BYTES = 2**20, 2**16
_UNMAPPED = "PRAGMA mmap_size = 0"  # or a reading of many threads keeps much of the file in this process's memory
_ONE = f"{NAMESPACE} AND checkpoint_id = ?"


class SqliteRows(SqlRows, OneByOne):
    """Implements `Catalogue` for SQLite, where one value holds a checkpoint with its whole state."""

    layout: Layout = "whole"
    metadata_column = "CAST(metadata AS BLOB)"

    def __init__(self, session: SqliteSession, decoder: Decoder) -> None:
        writes, checkpoints = session.columns("writes"), session.columns("checkpoints")
        if "thread_ts" in checkpoints:
            raise BadInput(f"{session.path} {OLD_LAYOUT}")
        if "checkpoint_id" in checkpoints and not ("checkpoint_ns" in checkpoints and writes):
            lacking = "writes table" if "checkpoint_ns" in checkpoints else "checkpoint_ns column"
            raise BadInput(f"{session.path} has checkpoints but no {lacking}, which every saver since 0.2 makes.")
        if "task_id" not in writes or not {"checkpoint_ns", "checkpoint_id"} <= checkpoints:
            raise BadInput(
                f"{session.path} has no LangGraph checkpoint tables. Give the file that the agent's SqliteSaver writes."
            )
        super().__init__(session, decoder, "checkpoints", "writes", "task_path" if "task_path" in writes else "''")
        self._session = session

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        sql = f"SELECT parent_checkpoint_id, {self.metadata_column} FROM checkpoints WHERE {_ONE}"
        return [
            Header(ref, parent or None, read_metadata(metadata))
            for ref in refs
            for parent, metadata in self.query(sql, ref)
        ]

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return self._bodies(refs, outlines=False)

    def outlines(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return self._bodies(refs, outlines=True)

    def _bodies(self, refs: Sequence[Ref], *, outlines: bool) -> Iterator[Body]:
        sql = f"SELECT rowid, type, typeof(checkpoint) IN ('blob', 'text') FROM checkpoints WHERE {_ONE}"
        for ref in refs:
            for rowid, kind, present in self.query(sql, ref):
                if not present:
                    yield self.decoder.body(ref, Blob(kind or "json"))
                    continue
                # A handle copies the value once; a query would copy it twice.
                with self._session.connection.blobopen("checkpoints", "checkpoint", rowid, readonly=True) as handle:
                    body = None
                    if outlines and kind == "msgpack" and len(handle) > _LARGE_BYTES:
                        handle.seek(max(0, len(handle) - _TAIL_BYTES))
                        body = self.decoder.outline(ref, handle.read())
                        handle.seek(0)
                    body = body or self.decoder.body(ref, Blob(kind or "json", handle.read()))
                yield body

    def fill(self, wanted: Sequence[tuple[Body, str]], max_bytes: int) -> None:
        """Does nothing, as a body comes with all its cells."""

    def writes(self, refs: Sequence[Ref], max_bytes: int) -> dict[Ref, list[Write]]:
        found: dict[Ref, list[Write]] = {}
        for namespace, group in groupby(dict.fromkeys(refs), lambda ref: ref[:2]):
            while batch := {ref.id: ref for ref in islice(group, _MAX_PARAMETERS)}:
                sql = (
                    f"SELECT checkpoint_id, task_id, {self.task_path}, idx, channel, type,"
                    f" {within('value', 'BLOB', max_bytes)} FROM writes WHERE {NAMESPACE}"
                    f" AND checkpoint_id IN ({', '.join('?' * len(batch))}) ORDER BY checkpoint_id, task_id, idx"
                )
                for id_, task, path, idx, channel, kind, data, size in self.query(sql, [*namespace, *batch]):
                    found.setdefault(batch[id_], []).append(Write(task, path, idx, channel, blob_of(kind, data, size)))
        return found

    def mentions(self, thread_id: str, needle: bytes, limit: int, *, any_case: bool) -> list[Ref]:
        if not any_case:
            return self._mentions(thread_id, "instr(CAST(value AS BLOB), ?)", [needle], limit)

        # SQLite's own lower() stops at the first NUL.
        def holds(value: bytes | None) -> bool:
            return needle.lower() in (value or b"").lower()

        self._session.connection.create_function("holds", 1, holds)
        return self._mentions(thread_id, "holds(CAST(value AS BLOB))", [], limit)

    def erred_last(self, ref: Ref, task_id: str) -> bool:
        sql = f"SELECT idx FROM writes WHERE {_ONE} AND task_id = ? AND idx >= -1 ORDER BY rowid DESC LIMIT 1"
        return self.query(sql, [*ref, task_id]) == [(-1,)]

    def cells(self, start: Ref, channel: str, limit: int) -> list[tuple[str, str | None, Blob | None]]:
        found = self._session.stream(
            "SELECT checkpoint_id, parent_checkpoint_id, type, CAST(checkpoint AS BLOB) FROM checkpoints"
            f" WHERE {NAMESPACE} AND checkpoint_id <= ? ORDER BY checkpoint_id DESC LIMIT {int(limit)}",
            start,
        )
        cell = self.decoder.cell
        return [(id_, parent, cell(Blob(kind or "json", data or b""), channel)) for id_, parent, kind, data in found]

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        checkpoint = (
            "SELECT parent_checkpoint_id, coalesce(CAST(metadata AS TEXT), '{}'), coalesce(type, 'json'),"
            f" coalesce(CAST(checkpoint AS BLOB), x'') FROM checkpoints WHERE {_ONE}"
        )
        writes = (
            f"SELECT task_id, {self.task_path}, idx, channel, coalesce(type, 'null'),"
            f" coalesce(CAST(value AS BLOB), x'') FROM writes WHERE {_ONE} ORDER BY task_id, idx"
        )
        return StoredRows(
            [StoredCheckpoint(ref.ns, ref.id, *row) for ref in refs for row in self.query(checkpoint, ref)],
            [],
            [StoredWrite(ref.ns, ref.id, *row) for ref in refs for row in self.query(writes, ref)],
        )

    def _row_versions(self) -> dict[str, str]:
        # The saver replaces a row with a new one. Only someone else's UPDATE keeps the rowid.
        return {
            "checkpoints": "rowid + 1021 * coalesce(length(checkpoint), 0)",
            "writes": "rowid + 1021 * coalesce(length(value), 0)",
        }

    def thread_ids(self) -> list[str]:
        self.query(_UNMAPPED)
        return super().thread_ids()

    def rootless(self) -> list[str]:
        self.query(_UNMAPPED)
        return super().rootless()

    def timelines(self, thread_ids: Sequence[str], limit: int) -> list[Header]:
        self.query(_UNMAPPED)
        return super().timelines(thread_ids, limit)

    def heads(self, thread_ids: Sequence[str]) -> list[Head]:
        self.query(_UNMAPPED)
        counts = f"SELECT {self.counts_of('?1')}"
        return [
            Head(header, roots, Tally(checkpoints, writes))
            for thread_id in thread_ids
            for header in self.window(thread_id, "", None, 1)
            for roots, checkpoints, writes in self.query(counts, [thread_id])
        ]

    def pulse(self) -> str:
        files = [self._session.path, Path(f"{self._session.path}-wal")]
        try:
            stats = [file.stat() for file in files if file.exists()]
        except FileNotFoundError:  # the last writer has just closed its log
            return ""
        return repr([(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats])

    def probes(self) -> list[Probe]:
        return [Probe("newest rows", 0.01, self._newest_rows)]

    def _newest_rows(self, marks: Any) -> tuple[set[str], Any]:
        """Finds the threads that have rows after the last rowid seen.

        New and replaced rows get the next rowid. Deleting the newest rows lets SQLite reuse theirs, so the search then
        starts further back.
        """
        changed: set[str] = set()
        latest: dict[str, list[Any]] = {}
        for table in ("checkpoints", "writes"):
            key = f"SELECT rowid, thread_id, checkpoint_id FROM {table}"
            newest = self.query(f"{key} ORDER BY rowid DESC LIMIT 1")
            latest[table] = list(newest[0]) if newest else [0, "", ""]
            if marks:
                mark = marks[table]
                intact = self.query(f"{key} WHERE rowid = ?", mark[:1]) == [tuple(mark)]
                after = mark[0] if intact else min(mark[0], latest[table][0]) - 1_000
                found = self.query(f"SELECT thread_id FROM {table} NOT INDEXED WHERE rowid > ?", [after])
                changed.update(thread_id for (thread_id,) in found)
        return changed, latest
