"""Computes the figures of agentdebug's own parts: the workers, the queues and the alerts."""

from datetime import timedelta
from typing import Any

from django.db.models import Case, Count, Min, Q, QuerySet, When
from django.db.models.functions import Now
from django.utils import timezone

from agentdebug import config
from agentdebug.health.models import Alert
from agentdebug.health.source_stats import Figures
from agentdebug.runs import kinds
from agentdebug.runs.models import ACTIVE, QUEUES, Run, Worker
from agentdebug.runs.worker import SILENT_AFTER

_LISTED = 10
_FAILED_TODAY = Q(state="failed", due_at__gte=Now() - timedelta(days=1))


def workload() -> Figures:
    workers = [_worker(worker) for worker in Worker.objects.annotate(now=Now()).order_by("started_at")]
    retrying = Run.objects.filter(state="queued").exclude(error="").order_by("pk")[:_LISTED]
    failed = Run.objects.filter(_FAILED_TODAY).order_by("-due_at")[:_LISTED]
    runs = _runs_by_state()

    def queue(name: str) -> Figures:
        its = [(state, count, first) for kind, state, count, first in runs if kind in kinds.of_queue(name)]
        waits = [(timezone.now() - first).total_seconds() for state, _, first in its if state == "queued"]
        return {
            "name": name,
            "workers": sum(name in worker["queues"] and worker["state"] == "serving" for worker in workers),
            **{wanted: sum(count for state, count, _ in its if state == wanted) for wanted in (*ACTIVE, "failed")},
            "longest_wait_seconds": max([0, *waits]),
        }

    return {
        "workers": workers,
        "queues": [queue(name) for name in QUEUES],
        "troubled_runs": [
            {"kind": run.kind, "subject": run.subject, "state": run.state, "tries": run.epoch, "error": run.error}
            for run in (*retrying, *failed)
        ],
        "alerts": _alerts(),
    }


def _runs_by_state() -> QuerySet[Run, Any]:
    runs = Run.objects.filter(Q(state__in=ACTIVE) | _FAILED_TODAY)
    since = Case(When(epoch__gt=0, error="", then="due_at"), default="created_at")  # a batch hands itself back to wait
    return runs.values_list("kind", "state").annotate(Count("pk"), since=Min(since))


def _worker(worker: Worker) -> Figures:
    silent = worker.now - worker.seen_at > SILENT_AFTER  # type: ignore[attr-defined]
    return {
        "state": "lost" if silent else "draining" if worker.draining else "serving",
        "queues": worker.queues.split(","),
        **{name: getattr(worker, name) for name in ("name", "running", "broker_up", "started_at", "seen_at")},
    }


def _alerts() -> Figures:
    counts = dict(Alert.objects.values_list("state").annotate(Count("pk")))
    errors = Alert.objects.filter(state="waiting").exclude(error="").order_by("-due_at").values_list("error", flat=True)
    return {
        "configured": bool(config.config().alerts.url),
        **{state: counts.get(state, 0) for state in ("waiting", "delivered", "dropped")},
        "error": errors.first(),
    }
