"""Finds the runs that no message brought: those of dead workers, and those whose message was lost or came too early."""

from datetime import timedelta

from django.db.models import Q
from django.db.models.functions import Now

from agentdebug.runs import dispatch, kinds, leases
from agentdebug.runs.queue import RUN_TASK
from agentdebug.runs.slots import slots

_ON_ITS_WAY = timedelta(seconds=0.25)  # the message of a new run


def sweep() -> None:
    leases.reap()
    overdue = slots.due().filter(Q(epoch__gt=0) | Q(due_at__lt=Now() - _ON_ITS_WAY))
    for queue in slots.queues:
        waiting = overdue.filter(kind__in=kinds.of_queue(queue)).order_by("-lapses", "due_at")
        found = waiting.values_list("pk", "lapses")[: slots.room(queue, takeover=True)]
        for place, (run_id, lapses) in enumerate(found):
            if lapses or place < slots.room(queue, takeover=False):
                # A takeover must not wait for a broker that may have died with the worker.
                dispatch.send(RUN_TASK, run_id, at_once=lapses > 0)
