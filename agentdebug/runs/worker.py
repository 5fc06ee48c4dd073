"""A worker: it takes the runs of its queues from the database, says that it is alive, and drains when told to stop."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from django.db import close_old_connections, connection
from django.db.models.functions import Now

from agentdebug import celery
from agentdebug.runs import clock, leases, sources
from agentdebug.runs.leases import Claim
from agentdebug.runs.models import ACTIVE, Run, Worker

CONCURRENCY = 8  # runs at a time, of each queue
SILENT_AFTER = timedelta(seconds=10)
_LOOK_SECONDS = 0.25
_REPORT_SECONDS = 2
_YIELD_SECONDS = 0.03  # for each run in hand, so that idler workers get there first
_HAND_BACK_SECONDS = 3
_KEEP_WORKERS, _KEEP_RUNS = timedelta(hours=1), timedelta(days=30)


class Working:
    def __init__(self, queues: Sequence[str] = celery.QUEUES, concurrency: int = CONCURRENCY) -> None:
        self._queues, self._concurrency = tuple(queues), concurrency
        self._id = uuid.uuid4()
        self._in_hand: dict[threading.Thread, tuple[str, Claim]] = {}
        self._stopped = threading.Event()
        self._taking = threading.Thread(target=self._take_until_stopping, name="taking", daemon=True)
        self._reporting = threading.Thread(target=self._report_until_stopped, name="reporting", daemon=True)

    def start(self) -> None:
        celery.app.finalize()  # binding its tasks is not safe among threads
        self._taking.start()
        self._reporting.start()
        clock.start_clock(self._queues)
        celery.start_listening(self._queues)

    def drain(self, seconds: float) -> None:
        """Takes nothing new and waits for what is in hand. What outlasts the wait is stopped and handed back."""
        deadline = time.monotonic() + seconds
        clock.stopping.set()
        leases.nudged.set()
        self._taking.join(_HAND_BACK_SECONDS)
        self._join(deadline)
        for _, claim in list(self._in_hand.values()):
            claim.lost.set()
        self._join(time.monotonic() + _HAND_BACK_SECONDS)
        self._stopped.set()
        self._reporting.join(_HAND_BACK_SECONDS)

    def _join(self, deadline: float) -> None:
        for thread in list(self._in_hand):
            thread.join(max(0, deadline - time.monotonic()))

    def _take_until_stopping(self) -> None:
        """The broker's messages only cut the wait short, so nothing is lost with them."""
        duty = clock.Duty(self._take_runs)
        while not clock.stopping.is_set():
            leases.nudged.clear()
            duty.attempt()
            close_old_connections()
            leases.nudged.wait(_LOOK_SECONDS)

    def _take_runs(self) -> None:
        leases.reap()
        while not clock.stopping.is_set() and (taken := list(filter(None, map(self._take_one, self._queues)))):
            if all(claim.run.lapses == 1 for claim in taken):
                time.sleep(min(_YIELD_SECONDS * len(self._in_hand), _LOOK_SECONDS))
            leases.reap()

    def _take_one(self, queue: str) -> Claim | None:
        busy = sum(its_queue == queue for its_queue, _ in list(self._in_hand.values()))
        if busy >= 2 * self._concurrency:
            return None
        due = Run.objects.filter(state="queued", due_at__lte=Now(), kind__in=leases.kinds_of(queue))
        due = due.filter(needs__in=sources.available())
        if busy >= self._concurrency:  # a dead worker's run does not wait for a free place
            due = due.filter(lapses__gt=0)
        for run_id in due.order_by("-lapses", "pk").values_list("pk", flat=True)[:CONCURRENCY]:
            if claim := leases.take(run_id):
                thread = threading.Thread(target=self._perform, args=[claim], name=f"run {run_id}", daemon=True)
                self._in_hand[thread] = queue, claim
                thread.start()
                return claim
        return None

    def _perform(self, claim: Claim) -> None:
        try:
            leases.perform(claim)
        finally:
            connection.close()
            del self._in_hand[threading.current_thread()]
            leases.nudged.set()

    def _report_until_stopped(self) -> None:
        duty = clock.Duty(self._report)
        duty.attempt()
        while not self._stopped.wait(_REPORT_SECONDS):
            duty.attempt()
        with suppress(*leases.OUTAGES):
            Worker.objects.filter(pk=self._id).delete()

    def _report(self) -> None:
        now = {"running": len(self._in_hand), "draining": clock.stopping.is_set(), "broker_up": celery.broker_answers()}
        if not Worker.objects.filter(pk=self._id).update(seen_at=Now(), **now):
            name = f"{socket.gethostname()}:{os.getpid()}"
            Worker.objects.create(pk=self._id, name=name, queues=",".join(self._queues), seen_at=Now(), **now)


def _forget_old() -> None:
    Worker.objects.filter(seen_at__lt=Now() - _KEEP_WORKERS).delete()
    Run.objects.exclude(state__in=ACTIVE).filter(due_at__lt=Now() - _KEEP_RUNS).delete()
    connection.close()


clock.every(600, _forget_old)
clock.every(60, leases.end_orphans)
