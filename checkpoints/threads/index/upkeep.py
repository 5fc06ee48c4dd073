"""Keeps each source's index current, a short slice of work at a time."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from django.db import transaction
from django.db.models import F

from agentdebug import config
from agentdebug.core import databases
from agentdebug.core.errors import Problem
from agentdebug.core.fields import key_of
from agentdebug.core.priority import give_way
from agentdebug.runs.dispatch import draining
from agentdebug.runs.leases import OUTAGES, Lease, count_held
from checkpoints.history.reader import batched
from checkpoints.sources.sql.adapters import Relational
from checkpoints.sources.stores import LISTING_SECONDS, Store
from checkpoints.threads import examination
from checkpoints.threads.index import changes, code, groups, heads, ranges, reading, totals
from checkpoints.threads.models import FilterValue, IndexedThread, Range, SourceIndex
from checkpoints.threads.registry import store_named

_POLL_SECONDS = 0.7
_RETRY_SECONDS = 3.0
_SLICE_SECONDS = 0.5  # of examining, between two looks for new threads
_HELP_SECONDS = 15
_LEDGER_SECONDS = 3
_SKIPPED_SHARE = 0.001  # of a core on the source
_SECONDS_A_THREAD = 1e-4  # more patience, as some ways to find changes read whole tables
_BATCH = 500


logger = logging.getLogger(__name__)


def indexes() -> Iterator[tuple[str, SourceIndex]]:
    """Yields the name and the index of each source that this process can read."""
    for name in config.sources():
        with suppress(Problem):  # its address needs a variable that this process was not given
            yield name, heads.index_of(store_named(name))


def lease_on(index: SourceIndex) -> Lease:
    return Lease(SourceIndex.objects.filter(pk=index.pk))


def refresh_until_current(name: str) -> None:
    """Refreshes a source's index until it is current, if it is due and no other worker has it."""
    store = store_named(name)
    if not (lease := lease_on(heads.index_of(store))).take():
        return
    pause = _RETRY_SECONDS
    try:
        with lease.kept():
            while refresh(store, alone=False) and not draining.is_set():
                pass
        pause = _POLL_SECONDS if lease.row.filter(error="").exists() else pause
    finally:
        lease.release(pause)


def refresh(store: Store, *, alone: bool = True) -> bool:
    """Does one slice of the index's work. Returns True if there is more to do at once.

    Unless it is `alone`, it leaves a backlog to the helpers, and only keeps the figures up to date.
    """
    index = heads.index_of(store)
    row = SourceIndex.objects.filter(pk=index.pk)
    try:
        busy = _refresh(store, index, alone=alone)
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


def _refresh(store: Store, index: SourceIndex, *, alone: bool) -> bool:
    def read_next() -> bool:
        is_ours = alone or not _is_left_to_helpers(index)
        return is_ours and reading.read_next(store, index, _SLICE_SECONDS, retry=True)

    if index.marks.get("recipe") != reading.recipe():
        _build(store, index)
    changed = False
    while ranges.to_list(index).exists() and read_next():
        changed = True
    # Changes wait for the listing, since a range that was read before a change could be stored after it.
    if listed := not ranges.to_list(index).exists():
        changed |= _catch_up(store, index)
    _watch_ledger(store, index)
    busy = read_next()
    groups.count_stale(index)
    totals.update(index, moved=changed or busy or not listed or Range.objects.filter(index=index).exists())
    if listed:
        _note_skipped(store, index, changed)
        code.ask_if_due(store, index)
    return busy


def _is_left_to_helpers(index: SourceIndex) -> bool:
    """Tells whether there is a backlog that helpers are seen to work on, or have yet to start on."""
    if not ranges.is_backlog(index):
        index.marks.pop("helped", None)
        return False
    its_ranges = Range.objects.filter(index=index)
    if "helped" not in index.marks or count_held(its_ranges):
        index.marks["helped"] = time.time()
    return time.time() < index.marks["helped"] + _HELP_SECONDS and not its_ranges.filter(failed=True).exists()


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
    """Asks for every thread to be read, newest first, so that the list is useful long before it is complete.

    The rows of an earlier build serve until each is replaced.
    """
    if index.marks.get("masking") != reading.masking_rules():
        FilterValue.objects.filter(index=index).delete()  # they were masked by the earlier rules
    index.marks = {"recipe": reading.recipe(), "masking": reading.masking_rules()}
    store.check()  # a source that hangs is reported after the usual wait
    with store.catalogue(LISTING_SECONDS) as (catalogue, _):
        thread_ids = changes.start_watching(index, catalogue)
        index.marks["at_once"] = min(_BATCH, catalogue.threads_at_once)
    known = IndexedThread.objects.filter(index=index).values_list("thread_id", flat=True)
    _ask_to_list(index, list(dict.fromkeys([*thread_ids, *known.iterator()])))


def _catch_up(store: Store, index: SourceIndex) -> bool:
    threads = sum(index.counts.get("statuses", {}).values())
    with store.catalogue(databases.DEADLINE_SECONDS + threads * _SECONDS_A_THREAD) as (catalogue, _):
        changed = list(changes.changed_threads(index, catalogue))
    if len(changed) > _BATCH:
        _ask_to_list(index, changed)
        return True
    for batch in batched(changed, index.marks["at_once"]):
        give_way()
        with store.catalogue() as (catalogue, reader):
            heads.update(index, catalogue, reader, batch)
    return bool(changed)


@transaction.atomic
def _ask_to_list(index: SourceIndex, thread_ids: Sequence[str]) -> None:
    """Makes ranges of the threads. One long transaction on the source would hold back its vacuum or its log."""
    ranges.ask_to_list(index, thread_ids, index.marks["at_once"])
    index.marks["listing"] = len(thread_ids)
    SourceIndex.objects.filter(pk=index.pk).update(marks=index.marks)


def _watch_ledger(store: Store, index: SourceIndex) -> None:
    """Notes the open calls of each thread, and makes a thread due when its calls have changed.

    An operation turns unknown, or is settled, without any change to its thread.
    """
    last = index.marks.get("ledger") or {"next": 0, "unknown": {}}
    if time.time() < last["next"]:
        return
    row, error = SourceIndex.objects.filter(pk=index.pk), ""
    try:
        now = {thread: [list(op) for op in found] for thread, found in examination.open_by_thread(store).items()}
    except Problem as problem:  # a ledger that is down leaves the threads readable
        now, error = last["unknown"], str(problem)
        row.update(ledger_errors=F("ledger_errors") + 1)
    index.marks["ledger"] = {"next": time.time() + _LEDGER_SECONDS, "unknown": now, "error": error}
    if moved := [key_of(t) for t in now.keys() | last["unknown"].keys() if now.get(t) != last["unknown"].get(t)]:
        with transaction.atomic():  # whoever takes one of these threads must find its calls in the marks
            for keys in batched(moved, _BATCH):
                IndexedThread.objects.filter(index=index, key__in=keys).update(examine_at=heads.AT_ONCE)
            row.update(marks=index.marks)
