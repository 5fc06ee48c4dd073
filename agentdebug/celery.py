"""The Celery app, with beat's schedule. Each Django app has its tasks in a `tasks.py`."""

import logging
import os
import ssl
from typing import Any

from celery import Celery
from django.conf import settings
from kombu.exceptions import OperationalError
from redis import RedisError

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "agentdebug.settings")

# Celery's Django fixup would put the working directory on sys.path, where a user's ledger.py could hide our app.
app = Celery("agentdebug", broker=settings.BROKER_URL, task_cls="agentdebug.runs.dispatch:WorkerTask", fixups=[])
app.autodiscover_tasks([*settings.INSTALLED_APPS, "agentdebug.launcher"])
app.set_default()  # or other threads would send to an app that nobody listens to


def _every(seconds: float, task: str, queue: str | None = None) -> tuple[str, dict[str, Any]]:
    """Each worker of that queue runs the task. Without a queue, every worker does."""
    return task, {"task": f"agentdebug.{task}", "schedule": seconds, "options": {"queue": queue}}


# The database owns the work, so Redis need not keep a message until it is acknowledged. kombu would try to hand such a
# message back on a connection that it has closed, and crash.
_REDIS_OPTIONS = {"socket_connect_timeout": 2, "socket_keepalive": True, "ack_emulation": False}
_SCHEDULE = [
    _every(0.5, "find_due_indexes", "index"),
    _every(1, "announce", "index"),
    _every(1, "survey_sources", "index"),
    _every(2, "scan_sizes", "index"),
    _every(10, "watch_repairs", "index"),
    _every(10, "expire_proposals", "index"),
    _every(5, "run_standing_policies", "production"),
    _every(15, "spread_quarantines", "production"),
    _every(60, "delete_expired_forks"),
    _every(60, "end_orphans"),
    _every(60, "close_idle_interpreters"),
    _every(600, "forget_old_runs"),
]
if not settings.EMBEDDED_WORKER:  # alone, there is no other worker to help, or to take over from
    _SCHEDULE += [_every(5, "warm_sandboxes", "sandbox"), _every(5, "warm_production", "production")]
    _SCHEDULE += [_every(1, "help_with_plans", "index")]

app.conf.update(
    beat_schedule=dict(_SCHEDULE),
    broker_channel_error_retry=True,  # such as READONLY, at a failover of Redis
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    broker_transport_options={"polling_interval": 0.05} if settings.EMBEDDED_WORKER else _REDIS_OPTIONS,
    # Celery would otherwise take any certificate. Options in the URL go before these.
    broker_use_ssl=settings.BROKER_URL.startswith("rediss:") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
    task_ignore_result=True,
    task_publish_retry=False,
    worker_direct=True,  # the queue on which a worker sends to itself
    worker_enable_remote_control=not settings.EMBEDDED_WORKER,
    worker_hijack_root_logger=False,
    worker_prefetch_multiplier=0,  # no message waits: one that finds no free place is dropped, and sent again later
)


class _WithoutTraceback(logging.Filter):
    """A broker that has gone away is worth a line, not a traceback."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(record.exc_info[1], RedisError | OperationalError | OSError):
            record.exc_info = None
        return True


for _name in ("consumer.consumer", "request", "pidbox"):
    logging.getLogger(f"celery.worker.{_name}").addFilter(_WithoutTraceback())
