"""Deleting a thread also deletes what the sandbox holds of it."""

from collections.abc import Collection

from django.db import transaction

from agentdebug.access.audit import WORKER
from checkpoints.forks.lifecycle import remove
from checkpoints.forks.models import Fork, Replayed


def erase_forks(source: str, thread_id: str) -> int:
    """The number of forks that were removed. A fork of a fork names the production thread too, so it is among them."""
    with transaction.atomic():
        Replayed.objects.filter(replay__source=source, thread_id=thread_id).delete()
        return sum(remove(fork, WORKER, "erased") for fork in Fork.objects.filter(source=source, thread_id=thread_id))


def copies_of(thread_ids: Collection[str]) -> dict[tuple[str, str], set[str]]:
    """The forks and replays of any threads with these ids: by source and thread, the checkpoints they start from."""
    forks = Fork.objects.filter(thread_id__in=thread_ids).values_list("source", "thread_id", "checkpoint_id")
    replays = Replayed.objects.filter(thread_id__in=thread_ids).values_list(
        "replay__source", "thread_id", "checkpoint_id"
    )
    found: dict[tuple[str, str], set[str]] = {}
    for source, thread_id, checkpoint_id in (*forks, *replays):
        found.setdefault((source, thread_id), set()).update(filter(None, [checkpoint_id]))
    return found
