"""Measures and deletes the keys of threads in Redis. Ids may hold colons, so a key goes only if its document agrees."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentdebug.core.databases import DEADLINE_SECONDS
from agentdebug.core.environment import aes_key
from checkpoints.history.queries.fingerprints import fingerprint
from checkpoints.history.reader import Reader, batched
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Ref
from checkpoints.production.common.redis.transactions import Command
from checkpoints.production.common.redis.watching import TRIES, watching
from checkpoints.sources.base.protocols import Catalogue, Head
from checkpoints.sources.redis.adapter import Redis, RedisRows
from checkpoints.sources.redis.keys import Keyspace, ThreadKeys
from checkpoints.sources.redis.names import Saver
from checkpoints.sources.redis.thread import RedisThread, fields_at, ref_of
from checkpoints.sources.stores import Store

_KEYS_A_COMMAND = 500


class _CountedRows(RedisRows):
    """Tallies a thread's own rows. The index's tally is of keys, some of which may be of a thread with a longer id."""

    def __init__(self, keyspace: Keyspace, found: dict[str, ThreadKeys]) -> None:
        super().__init__(keyspace, Decoder(aes_key()))
        self._keys = found

    def heads(self, thread_ids: Sequence[str]) -> list[Head]:
        return [
            head._replace(tally=_loaded(self, head.header.ref.thread_id).tally) for head in super().heads(thread_ids)
        ]


class RedisThreads:
    seconds_at_a_stretch = 1.0  # nobody waits, but what protects a thread must be read again

    def __init__(self, store: Store, thread_ids: Sequence[str], *, write: bool) -> None:
        self._adapter = Redis(store.config, store.config.location(write=write))
        self._verb = "written" if write else "read"
        with self._adapter.keyspace(DEADLINE_SECONDS) as keyspace:
            self._found = keyspace.possible_keys(thread_ids) if thread_ids else {}

    @contextmanager
    def opened(self) -> Iterator[Catalogue]:
        with self._adapter.keyspace(DEADLINE_SECONDS, self._verb) as self._keyspace:
            self._rows = _CountedRows(self._keyspace, self._found)
            yield self._rows

    def size_of(self, thread_id: str, only: Sequence[Ref] | None) -> int:
        checkpoints, writes = self._documents(_loaded(self._rows, thread_id), only)
        return sum(filter(None, self._keyspace.ask([("MEMORY", "USAGE", key) for key in (*checkpoints, *writes)])))

    def has_documents(self, thread_id: str) -> bool:
        thread = self._rows.loaded(thread_id, self._found[thread_id])
        return any(self._documents(thread, None)) or bool(self._blobs(thread))

    def keep_others_out(self) -> None:
        """Does nothing, as each thread is watched while it is deleted."""

    def delete(self, thread_id: str, only: Sequence[Ref] | None) -> bool:
        with watching(self._keyspace, self._rows.decoder) as watched:
            watched.found[thread_id] = self._found[thread_id]
            for _ in range(TRIES):
                if _standing(watched, thread_id) != _standing(self._rows, thread_id):
                    return False
                if watched.commit(self._commands(_loaded(watched, thread_id), only)):
                    return True
        return False

    def delete_remains(self, thread_id: str) -> bool:
        """Keys expire one by one, so a subgraph's checkpoint or a task's result can outlive the thread."""
        return self.delete(thread_id, None)

    def _documents(self, thread: RedisThread, only: Sequence[Ref] | None) -> list[dict[bytes, Ref]]:
        """Returns the keys of the checkpoints that are to go, and those of the writes, each with its checkpoint."""
        doomed = set(only or ())
        emptied = {ref.ns for ref in doomed} - {ref.ns for ref in thread.savers.keys() - doomed}
        prefix = f"{self._keyspace.names.checkpoint_write_prefix}:".encode()
        listed = {key for key in thread.listed_writes if key.startswith(prefix)}  # some may be newer than the scan
        found = []
        for keys in map(list, (thread.keys.checkpoints, thread.keys.writes | listed)):
            documents = fields_at(self._keyspace, keys, ("thread_id", "checkpoint_ns", "checkpoint_id"))
            refs = {key: ref_of(about) for key, about in zip(keys, documents, strict=True) if "thread_id" in about}
            own = {key: ref for key, ref in refs.items() if ref.thread_id == thread.thread_id}
            found.append({key: ref for key, ref in own.items() if only is None or ref in doomed or ref.ns in emptied})
        return found

    def _blobs(self, thread: RedisThread) -> set[bytes]:
        keys = list(thread.keys.blobs)
        owners = fields_at(self._keyspace, keys, ("thread_id", "channel"))
        return {key for key, about in zip(keys, owners, strict=True) if about.get("thread_id") == thread.thread_id}

    def _commands(self, thread: RedisThread, only: Sequence[Ref] | None) -> list[Command]:
        names = self._keyspace.names
        checkpoints, writes = self._documents(thread, only)
        refs = {*checkpoints.values(), *writes.values()}
        emptied = {ref.ns for ref in refs} - {ref.ns for ref in thread.savers.keys() - refs}
        keys = {*checkpoints, *writes, *(names.pointer(thread.thread_id, ns) for ns in emptied)}
        keys |= self._blobs(thread) if only is None else set()
        # Writes that overtake their checkpoint leave a document at its key which names no thread.
        keys |= {key for ref in refs for key in (names.registry(Saver.FULL, ref), names.checkpoint(Saver.FULL, ref))}
        commands: list[Command] = [("UNLINK", *batch) for batch in batched(sorted(keys), _KEYS_A_COMMAND)]
        # Shallow savers with other prefixes share these lists, and a list goes with its last member.
        shallow = (Saver.SHALLOW, Saver.ASYNC_SHALLOW)
        lists = [names.registry(saver, Ref(thread.thread_id, ns, "")) for ns in emptied for saver in shallow]
        prefix = f"{names.checkpoint_write_prefix}:".encode()
        for registry, listed in zip(lists, self._keyspace.ask([("ZRANGE", key, 0, -1) for key in lists]), strict=True):
            if own := [key for key in listed or () if key.startswith(prefix)]:
                commands.append(("ZREM", registry, *own))
        return commands


def _loaded(rows: RedisRows, thread_id: str) -> RedisThread:
    thread = rows.thread(thread_id)
    assert isinstance(thread, RedisThread)
    return thread


def _standing(rows: RedisRows, thread_id: str) -> object:
    """Returns something that differs once the thread has moved, or None if it has no checkpoint of its own."""
    if not rows.extent(thread_id, ""):
        return None
    return _loaded(rows, thread_id).tally, fingerprint(Reader(rows, rows.decoder), thread_id)
