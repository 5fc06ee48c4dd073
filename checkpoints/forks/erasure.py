"""Deletes what the sandbox holds of a thread that is being deleted."""

from collections.abc import Collection

from django.db import transaction

from agentdebug.access.audit import WORKER
from checkpoints.forks.lifecycle import remove
from checkpoints.forks.models import Fork, Replayed


def erase_forks(source: str, thread_id: str) -> int:
    """Removes a thread's forks and replay results, and returns the number of forks. Forks of forks are included."""
    with transaction.atomic():
        Replayed.objects.filter(replay__source=source, thread_id=thread_id).delete()
        return sum(remove(fork, WORKER, "erased") for fork in Fork.objects.filter(source=source, thread_id=thread_id))


def copies_of(thread_ids: Collection[str]) -> dict[tuple[str, str], set[str]]:
    """Returns the checkpoints from which forks and replays of these threads start, by source and thread."""
    forks = Fork.objects.filter(thread_id__in=thread_ids).values_list("source", "thread_id", "checkpoint_id")
    replays = Replayed.objects.filter(thread_id__in=thread_ids).values_list(
        "replay__source", "thread_id", "checkpoint_id"
    )
    found: dict[tuple[str, str], set[str]] = {}
    for source, thread_id, checkpoint_id in (*forks, *replays):
        found.setdefault((source, thread_id), set()).update(filter(None, [checkpoint_id]))
    return found
