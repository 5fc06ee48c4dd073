"""Arranges the forks of one thread as a tree."""

from typing import Any

from django.db.models import F

from agentdebug.access.models import User
from agentdebug.masking import mask_text
from checkpoints.forks import visibility
from checkpoints.forks.models import Fork

SHOWN = 30
_MAX_DEPTH = 6  # a deeper fork is listed beside its parent, so that it keeps room for its text


def tree(user: User, source: str, thread_id: str) -> dict[str, Any] | None:
    """Returns the thread's newest forks, oldest first. A fork whose parent is not among them stands at the top.

    The forks of a bisection are left out, apart from its cure.
    """
    found = visibility.forks_for(user).filter(source=source, thread_id=thread_id)
    forks = list(
        found.exclude(pk__in=found.filter(trial__isnull=False).exclude(trial__bisection__cure_id=F("pk")))[: SHOWN + 1]
    )
    top: list[dict[str, Any]] = []
    places: dict[str, tuple[int, list[dict[str, Any]]]] = {}
    for fork in reversed(forks[:SHOWN]):
        depth, siblings = places.get(fork.parent_id, (0, top))
        below: list[dict[str, Any]] = []
        siblings.append({"fork": fork, "gist": _gist(fork), "branches": below})
        places[fork.pk] = (depth + 1, below) if depth < _MAX_DEPTH else (depth, siblings)
    return {"source": source, "thread_id": thread_id, "branches": top, "more": len(forks) > SHOWN} if top else None


def _gist(fork: Fork) -> str:
    parts = [edit["label"] for edit in fork.edits] + [f"fake {mask_text(tool)}" for tool in fork.fakes]
    parts += ["a written reply"] * bool(fork.replies) + ["live model"] * bool(fork.live)
    return ", ".join(parts[:3]) + f" and {len(parts) - 3} more" * (len(parts) > 3)
