"""The totals that the inbox and the lists show, kept so that no page has to count threads."""

import time
from collections.abc import Iterator
from itertools import islice

from django.db.models import Count, QuerySet

from checkpoints.threads.index import heads, ranges
from checkpoints.threads.models import IndexedThread, Sighting, SourceIndex

_AT_ONCE_THREADS = 25_000
_PAUSE_SECONDS_A_THREAD = 4e-5  # about a hundred times what counting it takes
_FEW_THREADS = 1000
_MAX_GRAPHS = 100


def update(index: SourceIndex, *, moved: bool) -> None:
    """Counts the totals again. That reads every row, so a large index puts it off for some seconds."""
    threads = IndexedThread.objects.filter(index=index)
    unexamined = threads.filter(examine_at__lte=heads.AFTERWARDS)
    last = index.marks.get("statuses") or {"next": 0, "owed": False}
    counts = {name: figure for name, figure in index.counts.items() if name != "reading"}
    # Other workers may have done the last of the work. Nobody should wait to hear that it is complete.
    complete = "statuses" not in counts or "reading" in index.counts or counts["unexamined"] > _FEW_THREADS
    complete = complete and not ranges.unlisted(index) and not unexamined.exists()
    owed = moved or last["owed"] or "statuses" not in counts or counts["unexamined"] > 0
    if complete or (owed and time.time() >= last["next"]):
        counts["statuses"] = dict(threads.values_list("status").annotate(threads=Count("*")))
        counts["unexamined"] = unexamined.count()
        troubled = Sighting.objects.filter(group__index=index, group__severity="problem")
        counts["troubled"] = troubled.values("thread").distinct().count()
        index.graphs = list(islice(_graphs(threads), _MAX_GRAPHS))
        total = sum(counts["statuses"].values())
        pause = total * _PAUSE_SECONDS_A_THREAD
        index.marks["statuses"] = {"next": time.time() + pause if total > _AT_ONCE_THREADS else 0, "owed": False}
    else:
        index.marks["statuses"] = {**last, "owed": owed}
        if "reading" in index.counts or counts["unexamined"] <= _FEW_THREADS:
            counts["unexamined"] = unexamined.count()
    counts["unknown"] = sum(map(len, index.marks.get("ledger", {}).get("unknown", {}).values()))
    if left := ranges.unlisted(index):
        counts["reading"] = [index.marks["listing"] - left, index.marks["listing"]]
    if counts != index.counts or owed:
        index.counts = counts
        SourceIndex.objects.filter(pk=index.pk).update(counts=counts, graphs=index.graphs)


def update_now(index: SourceIndex) -> None:
    index.marks.pop("statuses", None)
    update(index, moved=True)


def _graphs(threads: QuerySet[IndexedThread]) -> Iterator[str]:
    """Yields the names of the graphs by stepping from one to the next, because DISTINCT would read every row."""
    names, name = threads.order_by("graph").values_list("graph", flat=True), ""
    while name := names.filter(graph__gt=name).first() or "":
        yield name
