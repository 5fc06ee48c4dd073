"""Reads the tables of LangGraph's PostgresSaver, for Python and JavaScript, and of the shallow saver."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from agentdebug.core.databases import PostgresSession
from agentdebug.core.errors import BadInput
from checkpoints.history.due_tasks import SENDS
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES, Decoder, read_metadata
from checkpoints.history.storage.ids import first_id_at
from checkpoints.history.storage.rows import (
    Blob,
    Body,
    Header,
    Layout,
    Ref,
    StoredBlob,
    StoredCheckpoint,
    StoredRows,
    StoredWrite,
    Write,
)
from checkpoints.sources.base.protocols import Head, Probe, Tally
from checkpoints.sources.sql.rows import NAMESPACE, OLD_LAYOUT, SqlRows, blob_of, within

# A plain join is planned for an average thread, and turns quadratic on a long one. LATERAL with a limit
# or an order keeps each look-up on the primary key.
_REFS = "unnest(?::text[], ?::text[], ?::text[]) WITH ORDINALITY AS r(t, ns, id, n)"
_ONE = "thread_id = r.t AND checkpoint_ns = r.ns AND checkpoint_id = r.id"
_CLOCK_SLACK_SECONDS = 60
_TAIL_PAGES = 16
_FEW_VERSIONS = 8
_LARGE_BYTES, _HUGE_BYTES = 2**14, 2**23


class Shape(NamedTuple):
    """Where a saver's tables are, and which variant of them it made."""

    schema: str
    shallow: bool
    has_task_path: bool
    versioned: bool  # the rows have PostgreSQL's system columns


def find_shape(session: PostgresSession, place: str) -> Shape:
    """Finds the schema that holds the checkpoints, and raises BadInput if there is none or several.

    The columns tell the saver's version, which its migration numbers do not.
    """
    checkpoints, writes = session.schemas_with("checkpoints"), session.schemas_with("checkpoint_writes")
    schemas = sorted(name for name, columns in checkpoints.items() if "checkpoint_ns" in columns and name in writes)
    if session.schema not in schemas and any(
        "thread_ts" in columns for name, columns in checkpoints.items() if name == session.schema or not schemas
    ):
        raise BadInput(f"{place} {OLD_LAYOUT}")
    elsewhere = f" They are in: {', '.join(schemas)}. Choose one with --schema." if schemas else ""
    if session.schema and session.schema not in schemas:
        raise BadInput(f"Schema {session.schema!r} of {place} has no LangGraph checkpoint tables.{elsewhere}")
    if not schemas:
        raise BadInput(f"{place} has no LangGraph checkpoint tables. Give the database that PostgresSaver writes.")
    if not session.schema and len(schemas) > 1:
        raise BadInput(f"{place} has checkpoint tables in several schemas.{elsewhere}")
    schema = session.schema or schemas[0]
    versioned = "xmin" in checkpoints[schema] & writes[schema]
    return Shape(schema, "checkpoint_id" not in checkpoints[schema], "task_path" in writes[schema], versioned)


def _columns(refs: Sequence[Sequence[str]], width: int = 3) -> list[list[str]]:
    """Turns keys into one list for each column, as `unnest` takes them.

    Text cannot hold NUL, so a key with one becomes a key that matches nothing either.
    """
    return [[ref[n].replace("\0", "\uffff") for ref in refs] for n in range(width)]


def _bounded(max_bytes: int) -> str:
    return f"CASE WHEN length(blob) <= {int(max_bytes)} THEN blob END, length(blob)"


