"""Opens a source for retention, which is the only code that deletes checkpoints. It also measures what would go."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from checkpoints.history.storage.rows import Ref
from checkpoints.production.retention import redis_orphans, sql_rows
from checkpoints.production.retention.redis_keys import RedisThreads
from checkpoints.sources.base.protocols import Catalogue
from checkpoints.sources.redis.adapter import Redis
from checkpoints.sources.sql.adapters import Relational
from checkpoints.sources.stores import Store


class Threads(Protocol):
    """Some threads of a source. All but `opened` can be called only while it is open."""

    seconds_at_a_stretch: float  # for which threads may be deleted, before the application gets its turn

    def opened(self) -> AbstractContextManager[Catalogue]: ...

    def size_of(self, thread_id: str, only: Sequence[Ref] | None) -> int:
        """Returns the stored bytes of the thread, or of `only` some of its checkpoints, without indexes."""

    def keep_others_out(self) -> None: ...

    def delete(self, thread_id: str, only: Sequence[Ref] | None) -> bool:
        """Deletes the thread, or `only` some of it. Returns False instead if it has moved since it was read."""

    def delete_remains(self, thread_id: str) -> bool:
        """Deletes what has outlived a thread's own checkpoints. Returns False if the thread has begun again."""


def of(store: Store, thread_ids: Sequence[str], *, write: bool = False) -> Threads:
    """Finds the threads, and locks nothing yet. With `write`, it is in the database that is written, not a replica."""
    if isinstance(store.adapter, Redis):
        return RedisThreads(store, thread_ids, write=write)
    return sql_rows.SqlThreads(store, write=write)


def anything_left(store: Store, thread_id: str) -> bool:
    """Tells whether the source has some row or key of the thread, even if it has no checkpoint of it."""
    if isinstance(store.adapter, Redis):
        return redis_orphans.anything_left(store, store.adapter, thread_id)
    return isinstance(store.adapter, Relational) and sql_rows.anything_left(store, thread_id)


def erase_orphans(store: Store, thread_id: str) -> None:
    """Deletes the rows or keys that have outlived a thread. Those of a thread that has begun again stay."""
    if isinstance(store.adapter, Redis):
        redis_orphans.erase(store, thread_id)
    elif isinstance(store.adapter, Relational):
        sql_rows.erase_orphans(store, thread_id)
