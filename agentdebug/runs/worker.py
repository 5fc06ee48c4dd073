"""Starts and drains a worker: Celery's consumer and pool, beat, the sweep, and the row that says it is alive."""

import logging
import os
import socket
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import cache

from celery.concurrency.thread import TaskPool
from celery.worker import WorkController
from django.conf import settings
from django.db import connection
from django.db.models.functions import Now
from kombu.asynchronous import set_event_loop

from agentdebug.runs import beat, broker, dispatch
from agentdebug.runs.leases import OUTAGES
from agentdebug.runs.models import QUEUES, Worker
from agentdebug.runs.slots import slots

CONCURRENCY = 8  # runs at a time, of each queue
SILENT_AFTER = timedelta(seconds=10)
_OTHER_TASKS = 16  # threads for indexes and housekeeping
_SWEEP_SECONDS = 0.25
_REPORT_SECONDS = 2
_HAND_BACK_SECONDS = 3
_RESTART_SECONDS = 2
logger = logging.getLogger(__name__)
_starting = threading.Lock()


class WorkerProcess:
    """Runs the threads that make this process a worker. A process has at most one instance."""

    def __init__(self, queues: Sequence[str] = QUEUES, concurrency: int = CONCURRENCY) -> None:
        slots.queues, slots.limit = tuple(queues), concurrency
        self._id = uuid.uuid4()
        self._stopped = threading.Event()
        self._reporter = threading.Thread(target=self._report_until_stopped, name="report", daemon=True)

    def start(self) -> None:
        threading.Thread(target=_consume_until_draining, args=[_consumer()], name="celery", daemon=True).start()
        threading.Thread(target=self._sweep_until_draining, name="sweep", daemon=True).start()
        self._reporter.start()
        beat.start(broker.app(), slots.queues)

    def drain(self, seconds: float) -> None:
        """Stops taking runs, and waits for those under way. After `seconds`, the rest are stopped and handed back."""
        dispatch.draining.set()
        slots.wait_until_empty(seconds)
        slots.stop_all()
        slots.wait_until_empty(_HAND_BACK_SECONDS)
        self._stopped.set()
        self._reporter.join(_HAND_BACK_SECONDS)

    def _sweep_until_draining(self) -> None:
        """Sweeps for runs in a thread of its own, so that the sweep goes on even if the whole pool is stuck."""
        sweep = broker.app().tasks["agentdebug.sweep"]
        while not dispatch.draining.is_set():
            slots.freed.clear()
            sweep()
            slots.freed.wait(_SWEEP_SECONDS)

    def _report_until_stopped(self) -> None:
        while True:
            try:
                self._report()
            except Exception as error:
                if not isinstance(error, OUTAGES):
                    logger.exception("The worker could not say that it is alive.")
                connection.close()
            if self._stopped.wait(_REPORT_SECONDS):
                break
        with suppress(*OUTAGES):
            Worker.objects.filter(pk=self._id).delete()

    def _report(self) -> None:
        now = {"running": len(slots), "draining": dispatch.draining.is_set(), "broker_up": broker.answers()}
        if not Worker.objects.filter(pk=self._id).update(seen_at=Now(), **now):
            name = f"{socket.gethostname()}:{os.getpid()}"
            Worker.objects.create(pk=self._id, name=name, queues=",".join(slots.queues), seen_at=Now(), **now)


class _Pool(TaskPool):
    """Celery's pool of threads, which lets its tasks go on when it stops. The next consumer need not wait for them."""

    executor: ThreadPoolExecutor

    def on_stop(self) -> None:
        self.executor.shutdown(wait=False)


def _consumer() -> WorkController:
    # Threads, as the warm interpreters belong to the process, and the agent's code runs in a child anyway.
    return broker.app().WorkController(
        hostname=dispatch.NODE_NAME,
        pool_cls=_Pool,
        concurrency=2 * slots.limit * len(slots.queues) + _OTHER_TASKS,
        queues=slots.queues,
        without_gossip=True,
        without_mingle=True,
    )


def _consume_until_draining(consumer: WorkController) -> None:
    """Replaces a consumer that has crashed. Celery leaves that to whatever starts the process, which runs on here."""
    while True:
        consumer.start()
        if dispatch.draining.wait(_RESTART_SECONDS):
            return
        logger.warning("Celery's consumer has stopped, and is started again.")
        set_event_loop(None)  # the old one is closed
        consumer = _consumer()


def embedded_worker() -> WorkerProcess | None:
    """Returns the worker in the dashboard's own process, and starts it the first time. With a broker there is none."""
    with _starting:
        return _started_worker() if settings.EMBEDDED_WORKER else None


@cache
def _started_worker() -> WorkerProcess:
    worker = WorkerProcess()
    worker.start()
    return worker
