"""Measures and deletes the rows of threads in SQLite and PostgreSQL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentdebug.core.databases import PostgresSession, Session
from checkpoints.history.reader import batched
from checkpoints.history.storage.rows import Ref
from checkpoints.production.common import locks
from checkpoints.production.quarantine import fence
from checkpoints.sources.base.protocols import Catalogue
from checkpoints.sources.stores import Store

_DOOMED = "(checkpoint_ns, checkpoint_id) IN (SELECT * FROM unnest(?::text[], ?::text[]))"
_REFERS = (
    "SELECT c.checkpoint_ns, v.key, v.value FROM {} c, jsonb_each_text(c.checkpoint->'channel_versions') v"
    " WHERE c.thread_id = ? AND {}"
)
_AT_ONCE = 400

Part = tuple[str, str, str, list[object]]
"""A table, the size of one of its rows, and a condition with its parameters."""


def _parts(session: Session, thread_id: str, only: Sequence[Ref] | None) -> list[Part]:
    """Returns the rows to delete, by table. Blobs come first, while the checkpoints that name them still exist."""
    if not isinstance(session, PostgresSession):
        sizes = {
            "writes": "coalesce(length(value), 0)",
            "checkpoints": "length(checkpoint) + coalesce(length(metadata), 0)",
        }
        if only is None:
            return [(table, size, "thread_id = ?", [thread_id]) for table, size in sizes.items()]
        return [
            (
                table,
                size,
                f"thread_id = ? AND checkpoint_ns = ? AND checkpoint_id IN ({', '.join('?' * len(ids))})",
                [thread_id, ns, *ids],
            )
            for table, size in sizes.items()
            for ns in {ref.ns for ref in only}
            for ids in batched([ref.id for ref in only if ref.ns == ns], _AT_ONCE)
        ]
    blobs, writes, checkpoints = map(session.table, ("checkpoint_blobs", "checkpoint_writes", "checkpoints"))
    blob_size, own_size = "coalesce(pg_column_size(blob), 0)", "pg_column_size(checkpoint) + pg_column_size(metadata)"
    rows = theirs = "thread_id = ?"
    params: list[object] = [thread_id]
    blob_params = params
    if only is not None:
        rows, params = f"thread_id = ? AND {_DOOMED}", [thread_id, [ref.ns for ref in only], [ref.id for ref in only]]
        # Not simply those that no checkpoint names: a saver writes a new step's blobs before its checkpoint.
        named = f"{_REFERS.format(checkpoints, _DOOMED)} EXCEPT {_REFERS.format(checkpoints, f'NOT {_DOOMED}')}"
        theirs, blob_params = (
            f"thread_id = ? AND (checkpoint_ns, channel, version) IN ({named})",
            [thread_id, *params, *params],
        )
    return [
        (blobs, blob_size, theirs, blob_params),
        (writes, blob_size, rows, params),
        (checkpoints, own_size, rows, params),
    ]


class SqlThreads:
    seconds_at_a_stretch = 0.1  # the application cannot write meanwhile

    def __init__(self, store: Store, *, write: bool) -> None:
        self._store, self._write = store, write

    @contextmanager
    def opened(self) -> Iterator[Catalogue]:
        with fence.connected(self._store, write=self._write) as (self._session, rows):
            yield rows

    def size_of(self, thread_id: str, only: Sequence[Ref] | None) -> int:
        return sum(
            int(self._session.rows(f"SELECT coalesce(sum({size}), 0) FROM {table} WHERE {condition}", params)[0][0])
            for table, size, condition, params in _parts(self._session, thread_id, only)
        )

    def keep_others_out(self) -> None:
        locks.keep_writers_out(self._session)
        if not isinstance(self._session, PostgresSession):
            self._session.rows("PRAGMA secure_delete = ON")

    def delete(self, thread_id: str, only: Sequence[Ref] | None) -> bool:
        for table, _, condition, params in _parts(self._session, thread_id, only):
            self._session.rows(f"DELETE FROM {table} WHERE {condition}", params)
        return True

    def delete_remains(self, thread_id: str) -> bool:
        """Does nothing. The rows may be the first of a run that is beginning, so only an erasure takes them."""
        return True


def anything_left(store: Store, thread_id: str) -> bool:
    """Tells whether any of the tables has a row of the thread."""
    with fence.connected(store) as (session, _):
        parts = _parts(session, thread_id, None)
        return any(session.rows(f"SELECT 1 FROM {table} WHERE {its} LIMIT 1", ids) for table, _, its, ids in parts)


def erase_orphans(store: Store, thread_id: str) -> None:
    """Deletes the rows that have outlived a thread, as after an application's own `DELETE FROM checkpoints`."""
    with (threads := SqlThreads(store, write=True)).opened() as rows:
        threads.keep_others_out()
        if not rows.extent(thread_id, ""):  # or it has begun again
            threads.delete(thread_id, None)
