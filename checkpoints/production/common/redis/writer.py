"""Adds rows to a thread in Redis, all or none, and only if the thread is as it was read."""

from agentdebug.core.errors import Conflict, NotFound, Stale
from checkpoints.history.queries.fingerprints import fingerprint
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Ref, StoredRows
from checkpoints.production.common.redis.documents import Documents
from checkpoints.production.common.redis.watching import TRIES, WatchedRows

_DISTURBED = "Another run wrote to the thread at the same time, so this checkpoint was not written."


class RedisWriter:
    def __init__(self, rows: WatchedRows) -> None:
        self._rows = rows

    @property
    def reader(self) -> Reader:
        return Reader(self._rows, self._rows.decoder)

    def add(self, thread_id: str, rows: StoredRows) -> None:
        """Raises `Stale` in place of adding a checkpoint to a thread that has moved since `reader` read it.

        Writes alone always pass. They are the results of nodes that have run, and losing one would repeat its effect.
        """
        refs, first = [Ref(thread_id, row.ns, row.id) for row in rows.checkpoints], ""
        for _ in range(TRIES):
            if refs:
                if len(self._rows.headers(refs)) == len(refs):
                    return  # the transaction got through, and its answer did not
                now = self._standing(refs)
                if now != (first := first or now):
                    raise Stale(_DISTURBED)
            if self._rows.commit(Documents(self._rows.keyspace, thread_id).commands(rows)):
                return
        raise Conflict("Something keeps touching the thread's keys, so nothing was written. Try again when it rests.")

    def _standing(self, refs: list[Ref]) -> str:
        """Returns the thread's fingerprint, if the saver would load the checkpoints that the new ones follow."""
        thread_id = refs[0].thread_id
        heads = (head for ns in {"", *(ref.ns for ref in refs)} for head in self._rows.window(thread_id, ns, None, 1))
        if not all(self._rows.is_loaded_next(head.ref) for head in heads):
            raise Stale(_DISTURBED)
        try:
            return fingerprint(self.reader, thread_id)
        except NotFound:
            raise Stale("The thread has expired or has been deleted, so nothing was written.") from None
