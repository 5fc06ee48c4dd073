"""Keeps each source's index current, a short slice of work at a time."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from django.db.models import F

from agentdebug import config
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import Problem
from agentdebug.core.fields import key_of
from agentdebug.core.priority import give_way
from agentdebug.runs.dispatch import draining
from agentdebug.runs.leases import OUTAGES, Lease
from checkpoints.doctor.case import Entry
from checkpoints.history.reader import batched
from checkpoints.sources.sql.adapters import Relational
from checkpoints.sources.stores import Store
from checkpoints.threads import examination
from checkpoints.threads.index import changes, code, contents, heads, totals
from checkpoints.threads.models import FilterValue, IndexedThread, SourceIndex
from checkpoints.threads.registry import store_named
from checkpoints.threads.usage import prices

_VERSION = "7"  # raise it when the passes would give other rows, and every thread is read again
_POLL_SECONDS = 0.7
_RETRY_SECONDS = 3.0
_SLICE_SECONDS = 0.5  # of examining, between two looks for new threads
_LEDGER_SECONDS = 3
_SKIPPED_SHARE = 0.001  # of a core on the source
_BATCH = 500


logger = logging.getLogger(__name__)


def due_sources() -> Iterator[str]:
    for name in config.sources():
        with suppress(Problem):  # its address needs a variable that this process was not given
            if _lease_on(store_named(name)).is_due():
                yield name


def _lease_on(store: Store) -> Lease:
    return Lease(SourceIndex.objects.filter(pk=heads.index_of(store).pk))


def refresh_until_current(name: str) -> None:
    """Refreshes a source's index until it is current, if it is due and no other worker has it."""
    store = store_named(name)
    if not (lease := _lease_on(store)).take():
        return
    pause = _RETRY_SECONDS
    try:
        with lease.kept():
            while refresh(store) and not draining.is_set():
                pass
        pause = _POLL_SECONDS if lease.row.filter(error="").exists() else pause
    finally:
        lease.release(pause)


def refresh(store: Store) -> bool:
    """Does one slice of the index's work. Returns True if there is more to do at once."""
    index = heads.index_of(store)
    row = SourceIndex.objects.filter(pk=index.pk)
    try:
        busy = _refresh(store, index)
    except Problem as problem:
        row.update(error=str(problem), read_errors=F("read_errors") + 1)
        return False
    except OUTAGES:
        raise
    except Exception as error:
        message = f"An internal error stopped this source's index ({type(error).__name__}). The worker's log has more."
        row.update(error=message, read_errors=F("read_errors") + 1)
        logger.exception("The index of %s could not be refreshed", store.name)
        return False
    row.update(marks=index.marks, error="", checked_at=time.time())
    return busy


def _refresh(store: Store, index: SourceIndex) -> bool:
    recipe = key_of(_VERSION, str(config.config().masking), str(bool(aes_key())), prices.stamp())
    if index.marks.get("recipe") != recipe:
        index.marks = {"recipe": recipe}
        FilterValue.objects.filter(index=index).delete()  # they were masked by the earlier rules
        _build(store, index)
    changed = _catch_up(store, index)
    ledger = partial(examination.with_confirmed, store, still_open=_unknown_operations(store, index))
    busy = contents.examine(store, index, ledger, _SLICE_SECONDS)
    totals.update(index, moved=changed or busy)
    _note_skipped(store, index, changed)
    code.ask_if_due(store, index)
    return busy


def _note_skipped(store: Store, index: SourceIndex, changed: bool) -> None:
    """Notes what the source holds besides threads. A database is asked again only after it has changed."""
    last = index.marks.setdefault("skipped", {"next": 0, "due": True, "lines": []})
    last["due"] |= changed or not isinstance(store.adapter, Relational)
    if last["due"] and (began := time.time()) >= last["next"]:
        try:
            lines = [line.text for line in store.skipped()]
        except Problem as problem:
            lines = [f"What this source holds besides its threads could not be checked. {problem}"]
        last.update(lines=lines, due=bool(lines), next=time.time() + max(10, (time.time() - began) / _SKIPPED_SHARE))


def _build(store: Store, index: SourceIndex) -> None:
    """Indexes every thread, newest first, so that the list is useful long before it is complete."""
    with store.catalogue() as (catalogue, _):
        thread_ids = changes.start_watching(index, catalogue)
    known = IndexedThread.objects.filter(index=index).values_list("thread_id", flat=True)
    thread_ids = list(dict.fromkeys([*thread_ids, *known]))
    _read_again(store, index, thread_ids)
    totals.update(index, moved=True)


def _catch_up(store: Store, index: SourceIndex) -> bool:
    with store.catalogue() as (catalogue, _):
        changed = changes.changed_threads(index, catalogue)
    _read_again(store, index, list(changed))
    return bool(changed)


def _read_again(store: Store, index: SourceIndex, thread_ids: Sequence[str]) -> None:
    """Reads threads in batches. One long transaction would hold back the source's vacuum or its log."""
    done = 0
    while done < len(thread_ids):
        give_way()
        with store.catalogue() as (catalogue, reader):
            batch = thread_ids[done : done + min(_BATCH, catalogue.threads_at_once)]
            heads.update(index, catalogue, reader, batch)
        if (done := done + len(batch)) < len(thread_ids):
            counts = {**index.counts, "reading": [done, len(thread_ids)]}
            SourceIndex.objects.filter(pk=index.pk).update(counts=counts)


def _unknown_operations(store: Store, index: SourceIndex) -> dict[str, list[Entry]]:
    """Returns the open calls of each thread, and makes a thread due when its calls have changed.

    An operation turns unknown, or is settled, without any change to its thread.
    """
    last = index.marks.get("ledger") or {"next": 0, "unknown": {}}
    if time.time() >= last["next"]:
        error = ""
        try:
            now = {thread: [list(op) for op in found] for thread, found in examination.open_by_thread(store).items()}
        except Problem as problem:  # a ledger that is down leaves the threads readable
            now, error = last["unknown"], str(problem)
            SourceIndex.objects.filter(pk=index.pk).update(ledger_errors=F("ledger_errors") + 1)
        moved = [key_of(t) for t in now.keys() | last["unknown"].keys() if now.get(t) != last["unknown"].get(t)]
        for keys in batched(moved, _BATCH):
            IndexedThread.objects.filter(index=index, key__in=keys).update(examine_at=heads.AT_ONCE)
        last = index.marks["ledger"] = {"next": time.time() + _LEDGER_SECONDS, "unknown": now, "error": error}
    return {thread: [Entry(*fields) for fields in found] for thread, found in last["unknown"].items()}
