"""Opens a source for retention, which is the only code that deletes checkpoints. It also measures what would go."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from checkpoints.history.storage.rows import Ref
from checkpoints.production.retention.redis_keys import RedisThreads
from checkpoints.production.retention.sql_rows import SqlThreads
from checkpoints.sources.base.protocols import Catalogue
from checkpoints.sources.redis.adapter import Redis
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
    return SqlThreads(store, write=write)
