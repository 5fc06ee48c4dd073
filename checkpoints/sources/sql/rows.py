"""The queries that are the same for LangGraph's SQLite and PostgreSQL savers."""

from collections.abc import Iterable, Sequence
from typing import Any

from agentdebug.core.databases import Session
from checkpoints.history.steps import SIGNALS
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES, Decoder, read_metadata
from checkpoints.history.storage.rows import NOT_LOADED, Blob, Extent, Header, Ref
from checkpoints.sources.base.protocols import Tally

NAMESPACE = "thread_id = ? AND checkpoint_ns = ?"
OLD_LAYOUT = (
    "has checkpoints in the layout of LangGraph before 0.2, with a thread_ts column. That layout is not read,"
    " by agentdebug or by any later LangGraph."
)


def blob_of(kind: str | None, data: bytes | None, size: int | None) -> Blob:
    """Returns the blob of a row. A row with a size and no data gives one that is marked as not loaded."""
    return Blob(NOT_LOADED, withheld=size) if data is None and size else Blob(kind or "null", data or b"")


def within(column: str, binary: str, max_bytes: int) -> str:
    """Returns the SQL for two columns: a write's value if it is small enough, and its size.

    Errors, questions and answers are loaded whatever `max_bytes` says.
    """
    limit = f"CASE WHEN channel IN {SIGNALS!r} THEN {MAX_VALUE_BYTES} ELSE {int(max_bytes)} END"
    return f"CASE WHEN length({column}) <= {limit} THEN CAST({column} AS {binary}) END, length({column})"


class SqlRows:
    metadata_column = "metadata"
    typed = True
    threads_at_once = 500

    def __init__(self, session: Session, decoder: Decoder, checkpoints: str, writes: str, task_path: str) -> None:
        self.query = session.rows
        self.decoder = decoder
        self.checkpoints_table = checkpoints
        self.writes_table = writes
        self.task_path = task_path  # a column, or '' where the saver has none

    def extent(self, thread_id: str, ns: str) -> Extent | None:
        found = self.query(
            "SELECT count(*), max(checkpoint_id), count(CASE WHEN parent_checkpoint_id > checkpoint_id THEN 1 END)"
            f" FROM {self.checkpoints_table} WHERE {NAMESPACE}",
            [thread_id, ns],
        )
        return next((Extent(count, head, bool(skewed)) for count, head, skewed in found if count), None)

    def subgraphs(self, thread_id: str) -> dict[str, int]:
        sql = (
            f"SELECT checkpoint_ns, count(*) FROM {self.checkpoints_table}"
            " WHERE thread_id = ? AND checkpoint_ns > '' GROUP BY 1"
        )
        return dict(self.query(sql, [thread_id]))

    def links(self, thread_id: str, ns: str) -> dict[str, str | None]:
        sql = f"SELECT checkpoint_id, nullif(parent_checkpoint_id, '') FROM {self.checkpoints_table} WHERE {NAMESPACE}"
        return dict(self.query(sql, [thread_id, ns]))

    def ids_after(self, ref: Ref, limit: int) -> list[str]:
        sql = (
            f"SELECT checkpoint_id FROM {self.checkpoints_table} WHERE {NAMESPACE} AND checkpoint_id > ?"
            f" ORDER BY checkpoint_id LIMIT {int(limit)}"
        )
        return [checkpoint_id for (checkpoint_id,) in self.query(sql, ref)]

    def window(self, thread_id: str, ns: str, start: str | None, limit: int) -> list[Header]:
        found = self.query(
            f"SELECT checkpoint_id, parent_checkpoint_id, {self.metadata_column} FROM {self.checkpoints_table}"
            f" WHERE {NAMESPACE} {'' if start is None else 'AND checkpoint_id <= ?'}"
            f" ORDER BY checkpoint_id DESC LIMIT {int(limit)}",
            [thread_id, ns] if start is None else [thread_id, ns, start],
        )
        return [Header(Ref(thread_id, ns, id_), parent or None, read_metadata(meta)) for id_, parent, meta in found]

    def stamps(self, thread_id: str, limits: Sequence[str]) -> list[str]:
        """Returns a stamp for each checkpoint id, which changes with any row of the thread's checkpoints before it."""
        totals = ", ".join("count(*) FILTER (WHERE id < ?), sum(version) FILTER (WHERE id < ?)" for _ in limits)
        rows = "SELECT checkpoint_id AS id, {} AS version FROM {} WHERE thread_id = ?"
        found = self.query(
            " UNION ALL ".join(
                f"SELECT {n}, {totals} FROM ({rows.format(version, table)}) versions"
                for n, (table, version) in enumerate(self._row_versions().items())
            ),
            [*(limit for limit in limits for _ in range(2)), thread_id] * 2,
        )
        return [repr([row[2 * n + 1 : 2 * n + 3] for row in sorted(found)]) for n in range(len(limits))]

    def _row_versions(self) -> dict[str, str]:
        """Returns, for the checkpoints and the writes, the SQL of a number that changes when a row is replaced."""
        raise NotImplementedError

    def ping(self) -> None:
        self.window("", "", None, 1)

    def thread_ids(self) -> list[str]:
        sql = (
            f"SELECT thread_id FROM {self.checkpoints_table} WHERE checkpoint_ns = ''"
            " GROUP BY 1 ORDER BY max(checkpoint_id) DESC"
        )
        return [thread_id for (thread_id,) in self.query(sql)]

    def rootless(self) -> list[str]:
        """Returns the threads that have checkpoints only in a subgraph's namespace."""
        sql = f"SELECT thread_id FROM {self.checkpoints_table} GROUP BY 1 HAVING min(checkpoint_ns) > ''"
        return [str(thread_id) for (thread_id,) in self.query(sql)]

    def census(self) -> dict[str, Tally]:
        checkpoints, writes = (
            dict(self.query(f"SELECT thread_id, count(*) FROM {table} GROUP BY 1"))
            for table in (self.checkpoints_table, self.writes_table)
        )
        return {thread_id: Tally(count, writes.get(thread_id, 0)) for thread_id, count in checkpoints.items()}

    def counts_of(self, thread: str) -> str:
        """Returns the SQL for three counts of a thread: its root checkpoints, all checkpoints and all writes.

        `thread` is the SQL expression for the thread's id.
        """
        count = "(SELECT count(*) FROM {} WHERE thread_id = " + thread + "{})"
        return ", ".join(
            [
                count.format(self.checkpoints_table, " AND checkpoint_ns = ''"),
                count.format(self.checkpoints_table, ""),
                count.format(self.writes_table, ""),
            ]
        )

    def _mentions(self, thread_id: str, condition: str, params: Iterable[Any], limit: int) -> list[Ref]:
        found = self.query(
            f"SELECT DISTINCT checkpoint_ns, checkpoint_id FROM {self.writes_table} WHERE thread_id = ?"
            f" AND (type LIKE '%+%' OR {condition}) ORDER BY 2 DESC LIMIT {int(limit)}",
            [thread_id, *params],
        )
        return [Ref(thread_id, ns, checkpoint_id) for ns, checkpoint_id in found]
