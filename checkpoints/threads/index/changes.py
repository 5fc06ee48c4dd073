"""Finds the threads that changed, by several means, each as often as its cost on the source allows."""

import time
from collections.abc import Callable
from typing import Any

from checkpoints.sources.source import Catalogue, Probe
from checkpoints.threads.models import IndexedThread, SourceIndex

_CENSUS_SHARE = 0.005


def changed_threads(index: SourceIndex, catalogue: Catalogue) -> set[str]:
    """Moves the index's marks. They are saved only once the threads have been read again."""
    pulse = catalogue.pulse()
    changed: set[str] = set()
    for probe in [*catalogue.probes(), Probe("census", _CENSUS_SHARE, _census(index, catalogue))]:
        last = index.marks.get(probe.name) or {"mark": None, "pulse": None, "next": 0, "costs": []}
        if (pulse and pulse == last["pulse"]) or time.time() < last["next"]:
            continue
        started = time.monotonic()
        found, mark = probe.run(last["mark"])
        # The least of the recent costs: a busy moment on our side says nothing about the source.
        costs = [*last["costs"][-4:], time.monotonic() - started]
        index.marks[probe.name] = {
            "mark": mark,
            "pulse": pulse,
            "next": time.time() + min(costs) / probe.share,
            "costs": costs,
        }
        changed |= found
    return changed


def _census(index: SourceIndex, catalogue: Catalogue) -> Callable[[Any], tuple[set[str], Any]]:
    """Row counts alone show deletions. The first census is left to the first build."""

    def run(mark: Any) -> tuple[set[str], Any]:
        if mark is None:
            return set(), True
        counted = catalogue.census()
        rows = IndexedThread.objects.filter(index=index).values_list("thread_id", "all_checkpoints", "all_writes")
        known = {thread_id: (checkpoints, writes) for thread_id, checkpoints, writes in rows}
        return {key for key in counted.keys() | known.keys() if counted.get(key) != known.get(key)}, True

    return run
