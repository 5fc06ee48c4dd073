"""Reads the ranges of an index. The worker that keeps the index does this itself, and others help with a backlog."""

from functools import partial

from django.conf import settings
from django.db import transaction

from agentdebug import config
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import Problem
from agentdebug.core.fields import key_of
from agentdebug.core.priority import give_way
from agentdebug.runs import pool
from agentdebug.runs.dispatch import draining
from agentdebug.runs.leases import Lease
from checkpoints.sources.stores import Store
from checkpoints.threads.index import contents, heads, ranges
from checkpoints.threads.models import Range, SourceIndex
from checkpoints.threads.registry import store_named
from checkpoints.threads.usage import prices

_VERSION = "8"  # raise it when the passes would give other rows, and every thread is read again
_EXAMINED_AT_ONCE = 250
_HELPING_SECONDS = 2.0  # at most, for one reading of the source


def recipe() -> str:
    """Returns a key for all that the index's rows depend on besides the source."""
    return key_of(_VERSION, masking_rules(), prices.stamp())


def masking_rules() -> str:
    return key_of(str(config.config().masking), str(bool(aes_key())))


def wants_help(index: SourceIndex) -> bool:
    """Tells whether this process should help. One with another release or other rules would write other rows."""
    return not index.error and index.marks.get("recipe") == recipe() and ranges.is_backlog(index)


def help_with(name: str) -> None:
    """Reads ranges until none is free. The embedded worker is the only one, so it uses every core."""
    size = pool.size_for(config.source(name)) if settings.EMBEDDED_WORKER else 1
    pool.repeat(partial(_help_once, name), size, draining.is_set)


def _help_once(name: str) -> bool:
    store = store_named(name)
    index = heads.index_of(store)
    try:
        return index.marks.get("recipe") == recipe() and read_next(store, index, _HELPING_SECONDS, retry=False)
    except Problem:  # the index's keeper tries the range again, and reports what stops it
        return False


def read_next(store: Store, index: SourceIndex, seconds: float, *, retry: bool) -> bool:
    """Takes a range and reads it, for about `seconds`. Returns False if there was none to take."""
    give_way()
    size = min(_EXAMINED_AT_ONCE, index.marks["at_once"])
    if (taken := ranges.take(index, size, store.config.max_readers, retry=retry)) is None:
        return False
    lease = Lease(Range.objects.filter(pk=taken.pk))
    try:
        with lease.kept():
            if taken.unlisted:
                _list(store, index, taken)
            elif contents.examine(store, index, taken, seconds):
                lease.row.delete()
    except Exception:
        lease.release(0, failed=True)
        raise
    lease.release(0, failed=False)
    return True


def _list(store: Store, index: SourceIndex, taken: Range) -> None:
    with store.catalogue() as (catalogue, reader):
        summaries = heads.summarise(catalogue, reader, taken.thread_ids)
    with transaction.atomic():
        if taken.delete()[0]:  # or another worker took it over and was first, and its rows may be newer by now
            heads.store(index, taken.thread_ids, summaries)
