"""This app's kinds of run, and its periodic tasks."""

from celery import shared_task

from agentdebug.runs.kinds import Kind
from checkpoints.production import upkeep
from checkpoints.production.batches import execution as batch_execution
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.batches import preparation as batch_preparation
from checkpoints.production.models import Repair, Resume
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import rehearsals
from checkpoints.production.resumes import execution
from checkpoints.production.resumes import lifecycle as resumes
from checkpoints.production.retention import execution as prune_execution
from checkpoints.production.retention import lifecycle as prunes
from checkpoints.production.retention import parts

RUN_KINDS = {
    "stage": Kind("sandbox", rehearsals.rehearse, repairs.give_up, Repair),
    "apply": Kind("production", repairs.apply, repairs.give_up),
    "check": Kind("sandbox", resumes.check, execution.give_up, Resume),
    "resume": Kind("production", execution.perform, execution.give_up, Resume),
    # A batch only hands out work, so it needs neither the agent's code to run nor any credentials.
    "prepare-batch": Kind("index", batch_preparation.prepare, batches.give_up),
    "run-batch": Kind("index", batch_execution.perform, batches.give_up),
    "quarantine": Kind("production", quarantines.tell_source, quarantines.give_up),
    "fence": Kind("production", quarantines.apply_fence_change, quarantines.give_up_fence_change),
    "plan-prune": Kind("index", prunes.make_plan, prunes.give_up),
    "prune": Kind("production", prune_execution.perform, prunes.give_up),
}


@shared_task(name="agentdebug.watch_repairs")
def watch_repairs() -> None:
    repairs.watch_recent()
    upkeep.end_all_out_of_date()


@shared_task(name="agentdebug.run_standing_policies")
def run_standing_policies() -> None:
    prunes.run_standing_policies()


@shared_task(name="agentdebug.help_with_plans")
def help_with_plans() -> None:
    parts.help_with_plans()


@shared_task(name="agentdebug.spread_quarantines")
def spread_quarantines() -> None:
    quarantines.catch_up()
