"""Runs Celery beat as a thread of each worker. The tasks themselves keep two workers from doing the same work."""

import threading
from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import Celery
from celery.beat import ScheduleEntry, Scheduler, Service

from agentdebug.runs import dispatch

_NEVER = datetime.fromtimestamp(0, UTC)


class _OwnScheduler(Scheduler):
    """Schedules the tasks of this worker's queues, and gives them to this worker, even while the broker is down."""

    producer = None  # type: ignore[assignment]

    def __init__(self, queues: Collection[str], **options: Any) -> None:
        self._queues = {None, *queues}
        super().__init__(**options)

    def setup_schedule(self) -> None:
        for name, entry in self.app.conf.beat_schedule.items():
            if entry.get("options", {}).get("queue") in self._queues:
                self.add(name=name, **entry, last_run_at=_NEVER)

    def apply_async(self, entry: ScheduleEntry, *_: Any, **__: Any) -> None:
        dispatch.send(str(entry.task))


def start(app: Celery, queues: Collection[str]) -> None:
    service = Service(app, max_interval=1, scheduler_cls=partial(_OwnScheduler, queues))  # type: ignore[arg-type]
    threading.Thread(target=service.start, name="beat", daemon=True).start()
