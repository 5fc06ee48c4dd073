"""Gives a shallow saver's thread back the checkpoints that our repairs replaced, so that they can be undone.

A repair's record holds them from its rehearsal on. They are erased with it, and nothing of ours is left in Redis.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from agentdebug.core.databases import DEADLINE_SECONDS
from agentdebug.core.environment import aes_key
from agentdebug.core.fields import key_of
from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob, Body, Ref, StoredCheckpoint, StoredRows
from checkpoints.production.models import RepairState, Staged
from checkpoints.sources.base.protocols import Catalogue
from checkpoints.sources.redis.adapter import Redis, RedisRows
from checkpoints.sources.redis.names import Saver
from checkpoints.sources.redis.thread import RedisThread
from checkpoints.sources.stores import Store
from checkpoints.threads.registry import ProjectStore

_MAYBE_WRITTEN = (RepairState.APPLYING, RepairState.APPLIED, RepairState.SUPERSEDED)


class _Kept(NamedTuple):
    certain: bool  # that it was written
    checkpoint: StoredCheckpoint
    rows: StoredRows  # its own, and those that it builds on


class KeepingStore(ProjectStore):
    """A Redis source as repairs and resumes read it."""

    @contextmanager
    def catalogue(self, deadline: float | None = None) -> Iterator[tuple[Catalogue, Reader]]:
        decoder = Decoder(aes_key())
        with Redis(self.config, self.config.location()).keyspace(deadline or DEADLINE_SECONDS) as keyspace:
            rows = RedisRows(keyspace, decoder, partial(complete, self))
            yield rows, Reader(rows, decoder)


def complete(store: Store, thread: RedisThread) -> None:
    """Adds to the thread what is kept of it, as far as its place in the history is known."""
    for head in (head for head in thread.heads().values() if thread.savers[head] is not Saver.FULL):
        kept = _kept(store, head)
        if head.id in kept:
            thread.add_history(_behind(head.id, kept), {head: kept[head.id].checkpoint.parent_id or ""})
        elif kept:
            _place_last_repair(thread, head, kept)


def _kept(store: Store, head: Ref) -> dict[str, _Kept]:
    """Returns the repairs of the head's namespace that are not newer than it, by the id of their checkpoint."""
    place = {"repair__store": key_of(store.identity), "repair__thread_id": head.thread_id, "repair__ns": head.ns}
    found = {}
    for state, *packed in Staged.objects.filter(**place, repair__state__in=_MAYBE_WRITTEN).values_list(
        "repair__state", "base", "rows"
    ):
        base, staged = map(StoredRows.unpack, packed)
        rows = base + staged
        own = StoredRows(
            [r for r in rows.checkpoints if r.ns == head.ns], [], [w for w in rows.writes if w.ns == head.ns]
        )
        if (checkpoint := staged.checkpoints[0]).id <= head.id:
            found[checkpoint.id] = _Kept(state != RepairState.APPLYING, checkpoint, own)
    return found


def _behind(checkpoint_id: str, kept: dict[str, _Kept]) -> StoredRows:
    """Returns the rows of a repair, and of the repairs that came directly before it."""
    wanted, batches = {checkpoint_id}, []
    for id_ in sorted(kept, reverse=True):
        if id_ in wanted:
            batches.append(kept[id_].rows)
            wanted |= {row.id for row in kept[id_].rows.checkpoints}
    return StoredRows.merged(reversed(batches))


def _place_last_repair(thread: RedisThread, head: Ref, kept: dict[str, _Kept]) -> None:
    """Adds the last repair to a thread that has run since, if the run has lost it or its worker has yet to find it.

    The saver stores no parents, so the channels' versions tell whether the head descends from the repair.
    """
    (now,) = thread.bodies([head])
    for id_ in sorted(kept, reverse=True) if not now.unreadable else ():
        repair = kept[id_]
        bodies = {row.id: Decoder().body(head, Blob(row.type, row.data)) for row in repair.rows.checkpoints}
        ours = bodies.pop(id_)
        own_versions = _versions(ours).difference(*map(_versions, bodies.values()))
        if repair.certain or own_versions & _versions(now) or any(id_.encode() in key for key in thread.keys.writes):
            if not _descends(now, ours):
                thread.add_history(_behind(id_, kept), {})
            elif not repair.certain:
                thread.add_history(_behind(id_, kept), {head: id_})
            return


def _versions(body: Body) -> set[Any]:
    return {*body.versions.values(), *(version for seen in body.seen.values() for version in seen.values())}


def _descends(later: Body, earlier: Body) -> bool:
    """Tells whether each channel still has the earlier version, or one that was counted up from it."""

    def count(version: Any) -> str:
        return str(version).partition(".")[0].zfill(32)

    return all(
        later.versions.get(channel) == version or count(later.versions.get(channel, 0)) > count(version)
        for channel, version in earlier.versions.items()
    )
