"""The proposals that are listed, and the count in every page's top bar of those that wait."""

from functools import cache
from typing import Any

from django.db import connection
from django.db.models import Q, QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest

from agentdebug.access import reach
from agentdebug.access.models import User
from agentdebug.access.roles import user_of
from checkpoints.repairs.models import Batch, Prune, Repair, Resume


def proposals(within: Q, source: str = "", thread_id: str = "") -> list[QuerySet[Any]]:
    """A batch stands for its members, except among those of one thread."""
    alone = Q() if thread_id else Q(batch=None)
    return [
        *(model.latest(source, thread_id).filter(within, alone) for model in (Repair, Resume)),
        *(model.latest(source, thread_id).filter(within) for model in (Batch, Prune)),
    ]


def waiting_for(user: User) -> int:
    within = reach.records(user)
    if within:
        return len(_waiting(within))
    with connection.cursor() as cursor:
        cursor.execute(*_all_waiting())
        return len(cursor.fetchall())


def _waiting(within: Q) -> QuerySet[Any]:
    waiting = Q(state="proposed", expires_at__gt=Now())
    first, *rest = (found.filter(waiting).order_by().values("pk") for found in proposals(within))
    return first.union(*rest, all=True)


@cache
def _all_waiting() -> tuple[str, tuple[Any, ...]]:
    """Building it takes five times as long as running it."""
    return _waiting(Q()).query.sql_with_params()


def frame(request: HttpRequest) -> dict[str, Any]:
    return {"awaiting_approval": cache(lambda: waiting_for(user_of(request)))}
