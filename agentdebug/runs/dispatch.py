"""Lets a worker give itself a task: through the broker, or in a thread of its own while the broker is down."""

import logging
import socket
import threading
import time
import uuid
from typing import Any
from weakref import WeakSet

from celery import Task
from celery.utils import worker_direct
from django.db import close_old_connections, connection

from agentdebug.runs import broker

NODE_NAME = f"{uuid.uuid4().hex[:8]}@{socket.gethostname()}"
_ARRIVAL_SECONDS = 1  # a message that takes longer is lost, or this worker has not reconnected yet
_DISTRUST_SECONDS = 5
_IDLE_CONNECTIONS = 8
logger = logging.getLogger(__name__)

Call = tuple[str, tuple[Any, ...]]

draining = threading.Event()  # this process takes no new work
_lock = threading.Lock()
_sent_at: dict[Call, float] = {}
_running: set[Call] = set()
_last_errors: dict[str, type[Exception]] = {}
_connected: WeakSet[threading.Thread] = WeakSet()
_distrusted_until = 0.0


class WorkerTask(Task):  # type: ignore[type-arg]
    """This is the base class of every Celery task.

    A call does nothing while an equal call runs in this process. A failure that repeats is logged only once.
    """

    def __call__(self, *arguments: Any) -> None:
        call = self.name, arguments
        with _lock:
            _sent_at.pop(call, None)
            if call in _running or draining.is_set():
                return
            _running.add(call)
        try:
            close_old_connections()
            self.run(*arguments)
            _last_errors.pop(self.name, None)
        except Exception as error:
            if _last_errors.get(self.name) is not type(error):
                logger.error("%s failed, and will be tried again: %r", self.name, error)
            _last_errors[self.name] = type(error)
            connection.close()
        finally:
            _running.discard(call)
            _release_connection()


def _release_connection() -> None:
    """Closes this thread's database connection, unless the thread is one of the few that may keep theirs.

    The pool's threads never end, so after a burst of runs each would otherwise hold a connection.
    """
    with _lock:
        if len(_connected) < _IDLE_CONNECTIONS:
            _connected.add(threading.current_thread())
        keeps = threading.current_thread() in _connected
    if not keeps:
        connection.close()


def send(task: str, *arguments: str | int, at_once: bool = False) -> None:
    """Makes this worker run the task. Call it again while the task is due, in case the message is lost.

    With `at_once`, the task starts without going through the broker.
    """
    global _distrusted_until
    call, now = (task, arguments), time.monotonic()
    with _lock:
        for stale in [other for other, sent_at in _sent_at.items() if now - sent_at > _ARRIVAL_SECONDS]:
            del _sent_at[stale]
            _distrusted_until = now + _DISTRUST_SECONDS
        if call in _running or call in _sent_at or draining.is_set():
            return
        _sent_at[call] = now
    # In a thread, as the sweep and beat must not wait for a broker that hangs.
    threading.Thread(target=_deliver, args=[*call, at_once or now < _distrusted_until], name=task, daemon=True).start()


def _deliver(task: str, arguments: tuple[Any, ...], directly: bool) -> None:
    if directly or not broker.send(task, arguments, worker_direct(NODE_NAME), _DISTRUST_SECONDS):
        try:
            broker.app().tasks[task].apply(arguments)
        finally:
            connection.close()
