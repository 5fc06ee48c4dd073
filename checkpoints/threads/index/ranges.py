"""Divides the index's work into ranges of threads, which any number of workers take one at a time."""

import time
from collections.abc import Sequence

from django.db import transaction
from django.db.models import QuerySet, Sum
from django.db.models.functions import Now

from agentdebug.runs.leases import LEASE, count_held, take_first
from checkpoints.history.reader import batched
from checkpoints.threads.models import IndexedThread, Range, SourceIndex

_BACKLOG_THREADS = 1000  # fewer are read sooner than another process starts


def to_list(index: SourceIndex) -> QuerySet[Range]:
    """Returns the ranges whose threads have yet to get their rows."""
    return Range.objects.filter(index=index, unlisted__gt=0)


def unlisted(index: SourceIndex) -> int:
    return to_list(index).aggregate(threads=Sum("unlisted"))["threads"] or 0


def ask_to_list(index: SourceIndex, thread_ids: Sequence[str], size: int) -> None:
    """Replaces the ranges to list. They are taken in this order."""
    to_list(index).delete()
    ranges = (Range(index=index, unlisted=len(ids), thread_ids=ids, due_at=Now()) for ids in batched(thread_ids, size))
    Range.objects.bulk_create(ranges, batch_size=100)


def is_backlog(index: SourceIndex) -> bool:
    """Tells whether there is enough to do for several processes."""
    return _due(index)[_BACKLOG_THREADS:].exists() or unlisted(index) > _BACKLOG_THREADS


def take(index: SourceIndex, size: int, max_readers: int, *, retry: bool) -> Range | None:
    """Takes a lease on the next range, or returns None if there is no work, or there are `max_readers` leases.

    A range that nobody holds comes first. Otherwise up to `size` threads that are due become a new one. A range whose
    reading has failed is taken only with `retry`.
    """
    ranges = Range.objects.filter(index=index)
    wanted = ranges if retry else ranges.filter(failed=False)
    if not (wanted.filter(due_at__lte=Now()).exists() or _due(index).exists()):
        return None
    with transaction.atomic():
        index.lock()
        if count_held(ranges) >= max_readers:
            return None
        if taken := take_first(wanted):
            return taken
        # Whoever has locked a thread's row may be waiting for the index's lock.
        due = _due(index).order_by("examine_at", "-updated_at").select_for_update(skip_locked=True)
        if not (threads := list(due.values_list("pk", flat=True)[:size])):
            return None
        taken = Range.objects.create(index=index, due_at=Now() + LEASE)
        IndexedThread.objects.filter(pk__in=threads).update(examine_at=taken.stamp)
        return taken


def _due(index: SourceIndex) -> QuerySet[IndexedThread]:
    return IndexedThread.objects.filter(index=index, examine_at__range=(0, time.time()))
