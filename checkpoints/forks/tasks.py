from celery import shared_task

from agentdebug.runs.kinds import Kind
from checkpoints.forks import execution, lifecycle
from checkpoints.forks.bisections import execution as bisections
from checkpoints.forks.models import Bisection, Fork
from checkpoints.forks.replays import lifecycle as replays

RUN_KINDS = {
    "fork": Kind("sandbox", execution.perform, execution.give_up, Fork),
    "replay": Kind("sandbox", replays.perform, replays.give_up),
    "bisection": Kind("sandbox", bisections.perform, bisections.give_up, Bisection),
}


@shared_task(name="agentdebug.delete_expired_forks")
def delete_expired_forks() -> None:
    lifecycle.delete_expired()