class PostgresRows(SqlRows):
    """Implements `Catalogue` for PostgreSQL, where a checkpoint's larger values are in a table of blobs."""

    layout: Layout = "split"
    metadata_column = "metadata::text"

    def __init__(self, session: PostgresSession, decoder: Decoder, shape: Shape) -> None:
        session.schema = self._schema = shape.schema
        self._heap = checkpoints = session.table("checkpoints")
        if shape.shallow:
            ids = "checkpoint->>'id' AS checkpoint_id, NULL::text AS parent_checkpoint_id"
            checkpoints = f"(SELECT *, {ids} FROM {checkpoints}) shallow"
        writes = session.table("checkpoint_writes")
        super().__init__(session, decoder, checkpoints, writes, "task_path" if shape.has_task_path else "''::text")
        self._session = session
        self.blobs_table = session.table("checkpoint_blobs")
        self.shallow, self._versioned = shape.shallow, shape.versioned
        self._last_texts: dict[Ref, Any] = {}
        self._last_filled: dict[tuple[str, str, str, str], Blob | None] = {}

    def _checkpoints(self, columns: str, refs: Sequence[Ref]) -> Iterator[tuple[Ref, Any]]:
        sql = (
            f"SELECT r.n, c.* FROM {_REFS},"
            f" LATERAL (SELECT {columns} FROM {self.checkpoints_table} WHERE {_ONE} LIMIT 1) c ORDER BY 1"
        )
        for n, *row in self.query(sql, _columns(refs)) if refs else ():
            yield refs[n - 1], row

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        found = self._checkpoints("parent_checkpoint_id, metadata::text", refs)
        return [Header(ref, parent or None, read_metadata(metadata)) for ref, (parent, metadata) in found]

    def _texts(self, refs: Sequence[Ref]) -> list[tuple[Ref, Any]]:
        """Returns each checkpoint's parent and JSON, and reuses those of the last call.

        A page asks for the head several times, and only a shallow saver ever changes a checkpoint.
        """
        known = {} if self.shallow else {ref: self._last_texts[ref] for ref in refs if ref in self._last_texts}
        known |= self._checkpoints("parent_checkpoint_id, checkpoint::text", [ref for ref in refs if ref not in known])
        self._last_texts = known
        return [(ref, known[ref]) for ref in refs if ref in known]

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        found = [
            (
                self.decoder.body(ref, Blob("json", text.encode()), complete=False),
                ref._replace(id=parent or ""),
            )
            for ref, (parent, text) in self._texts(refs)
        ]
        # Before format 4, the Sends of a checkpoint are kept as writes of its parent.
        old = [(body, parent) for body, parent in found if body.format < 4 and parent.id]
        writes = self._writes([parent for _, parent in old], MAX_VALUE_BYTES, f"AND channel = '{SENDS}'")
        for body, parent in old:
            body.sends = [write.blob for write in sorted(writes.get(parent, ()), key=lambda w: w.task_path)]
        return (body for body, _ in found)

    def _blobs(self, keys: Sequence[tuple[str, str, str, str]], max_bytes: int) -> list[Any]:
        sql = (
            "SELECT k.n, b.* FROM unnest(?::text[], ?::text[], ?::text[], ?::text[]) WITH ORDINALITY k(t, ns, c, v, n),"
            f" LATERAL (SELECT type, {_bounded(max_bytes)}"
            f" FROM {self.blobs_table} WHERE thread_id = k.t AND checkpoint_ns = k.ns AND channel = k.c"
            f" {'' if self.shallow else 'AND version = k.v'} LIMIT 1) b"
        )
        return self.query(sql, _columns(keys, 4)) if keys else []

    def _blob(self, kind: str | None, data: bytes | None, size: int | None) -> Blob:
        if data and len(data) > _HUGE_BYTES:
            self._session.close_afterwards()
        return blob_of(kind, data, size)

    def outlines(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return self.bodies(refs)

    def fill(self, wanted: Sequence[tuple[Body, str]], max_bytes: int) -> None:
        holders: dict[tuple[str, str, str, str], list[Body]] = {}
        for body, channel in wanted:
            if channel in body.versions:
                holders.setdefault((*body.ref[:2], channel, str(body.versions[channel])), []).append(body)
        found = {key: self._last_filled[key] for key in holders if key in self._last_filled}
        keys = [key for key in holders if key not in found]
        found |= dict.fromkeys(keys)
        found |= {keys[n - 1]: self._blob(*row) for n, *row in self._blobs(keys, max_bytes) if row[0] != "empty"}
        for key, blob in found.items():
            if blob:
                for body in holders[key]:
                    body.cells[key[2]] = blob  # a blob beats the inline value
        if found:
            self._remember({key: blob for key, blob in found.items() if not (blob and blob.withheld)})

    def _remember(self, filled: dict[tuple[str, str, str, str], Blob | None]) -> None:
        """Keeps the blobs that were just read, as a page reads a state and then shows or compares it.

        A read of small blobs does not push the large ones out.
        """
        large, was_large = (
            {key: blob for key, blob in blobs.items() if blob and blob.size > _LARGE_BYTES}
            for blobs in (filled, self._last_filled)
        )
        self._last_filled = filled if large else was_large | filled

    def writes(self, refs: Sequence[Ref], max_bytes: int) -> dict[Ref, list[Write]]:
        return self._writes(refs, max_bytes, "")

    def _writes(self, refs: Sequence[Ref], max_bytes: int, condition: str) -> dict[Ref, list[Write]]:
        sql = (
            f"SELECT r.n, w.* FROM {_REFS}, LATERAL (SELECT task_id, {self.task_path}, idx, channel, type,"
            f" {within('blob', 'bytea', max_bytes)} FROM {self.writes_table} WHERE {_ONE} {condition}"
            " ORDER BY task_id, idx) w"
        )
        refs = list(dict.fromkeys(refs))
        found: dict[Ref, list[Write]] = {}
        for n, task_id, path, idx, channel, kind, data, size in self.query(sql, _columns(refs)) if refs else ():
            found.setdefault(refs[n - 1], []).append(Write(task_id, path, idx, channel, self._blob(kind, data, size)))
        return found

    def mentions(self, thread_id: str, needle: bytes, limit: int, *, any_case: bool) -> list[Ref]:
        form = "lower(encode({}, 'escape'))" if any_case else "{}"
        condition = f"position({form.format('?')} IN {form.format('blob')}) > 0"
        return self._mentions(thread_id, condition, [needle], limit)

    def erred_last(self, ref: Ref, task_id: str) -> bool:
        """Tells it by the rows' command ids.

        A router's error is stored by a later command of the transaction that stores the output.
        """
        if not self._versioned:
            return False
        found = self.query(
            f"SELECT idx, xmin::text, cmin::text::bigint FROM {self.writes_table}"
            f" WHERE {NAMESPACE} AND checkpoint_id = ? AND task_id = ? AND idx >= -1 ORDER BY idx",
            [*ref, task_id],
        )
        return len(found) > 1 and found[0][0] == -1 and found[0][1] == found[1][1] and found[0][2] > found[1][2]

    def cells(self, start: Ref, channel: str, limit: int) -> list[tuple[str, str | None, Blob | None]]:
        found = self.query(
            "SELECT checkpoint_id, parent_checkpoint_id, checkpoint #>> ARRAY['channel_versions', ?],"
            f" (checkpoint #> ARRAY['channel_values', ?])::text FROM {self.checkpoints_table}"
            f" WHERE {NAMESPACE} AND checkpoint_id <= ? ORDER BY checkpoint_id DESC LIMIT {int(limit)}",
            [channel, channel, *start],
        )
        blobs = self._versions(start, channel, {row[2] for row in found if row[2]})
        return [
            (id_, parent, blobs.get(version) or (Blob("json", inline.encode()) if inline else None))
            for id_, parent, version, inline in found
        ]

    def _versions(self, start: Ref, channel: str, versions: set[str]) -> dict[str, Blob]:
        """Returns the blobs of these versions of a channel.

        Python's versions sort by age, so one range holds them, at a fraction of the cost of a look-up for each.
        """
        rows = []
        if len(versions) > _FEW_VERSIONS:
            rows = self.query(
                f"SELECT version, type, {_bounded(MAX_VALUE_BYTES)} FROM {self.blobs_table} WHERE {NAMESPACE}"
                f" AND channel = ? AND version BETWEEN ? AND ? ORDER BY version DESC LIMIT {len(versions)}",
                [*start[:2], channel, min(versions), max(versions)],
            )
        rest = list(versions.difference(row[0] for row in rows))
        rows += [
            (rest[n - 1], *row) for n, *row in self._blobs([(*start[:2], channel, v) for v in rest], MAX_VALUE_BYTES)
        ]
        return {version: blob_of(kind, data, size) for version, kind, data, size in rows if kind != "empty"}

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        rows = StoredRows()
        keys: dict[tuple[str, str, str, str], None] = {}
        for ref, (parent, metadata, text) in self._checkpoints(
            "parent_checkpoint_id, metadata::text, checkpoint::text", refs
        ):
            rows.checkpoints.append(StoredCheckpoint(ref.ns, ref.id, parent, metadata, "json", text.encode()))
            for channel, version in self.decoder.body(ref, Blob("json", text.encode())).versions.items():
                keys[*ref[:2], channel, str(version)] = None
        listed = list(keys)
        rows.blobs = [
            StoredBlob(listed[n - 1][1], listed[n - 1][2], listed[n - 1][3], kind, data or b"")
            for n, kind, data, _ in self._blobs(listed, 2**31 - 1)
        ]
        rows.writes = [
            StoredWrite(ref.ns, ref.id, w.task_id, w.task_path, w.idx, w.channel, w.blob.type, bytes(w.blob.data))
            for ref, writes in self.writes(refs, 2**31 - 1).items()
            for w in writes
        ]
        return rows

    def heads(self, thread_ids: Sequence[str]) -> list[Head]:
        found = self.query(
            f"SELECT t.id, h.*, {self.counts_of('t.id')} FROM unnest(?::text[]) t(id), LATERAL ("
            f"SELECT checkpoint_id, parent_checkpoint_id, metadata::text FROM {self.checkpoints_table}"
            " WHERE thread_id = t.id AND checkpoint_ns = '' ORDER BY checkpoint_id DESC LIMIT 1) h",
            _columns([[thread_id] for thread_id in thread_ids], 1),
        )
        return [
            Head(Header(Ref(thread_id, "", id_), parent or None, read_metadata(metadata)), roots, Tally(*tally))
            for thread_id, id_, parent, metadata, roots, *tally in found
        ]

    def timelines(self, thread_ids: Sequence[str], limit: int) -> list[Header]:
        found = self.query(
            "SELECT t.id, h.* FROM unnest(?::text[]) t(id), LATERAL ("
            f"SELECT checkpoint_id, parent_checkpoint_id, metadata::text FROM {self.checkpoints_table}"
            f" WHERE thread_id = t.id AND checkpoint_ns = '' ORDER BY checkpoint_id DESC LIMIT {int(limit)}) h",
            _columns([[thread_id] for thread_id in thread_ids], 1),
        )
        return [
            Header(Ref(thread, "", id_), parent or None, read_metadata(meta)) for thread, id_, parent, meta in found
        ]

    def with_subgraphs(self, thread_ids: Sequence[str]) -> set[str]:
        found = self.query(
            "SELECT t.id FROM unnest(?::text[]) t(id), LATERAL ("
            f"SELECT 1 FROM {self.checkpoints_table} WHERE thread_id = t.id AND checkpoint_ns > '' LIMIT 1) s",
            _columns([[thread_id] for thread_id in thread_ids], 1),
        )
        return {thread_id for (thread_id,) in found}

    def stamps(self, thread_id: str, limits: Sequence[str]) -> list[str]:
        """Returns empty stamps for a shallow saver, which changes its checkpoints in place, and for views."""
        return super().stamps(thread_id, limits) if self._versioned and not self.shallow else [""] * len(limits)

    def _row_versions(self) -> dict[str, str]:
        return dict.fromkeys([self.checkpoints_table, self.writes_table], "xmin::text::bigint")

    def pulse(self) -> str:
        """Returns the transaction snapshot, which changes with every commit, on a replica too."""
        return str(self.query("SELECT txid_current_snapshot()::text")[0][0])

    def probes(self) -> list[Probe]:
        """Returns probes that each look for newly written rows in a different part of the tables."""
        if not self._versioned:
            return []
        return [
            Probe("newest pages", 0.003, partial(self._written_since, "pages")),
            *([] if self.shallow else [Probe("newest ids", 0.015, partial(self._written_since, "ids"), backup=True)]),
            Probe("all rows", 0.001, partial(self._written_since, "all"), thorough=True),
        ]

    def _written_since(self, part: str, mark: Any) -> tuple[set[str], Any]:
        tables = [self._heap, self.writes_table]
        ((oldest_running, *pages),) = self.query(
            "SELECT (txid_snapshot_xmin(txid_current_snapshot()) % 4294967296)::text"
            + ", pg_relation_size(?::regclass) / current_setting('block_size')::int" * 2,
            [self._regclass(name) for name in ("checkpoints", "checkpoint_writes")],
        )
        latest = {"xid": oldest_running, "pages": pages, "time": time.time()}
        if mark is None:
            return set(), latest
        recent = "age(xmin) <= age(?::text::xid)"
        searches: list[tuple[str, list[str]]] = [(f"{table} WHERE {recent}", []) for table in tables]
        if part == "pages":  # blind to rows that land in vacuumed space
            searches = [
                (f"{table} WHERE {recent} AND ctid >= ?::text::tid", [f"({max(0, page - _TAIL_PAGES)},0)"])
                for table, page in zip(tables, mark["pages"], strict=True)
            ]
        elif part == "ids":  # blind to writes, and to slow clocks
            self.query("SET LOCAL enable_seqscan = off")
            since = first_id_at(mark["time"] - _CLOCK_SLACK_SECONDS)
            searches = [(f"{self._heap} WHERE {recent} AND checkpoint_id > ?", [since])]
        found = [self.query(f"SELECT thread_id FROM {search}", [mark["xid"], *more]) for search, more in searches]
        self.query("SET LOCAL enable_seqscan = on")
        return {thread_id for rows in found for (thread_id,) in rows}, latest

    def _regclass(self, table: str) -> str:
        return '"{}".{}'.format(self._schema.replace('"', '""'), table)
