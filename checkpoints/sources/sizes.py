"""Measures how much room a source takes, and which threads and channels take the most."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agentdebug.core.errors import BadInput
from checkpoints.history.storage.rows import Ref
from checkpoints.sources.sql.adapters import Relational
from checkpoints.sources.sql.postgres import PostgresRows
from checkpoints.sources.sql.sqlite import SqliteRows
from checkpoints.sources.stores import Store

TOP = 10
_SAMPLES = 200
_SCAN_SECONDS = 900


class Largest(NamedTuple):
    """The largest threads and channels, each with its stored bytes, largest first."""

    threads: list[tuple[str, int]]
    channels: list[tuple[str, int]]


def why_unmeasured(store: Store) -> str | None:
    """Returns why this source's size cannot be measured, or None if it can."""
    if isinstance(store.adapter, Relational):
        return None
    return f"Storage is measured only for LangGraph on SQLite and PostgreSQL. This source is {store.adapter.title}."


@contextmanager
def _opened(store: Store, deadline: float | None = None) -> Iterator[SqliteRows | PostgresRows]:
    with store.catalogue(deadline) as (rows, _):
        if not isinstance(rows, SqliteRows | PostgresRows):
            raise BadInput(why_unmeasured(store))
        yield rows


def total_bytes(store: Store) -> int:
    """Returns the size of SQLite's whole file, or of the saver's tables in PostgreSQL.

    It is cheap, and counts indexes and free space.
    """
    with _opened(store) as rows:
        if isinstance(rows, SqliteRows):
            return int(rows.query("PRAGMA page_count")[0][0] * rows.query("PRAGMA page_size")[0][0])
        # A partitioned table holds nothing itself.
        sql = (
            "WITH saver AS (SELECT oid FROM pg_class WHERE relname IN ('checkpoints', 'checkpoint_blobs',"
            " 'checkpoint_writes') AND relnamespace = (SELECT relnamespace FROM pg_class"
            f" WHERE oid = pg_typeof(NULL::{rows.blobs_table})::text::regclass))"
            " SELECT sum(pg_total_relation_size(oid))::bigint FROM"
            " (SELECT oid FROM saver UNION SELECT relid FROM saver, pg_partition_tree(oid)) parts"
        )
        return int(rows.query(sql)[0][0])


def largest(store: Store) -> Largest:
    """Finds the largest threads and channels. It reads the length of every value, but opens only a sample."""
    with _opened(store, _SCAN_SECONDS) as rows:
        if isinstance(rows, SqliteRows):
            rows.query("PRAGMA mmap_size = 0")  # or the whole file would count as our memory
            length, tables = "length({})", {rows.writes_table: "value"}
        else:
            length, tables = "pg_column_size({})", {rows.writes_table: "blob", rows.blobs_table: "blob"}
        parts = [f"SELECT thread_id, NULL AS channel, {length.format('checkpoint')} AS n FROM {rows.checkpoints_table}"]
        parts += [f"SELECT thread_id, channel, {length.format(value)} FROM {table}" for table, value in tables.items()]
        stored = f"({' UNION ALL '.join(parts)}) stored WHERE n > 0"
        total = "CAST(sum(n) AS BIGINT)"
        threads = rows.query(f"SELECT thread_id, {total} FROM {stored} GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {TOP}")
        channels = Counter(dict(rows.query(f"SELECT channel, {total} FROM {stored} GROUP BY 1")))
        channels += _inside_checkpoints(rows, length.format("checkpoint"), channels.pop(None, 0))
    return Largest([(thread_id, size) for thread_id, size in threads], channels.most_common(TOP))


def _inside_checkpoints(rows: SqliteRows | PostgresRows, length: str, total: int) -> Counter[str]:
    """Estimates from a sample how many bytes each channel takes inside the checkpoints' own rows.

    SQLite's saver keeps every value there, and PostgreSQL's its text and numbers. The checkpoints are laid end to end,
    and those at equal distances are opened, so a large one is never missed.
    """
    step = max(1, total // _SAMPLES)
    place = "thread_id, checkpoint_ns, checkpoint_id"
    sample = rows.query(
        f"SELECT {place}, n FROM (SELECT {place}, {length} AS n,"
        f" sum({length}) OVER (ROWS UNBOUNDED PRECEDING) AS so_far"
        f" FROM {rows.checkpoints_table}) laid_out WHERE so_far / {step} <> (so_far - n) / {step}"
    )
    whole = "octet_length(checkpoint::text)" if isinstance(rows, PostgresRows) else length
    found: Counter[str] = Counter()
    for *key, size in sample:
        sql = f"SELECT {whole} FROM {rows.checkpoints_table} WHERE ({place}) = (?, ?, ?)"
        scale = max(size, step) / rows.query(sql, key)[0][0]
        for body in rows.bodies([Ref(*key)]):
            found.update({channel: round(cell.size * scale) for channel, cell in body.cells.items()})
    return found
