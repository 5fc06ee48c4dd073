"""Collects, on the index workers, the figures that need a record of the past or a read of the source."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from django.db.models import Exists, OuterRef, Q

from agentdebug.core.errors import Problem
from agentdebug.core.fields import key_of
from agentdebug.health.models import Failure, Sample, Survey
from agentdebug.masking import mask_text
from agentdebug.runs.leases import Lease
from checkpoints.doctor.case import Entry
from checkpoints.sources import sizes
from checkpoints.sources.stores import Store
from checkpoints.threads import inbox
from checkpoints.threads.models import IndexedThread, SourceIndex
from checkpoints.threads.registry import store_named
from ledger import operations

SAMPLE_SECONDS = 300
DAY = 86_400
OUTCOME_DAYS = 30
_SIZE_SECONDS = 30
_ALL_SAMPLES_DAYS, _HOURLY_SAMPLES_DAYS = 2, 90
_MAX_OPEN = 5_000


def open_calls(index: SourceIndex) -> list[Entry]:
    """Returns the unknown operations and held calls, as the index last saw them."""
    by_thread = index.marks.get("ledger", {}).get("unknown", {})
    return [Entry(*fields) for entries in by_thread.values() for fields in entries]


def survey(store: Store, index: SourceIndex) -> None:
    _follow_failures(index)
    known = Survey.objects.get_or_create(index=index)[0]
    if not index.error:
        with suppress(Problem):  # the index counts and shows what cannot be read
            _date_open_calls(store, index, known)
        with suppress(Problem):
            if time.time() > known.sized_at + _SIZE_SECONDS and not sizes.why_unmeasured(store):
                known.bytes, known.sized_at = sizes.total_bytes(store), time.time()
        known.save(update_fields=["open_since", "bytes", "sized_at"])
        _sample(index, known.bytes)


def _follow_failures(index: SourceIndex) -> None:
    """Records new failures, and the outcomes of earlier ones. A thread that is pending has no outcome yet."""
    unended = Failure.objects.filter(index=index, outcome="")
    its = IndexedThread.objects.filter(pk=OuterRef("thread_id"))
    failed = IndexedThread.objects.filter(index=index, status="failed")
    still = Exists(failed.filter(pk=OuterRef("thread_id"), head_id=OuterRef("head_id")))
    if unended.filter(~still).exists():
        for outcome, condition in (
            ("recovered", Exists(its.filter(status__in=("done", "interrupted")))),
            ("failed_again", Exists(its.filter(status="failed").exclude(head_id=OuterRef("head_id")))),
            ("deleted", ~Exists(its)),
        ):
            unended.filter(condition).update(outcome=outcome, ended_at=time.time())
    new = failed.filter(~Exists(unended.filter(thread_id=OuterRef("pk")))).values_list("pk", "head_id", "node")
    rows = [Failure(index=index, thread_id=pk, head_id=head_id, node=node) for pk, head_id, node in new]
    Failure.objects.bulk_create(rows, batch_size=500, ignore_conflicts=True)


def _date_open_calls(store: Store, index: SourceIndex, known: Survey) -> None:
    wanted = {entry.id for entry in open_calls(index)}
    if wanted - known.open_since.keys():
        unsettled = operations.search(store.config, "unsettled", "", 0, _MAX_OPEN) or []
        known.open_since |= {operation.id: operation.created_at for operation in unsettled}
        known.open_since |= {hold.id: hold.created_at for hold in operations.open_holds(store.config)}
    known.open_since = {id_: since for id_, since in known.open_since.items() if id_ in wanted}


def _sample(index: SourceIndex, stored_bytes: int | None) -> None:
    now, samples = int(time.time()), Sample.objects.filter(index=index)
    at = now - now % SAMPLE_SECONDS
    if samples.filter(at=at).exists():
        return
    hourly = not samples.filter(at__gte=now - now % 3600).exists()
    sample = Sample(index=index, at=at, hourly=hourly, statuses=index.counts["statuses"], bytes=stored_bytes)
    Sample.objects.bulk_create([sample], ignore_conflicts=True)
    if hourly:
        old = Q(at__lt=now - _ALL_SAMPLES_DAYS * DAY, hourly=False) | Q(at__lt=now - _HOURLY_SAMPLES_DAYS * DAY)
        samples.filter(old).delete()
        Failure.objects.filter(index=index, ended_at__lt=now - OUTCOME_DAYS * DAY).delete()


def scan(store: Store, index: SourceIndex) -> None:
    if index.error or sizes.why_unmeasured(store):
        return
    row = Survey.objects.filter(index=index)
    try:
        found = sizes.largest(store)
    except Problem as problem:
        row.update(scan_error=str(problem))
        return
    threads = [[key_of(thread_id), size] for thread_id, size in found.threads]
    channels = [[mask_text(name), size] for name, size in found.channels]
    row.update(threads=threads, channels=channels, scanned_at=time.time(), scan_error="")


@dataclass(frozen=True)
class _Round:
    """Repeats some work on each indexed source, on one worker at a time. Slower work is repeated less often."""

    work: Callable[[Store, SourceIndex], None]
    due: str  # the field of Survey that says when
    share: float  # of the time that it may take
    least_seconds: float
    most_seconds: float

    def visit_sources(self) -> None:
        for standing in inbox.standings():
            if "statuses" in standing.index.counts:
                Survey.objects.get_or_create(index=standing.index)
                self._visit(store_named(standing.name), standing.index)

    def _visit(self, store: Store, index: SourceIndex) -> None:
        lease, began = Lease(Survey.objects.filter(index=index), self.due), time.monotonic()
        if lease.is_due() and lease.take():  # in SQLite, even an update of no rows waits for the other writers
            try:
                with lease.kept():
                    self.work(store, index)
            finally:
                pause = (time.monotonic() - began) / self.share
                lease.release(min(max(self.least_seconds, pause), self.most_seconds))


SURVEYS = _Round(survey, "due_at", 0.02, 2, 15)
SCANS = _Round(scan, "scan_due_at", 0.002, 60, DAY / 2)
