"""Celery only wakes workers. The database owns the work, so a lost message loses nothing."""

import logging
import threading
from typing import Any

from celery import Celery, Task
from django.conf import settings
from django.db import close_old_connections
from kombu.exceptions import OperationalError

QUEUES = ("index", "sandbox", "production")
logger = logging.getLogger(__name__)


class DatabaseTask(Task):  # type: ignore[type-arg]
    def after_return(self, *_: Any, **__: Any) -> None:
        close_old_connections()


app = Celery("agentdebug", broker=settings.BROKER_URL, task_cls=DatabaseTask, fixups=[])
app.conf.update(
    task_ignore_result=True,
    task_publish_retry=False,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    broker_transport_options={"polling_interval": 0.05} if settings.EMBEDDED_WORKER else {"socket_connect_timeout": 2},
    worker_enable_remote_control=False,
    worker_hijack_root_logger=False,
    worker_prefetch_multiplier=1,
)
app.set_default()  # or other threads would send to an app that nobody listens to


def wake(task: str, queue: str, argument: str | int) -> None:
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            app.send_task(task, [argument], queue=queue, connection=connection)
    except (OperationalError, OSError) as error:
        logger.warning("The broker did not take a message; it will be sent again: %s", error)


def worker(queues: tuple[str, ...]) -> Any:
    """Threads are enough: the agent's code runs in processes of its own."""
    return app.WorkController(pool_cls="threads", concurrency=8, queues=queues, without_heartbeat=True)


def start_embedded_worker() -> None:
    threading.Thread(target=worker(QUEUES).start, name="worker", daemon=True).start()
