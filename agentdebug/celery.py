"""Celery only wakes workers. The database owns the work, so a lost message loses nothing."""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

from celery import Celery, Task
from django.conf import settings
from django.db import close_old_connections
from kombu import Connection
from kombu.exceptions import OperationalError
from redis import RedisError

QUEUES = ("index", "sandbox", "production")
_SHUN_SECONDS = 5
logger = logging.getLogger(__name__)


class DatabaseTask(Task):  # type: ignore[type-arg]
    def after_return(self, *_: Any, **__: Any) -> None:
        close_old_connections()


app = Celery("agentdebug", broker=settings.BROKER_URL, task_cls=DatabaseTask, fixups=[])
app.conf.update(
    # Celery would otherwise take any certificate. Options in the URL go before these.
    broker_use_ssl=settings.BROKER_URL.startswith("rediss:") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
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


class _Unadorned(logging.Filter):
    """A broker that has gone away is worth a line, not a traceback."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.exc_info = None
        return True


logging.getLogger("celery.worker.consumer.consumer").addFilter(_Unadorned())
_shunned_until = 0.0


def _with_broker(action: Callable[[Connection], Any]) -> bool:
    """A broker that is down or frozen delays one caller briefly, and is then left alone for a while."""
    global _shunned_until
    if time.monotonic() < _shunned_until:
        return False
    patience = {"socket_connect_timeout": 1, "socket_timeout": 1}
    with app.connection_for_write(transport_options={} if settings.EMBEDDED_WORKER else patience) as connection:
        try:
            connection.ensure_connection(max_retries=0)
            action(connection)
        except (OperationalError, OSError, RedisError) as error:
            if not _shunned_until:
                logger.warning("The broker does not answer. Workers find their work without it: %s", error)
            _shunned_until = time.monotonic() + _SHUN_SECONDS
            return False
    _shunned_until = 0
    return True


def wake(task: str, queue: str, argument: str | int) -> None:
    _with_broker(lambda connection: app.send_task(task, [argument], queue=queue, connection=connection))


def broker_answers() -> bool:
    return settings.EMBEDDED_WORKER or _with_broker(lambda connection: None)


def worker(queues: tuple[str, ...]) -> Any:
    return app.WorkController(pool_cls="threads", concurrency=2, queues=queues, without_heartbeat=True)


def start_listening(queues: tuple[str, ...]) -> None:
    threading.Thread(target=worker(queues).start, name="listening", daemon=True).start()
