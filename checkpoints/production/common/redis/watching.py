"""Reads a thread so that a change to it is stored only if nobody else has written to it since. Redis has no locks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.subgraphs import Subgraphs, node_path
from checkpoints.production.common.redis.transactions import Command, transact
from checkpoints.sources.redis.adapter import RedisRows
from checkpoints.sources.redis.keys import Keyspace, ThreadKeys
from checkpoints.sources.redis.thread import RedisThread, fields_at, ref_of

TRIES = 5  # a saver that renews a key's time to live as it reads disturbs a watch too


class WatchedRows(RedisRows):
    """Has Redis watch each thread from before it is read until `commit`."""

    def __init__(
        self, keyspace: Keyspace, decoder: Decoder, complete: Callable[[RedisThread], None] | None = None
    ) -> None:
        super().__init__(keyspace, decoder, complete)
        self._pipeline = keyspace.client.pipeline(transaction=True)
        self._missed = False  # a write came between a scan and its watch
        self.found: dict[str, ThreadKeys] = {}  # from an earlier scan, which then need not be repeated

    def load(self, thread_id: str) -> RedisThread:
        keys = self.found.pop(thread_id, None) or self.keyspace.possible_keys([thread_id])[thread_id]
        heads = self._heads_alone(thread_id, keys)
        self._watch(heads, keys)
        thread = self.loaded(thread_id, keys)
        self._missed |= thread.heads() != heads.heads()
        return thread

    def watch_keys(self, keys: Sequence[bytes]) -> None:
        if keys:
            self._pipeline.watch(*keys)

    def _heads_alone(self, thread_id: str, keys: ThreadKeys) -> RedisThread:
        listed = sorted(keys.checkpoints)
        found = fields_at(self.keyspace, listed, ("thread_id", "checkpoint_ns", "checkpoint_id"))
        own = sorted((ref, key) for ref, key in zip(map(ref_of, found), listed, strict=True) if ref[0] == thread_id)
        newest = {ref.ns: key for ref, key in own}
        return RedisThread(self.keyspace, thread_id, ThreadKeys(set(newest.values())), self.decoder)

    def _watch(self, heads: RedisThread, keys: ThreadKeys) -> None:
        """Watches each key that a run of the thread would write first. Redis cannot watch a pattern."""
        names, ask = self.keyspace.names, self.keyspace.ask
        places = [(heads.thread_id, ns) for ns in {"", *heads.heads(), *self._subgraphs_due(heads)}]
        pointers, shallow = [names.pointer(*at) for at in places], [names.only_checkpoint(*at) for at in places]
        registries = [names.registry(saver, ref) for ref, saver in heads.savers.items()]
        self._pipeline.watch(
            *pointers, *shallow, *registries, *(names.checkpoint(s, r) for r, s in heads.savers.items())
        )
        lists = ask([("ZRANGE", registry, 0, -1) for registry in registries])
        # A task's error, question or answer is replaced in its key, which leaves the list as it is.
        self.watch_keys([key for found in lists for key in found or () if key.rpartition(b":")[2].startswith(b"-")])
        unknown = {*filter(None, ask([("GET", key) for key in pointers])), *shallow} - keys.checkpoints
        self._missed |= any(ask([("EXISTS", key) for key in unknown]))

    def _subgraphs_due(self, heads: RedisThread) -> Iterator[str]:
        """Yields the namespace in which each unfinished task would begin a subgraph, with and without its own saver."""
        if "" not in heads.heads():
            return
        reader = Reader(heads, self.decoder)
        root = reader.head(heads.thread_id)
        for step in (root, *Subgraphs(reader, heads.thread_id).live(root)):
            ns = step.header.ref.ns
            for task in (task for task in step.tasks if task.state != "finished"):
                yield f"{ns}|{task.name}:{task.id}".removeprefix("|")
                yield "|".join([*node_path(ns), task.name])

    def commit(self, commands: Sequence[Command]) -> bool:
        """Runs the commands as one transaction, or returns False if a watched key has changed or Redis has hung up.

        Either way, each thread is read and watched anew when it is next asked for.
        """
        from redis import WatchError

        try:
            if self._missed:
                return False
            transact(self._pipeline, commands)
        except WatchError:
            return False
        finally:
            self.forget()
        return True

    def forget(self) -> None:
        self._pipeline.reset()
        self._threads.clear()
        self._missed = False


@contextmanager
def watching(
    keyspace: Keyspace, decoder: Decoder, complete: Callable[[RedisThread], None] | None = None
) -> Iterator[WatchedRows]:
    rows = WatchedRows(keyspace, decoder, complete)
    try:
        yield rows
    finally:
        rows.forget()
