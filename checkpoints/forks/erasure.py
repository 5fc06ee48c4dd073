"""Deletes what the sandbox holds of a thread that is being deleted."""

from collections.abc import Collection

from django.db import transaction
from django.db.models import Q

from agentdebug.access.audit import WORKER
from checkpoints.forks.lifecycle import remove
from checkpoints.forks.models import Bisection, Draft, Fork, Replayed


def erase_forks(source: str, thread_id: str) -> int:
    """Removes a thread's forks, drafts, bisections and replay results, and returns the number of forks.

    Forks of forks are included, and so are the forks of other threads that a bisection gave this thread's values.
    """
    lent = Q(trial__bisection__like=thread_id, trial__bisection__method="like")
    with transaction.atomic():
        forks = list(Fork.objects.filter(Q(thread_id=thread_id) | lent, source=source))
        for bisection in Bisection.objects.filter(
            Q(thread_id=thread_id) | Q(like=thread_id, method="like"), source=source
        ):
            remove(bisection, WORKER, "erased")
        Draft.objects.filter(source=source, thread_id=thread_id).delete()
        Replayed.objects.filter(replay__source=source, thread_id=thread_id).delete()
        return sum(remove(fork, WORKER, "erased") for fork in forks)


def copies_of(thread_ids: Collection[str]) -> dict[tuple[str, str], set[str]]:
    """Returns the checkpoints from which forks, drafts and replays of these threads start, by source and thread."""
    forks = Fork.objects.filter(thread_id__in=thread_ids).values_list("source", "thread_id", "checkpoint_id")
    replays = Replayed.objects.filter(thread_id__in=thread_ids).values_list(
        "replay__source", "thread_id", "checkpoint_id"
    )
    bisected = Bisection.objects.filter(thread_id__in=thread_ids).values_list("source", "thread_id", "head_id")
    lent = Bisection.objects.filter(like__in=thread_ids, method="like").values_list("source", "like", "like_head_id")
    drafts = Draft.objects.filter(thread_id__in=thread_ids).values_list("source", "thread_id", "checkpoint_id")
    found: dict[tuple[str, str], set[str]] = {}
    for source, thread_id, checkpoint_id in (*forks, *drafts, *replays, *bisected, *lent):
        found.setdefault((source, thread_id), set()).update(filter(None, [checkpoint_id]))
    return found
