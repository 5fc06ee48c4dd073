from datetime import timedelta

from celery import shared_task
from django.db.models.functions import Now

from agentdebug.runs import execution
from agentdebug.runs.models import ACTIVE, Run, Worker
from agentdebug.runs.queue import RUN_TASK
from agentdebug.runs.slots import slots
from agentdebug.runs.sweep import sweep

_KEEP_WORKERS, _KEEP_RUNS = timedelta(hours=1), timedelta(days=30)


@shared_task(name=RUN_TASK)
def run(run_id: int) -> None:
    """Claims a run and performs it. The claim is a conditional update, so a second message does nothing."""
    slots.perform(run_id)


@shared_task(name="agentdebug.sweep")
def sweep_runs() -> None:
    sweep()


@shared_task(name="agentdebug.end_orphans")
def end_orphans() -> None:
    execution.end_orphans()


@shared_task(name="agentdebug.forget_old_runs")
def forget_old_runs() -> None:
    Worker.objects.filter(seen_at__lt=Now() - _KEEP_WORKERS).delete()
    Run.objects.exclude(state__in=ACTIVE).filter(due_at__lt=Now() - _KEEP_RUNS).delete()
