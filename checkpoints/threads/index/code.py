"""Checks indexed threads against today's code: unfinished ones in the background, any other when it is opened."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from django.conf import settings
from django.db.models import F
from django.db.models.functions import Now

from agentdebug.core import encryption
from agentdebug.core.errors import Conflict, Problem
from agentdebug.core.fields import key_of
from agentdebug.launcher.projects import load_project
from agentdebug.runs.leases import Claim
from agentdebug.runs.models import Worker
from agentdebug.runs.queue import enqueue, others_wait
from agentdebug.runs.worker import CONCURRENCY, SILENT_AFTER
from checkpoints.sources.stores import Store
from checkpoints.threads import examination
from checkpoints.threads.index import heads
from checkpoints.threads.index.contents import save
from checkpoints.threads.models import IndexedThread, SourceIndex, ThreadStatus
from checkpoints.threads.registry import store_named

_THREADS_A_RUN = 500
_PAUSE_SECONDS = 30  # each check starts the agent's interpreter
_BACKLOG_PAUSE_SECONDS = 1
_LANES_A_WORKER = 2  # one reads its next thread while the other's is checked
_LINGER_SECONDS, _LOOK_SECONDS = 1.5, 0.5
_AGAIN_SECONDS = 5  # a running thread is due again with each step


def ask_if_due(store: Store, index: SourceIndex) -> None:
    last = index.marks.get("code") or {"next": 0, "stamp": ""}
    if time.time() < last["next"]:
        return
    stamp = _stamp(store)
    index.marks["code"] = {"next": time.time() + _PAUSE_SECONDS, "stamp": stamp}
    threads = IndexedThread.objects.filter(index=index)
    if stamp != last["stamp"]:
        threads.filter(code_report__isnull=False).update(code_report=None, examine_at=heads.AT_ONCE)
        threads.exclude(status=ThreadStatus.DONE).update(code_due=True)
    if stamp and threads.filter(code_due=True).exists():
        ask(store, index.pk)
        if _is_backlog(index.pk):
            index.marks["code"]["next"] = time.time() + _BACKLOG_PAUSE_SECONDS


def _stamp(store: Store) -> str:
    """Returns a key that changes with each deploy. It is empty if there is no code to check against."""
    if not can_check(store):
        return ""
    project = load_project(store.config)
    options = store.config.graph, store.config.invariants, store.config.sandbox
    return key_of(str(project), str(options), str(project.changed_at()))


def can_check(store: Store) -> bool:
    try:
        return not store.capabilities.fork and bool(load_project(store.config))
    except Problem:
        return False


def ask(store: Store, index_id: int, thread: IndexedThread | None = None) -> None:
    if thread and not thread.code_due:
        thread.code_due = True
        save([thread], "code_due")
    lanes = min(store.config.max_readers, _lanes_for_workers()) if _is_backlog(index_id) else 1
    for lane in range(lanes):
        subject, lock = f"{store.name}/{lane}/{lanes}", key_of("examine", str(index_id), str(lane))
        with suppress(Conflict):
            enqueue("examine", subject, lock, "It is being checked already.", store.name)


def _is_backlog(index_id: int) -> bool:
    return IndexedThread.objects.filter(index=index_id, code_due=True)[_THREADS_A_RUN:].exists()


def _lanes_for_workers() -> int:
    if settings.EMBEDDED_WORKER:
        return min(os.cpu_count() or 1, CONCURRENCY // 2)  # forks need places too
    alive = Worker.objects.filter(queues__contains="sandbox", draining=False, seen_at__gt=Now() - SILENT_AFTER)
    return max(1, _LANES_A_WORKER * alive.count())


def perform(subject: str, claim: Claim) -> None:
    """Checks one lane of the threads that are due. The subject `shop/1/4` is the second of four lanes of `shop`."""
    name, *lane = subject.split("/")
    store = store_named(name)
    taken: dict[str, IndexedThread] = {}

    def ids() -> Iterator[str]:
        for thread in islice(_due(store, claim, *map(int, lane)), _THREADS_A_RUN):
            taken[thread.thread_id] = thread
            yield thread.thread_id

    def keep(thread_id: str, report: examination.CodeReport) -> None:
        thread = taken[thread_id]
        thread.code_due, thread.examine_at = False, heads.AT_ONCE
        report = {"head_id": thread.head_id, **report}
        thread.code_report = encryption.encrypted(report) if report.get("encrypted") else report
        save([thread], "code_due", "code_report", "examine_at")

    examination.against_code(store, ids(), keep, claim)


def _due(store: Store, claim: Claim, lane: int = 0, lanes: int = 1) -> Iterator[IndexedThread]:
    """Yields the threads to check, and lingers for more.

    Importing the agent is most of a check's cost, so the agent stays loaded while people keep opening threads.
    """
    due = IndexedThread.objects.filter(index=heads.index_of(store), code_due=True).order_by("-updated_at")
    due = due.alias(lane=F("pk") % lanes).filter(lane=lane)
    stamp, checked_at, idle_since = _stamp(store), dict[int, float](), 0.0
    while True:
        recent = [pk for pk, at in checked_at.items() if time.monotonic() < at + _AGAIN_SECONDS]
        if threads := list(due.exclude(pk__in=recent)[:_THREADS_A_RUN]):
            if checked_at and _stamp(store) != stamp:
                return
            yield from threads
            idle_since = time.monotonic()
            checked_at |= {thread.pk: idle_since for thread in threads}
        if time.monotonic() > idle_since + _LINGER_SECONDS or others_wait(claim) or claim.lost.wait(_LOOK_SECONDS):
            return
