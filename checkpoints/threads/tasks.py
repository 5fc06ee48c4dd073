from celery import shared_task

from agentdebug.runs import dispatch
from agentdebug.runs.kinds import Kind
from checkpoints.threads.index import code, upkeep

RUN_KINDS = {"examine": Kind("sandbox", code.perform, lambda source, problem: None)}


@shared_task(name="agentdebug.find_due_indexes")
def find_due_indexes() -> None:
    """Each source gets a task of its own, so that one which hangs holds up no other."""
    for source in upkeep.due_sources():
        dispatch.send(refresh_index.name, source)


@shared_task(name="agentdebug.refresh_index")
def refresh_index(source: str) -> None:
    upkeep.refresh_until_current(source)
