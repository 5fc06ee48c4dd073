"""Sends Celery messages. The database owns the work, so a message that cannot be sent loses nothing."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from celery import Celery
from django.conf import settings
from django.utils.module_loading import import_string
from kombu import Connection
from kombu.exceptions import OperationalError
from redis import RedisError

_PAUSE_SECONDS = 5
_WAIT_SECONDS = 0.5  # for another thread that is using the connection
_PATIENCE = {"socket_connect_timeout": 1, "socket_timeout": 1}
logger = logging.getLogger(__name__)

_lock = threading.Lock()
_paused_until = 0.0


def app() -> Celery:
    found: Celery = import_string(settings.CELERY_APP)
    return found


@cache
def _connection() -> Connection:
    return app().connection_for_write(transport_options={} if settings.EMBEDDED_WORKER else _PATIENCE)


def _try(action: Callable[[Connection], Any]) -> bool:
    """Calls `action` with the broker's connection, and returns whether that worked.

    After a failure the broker is left alone for a while, so that a frozen broker delays only one caller.
    """
    global _paused_until
    if time.monotonic() < _paused_until or not _lock.acquire(timeout=_WAIT_SECONDS):
        return False
    try:
        action(_connection().ensure_connection(max_retries=0))
        _paused_until = 0
    except (OperationalError, OSError, RedisError) as error:
        if not _paused_until:
            logger.warning("The broker does not answer. Workers find their work without it: %s", error)
        _paused_until = time.monotonic() + _PAUSE_SECONDS
        _connection().collect()
        _connection.cache_clear()
    finally:
        _lock.release()
    return not _paused_until


def send(task: str, arguments: Sequence[str | int], queue: Any, expires: float) -> bool:
    """Sends a task's message. Returns False if the broker did not take it."""
    return _try(
        lambda connection: app().send_task(task, arguments, queue=queue, expires=expires, connection=connection)
    )


def answers() -> bool:
    return settings.EMBEDDED_WORKER or _try(lambda connection: connection.default_channel.client.ping())  # type: ignore[attr-defined]
