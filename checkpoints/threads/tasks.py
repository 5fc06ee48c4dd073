"""The index's background work: its refreshes, and the runs that check threads against today's code."""

from celery import shared_task

from agentdebug.runs import dispatch
from agentdebug.runs.kinds import Kind
from checkpoints.threads.index import code, reading, upkeep

RUN_KINDS = {"examine": Kind("sandbox", code.perform, lambda source, problem: None)}


@shared_task(name="agentdebug.find_due_indexes")
def find_due_indexes() -> None:
    """Sends a task for each source that is due, so that a source which hangs holds up no other."""
    for source, index in upkeep.indexes():
        if upkeep.lease_on(index).is_due():
            dispatch.send(refresh_index.name, source)
        if reading.wants_help(index):
            dispatch.send(read_ranges.name, source)


@shared_task(name="agentdebug.refresh_index")
def refresh_index(source: str) -> None:
    upkeep.refresh_until_current(source)


@shared_task(name="agentdebug.read_ranges")
def read_ranges(source: str) -> None:
    reading.help_with(source)
