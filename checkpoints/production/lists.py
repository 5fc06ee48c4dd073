"""The proposals that are listed, and the count in every page's top bar of those that wait."""

from functools import cache
from typing import Any

from django.db.models import Q, QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest

from agentdebug.access import visibility
from agentdebug.access.models import User
from agentdebug.access.roles import user_of
from agentdebug.core.queries import built_once
from checkpoints.production.models import Batch, Prune, Repair, Resume
from ledger.models import Compensation, Settlement


def proposals(within: Q, source: str = "", thread_id: str = "") -> list[QuerySet[Any]]:
    """A batch stands for its members, except among those of one thread."""
    alone = Q() if thread_id else Q(batch=None)
    return [
        *(model.latest(source, thread_id).filter(within, alone) for model in (Repair, Resume)),
        *(model.latest(source, thread_id).filter(within) for model in (Batch, Prune, Compensation)),
        Settlement.latest(source, thread_id).filter(within).exclude(digest=""),
    ]


def waiting_for(user: User) -> int:
    within = visibility.records(user)
    return len(_waiting(within) if within else _all_waiting())


def _waiting(within: Q) -> QuerySet[Any]:
    waiting = Q(state="proposed", expires_at__gt=Now())
    first, *rest = (found.filter(waiting).order_by().values_list("pk") for found in proposals(within))
    return first.union(*rest, all=True)


@built_once
def _all_waiting() -> QuerySet[Any]:
    return _waiting(Q())


def frame(request: HttpRequest) -> dict[str, Any]:
    return {"awaiting_approval": cache(lambda: waiting_for(user_of(request)))}
