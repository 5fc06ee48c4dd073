"""Erasing a thread also erases what the sandbox holds of it."""

from django.db import transaction

from agentdebug.access.audit import WORKER
from checkpoints.forks.forking import remove
from checkpoints.forks.models import Fork, Replayed


def erase_forks(source: str, thread_id: str) -> int:
    """The number of forks that were removed. A fork of a fork names the production thread too, so it is among them."""
    with transaction.atomic():
        Replayed.objects.filter(replay__source=source, thread_id=thread_id).delete()
        return sum(remove(fork, WORKER, "erased") for fork in Fork.objects.filter(source=source, thread_id=thread_id))
