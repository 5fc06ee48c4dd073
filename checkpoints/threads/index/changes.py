"""Finds the threads that changed, by several means, each as often as its cost on the source allows."""

import time
from collections.abc import Callable
from typing import Any

from checkpoints.sources.base.protocols import Catalogue, Probe
from checkpoints.threads.models import IndexedThread, SourceIndex

_CENSUS_SHARE = 0.005
_BACKUP_PATIENCE = 4
_SCAN_SECONDS_A_THREAD = 1e-5


def changed_threads(index: SourceIndex, catalogue: Catalogue) -> set[str]:
    """Returns the threads that changed, and moves the index's marks.

    The caller saves the marks only after it has read those threads again.
    """
    pulse = catalogue.pulse()
    changed: set[str] = set()
    explained = False
    for probe in _probes(index, catalogue):
        last = index.marks.get(probe.name) or {"mark": None, "pulse": None, "at": 0, "costs": [], "found": False}
        # The least of the recent costs: a busy moment on our side says nothing about the source.
        wait = min(last["costs"], default=0) / probe.share * (_BACKUP_PATIENCE if probe.backup and explained else 1)
        if not (pulse and pulse == last["pulse"]) and time.time() >= last["at"] + wait:
            started = time.monotonic()
            found, mark = probe.run(last["mark"])
            costs = [] if last["mark"] is None else [*last["costs"][-2:], time.monotonic() - started]
            last = {"mark": mark, "pulse": pulse, "at": time.time(), "costs": costs, "found": bool(found)}
            index.marks[probe.name] = last
            changed |= found
        explained = last["found"]
    return changed


def start_watching(index: SourceIndex, catalogue: Catalogue) -> list[str]:
    """Returns the id of every thread. The probes that read whole tables then wait as if they had just run."""
    changed_threads(index, catalogue)
    thread_ids = catalogue.thread_ids()
    for probe in _probes(index, catalogue):
        index.marks[probe.name]["at"] += probe.thorough * len(thread_ids) * _SCAN_SECONDS_A_THREAD / probe.share
    return thread_ids


def _probes(index: SourceIndex, catalogue: Catalogue) -> list[Probe]:
    return [*catalogue.probes(), Probe("census", _CENSUS_SHARE, _census(index, catalogue), thorough=True)]


def _census(index: SourceIndex, catalogue: Catalogue) -> Callable[[Any], tuple[set[str], Any]]:
    """Returns a probe that compares row counts, which alone show deletions. Its first run is left to the build."""

    def run(mark: Any) -> tuple[set[str], Any]:
        if mark is None:
            return set(), True
        counted = catalogue.census()
        rows = IndexedThread.objects.filter(index=index).values_list("thread_id", "all_checkpoints", "all_writes")
        known = {thread_id: (checkpoints, writes) for thread_id, checkpoints, writes in rows}
        return {key for key in counted.keys() | known.keys() if counted.get(key) != known.get(key)}, True

    return run
