"""The proposals that are listed, and the count in every page's top bar of those that wait."""

from functools import cache
from typing import Any

from django.db.models import Q, QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest

from agentdebug.access import visibility
from agentdebug.access.models import User
from agentdebug.access.roles import user_of
from agentdebug.web.glances import any_row
from checkpoints.production.models import Batch, Prune, Repair, Resume
from ledger.models import Compensation, Settlement


def proposals(within: Q, source: str = "", thread_id: str = "") -> list[QuerySet[Any]]:
    """Returns a query for each kind of proposal. A batch stands for its members, except in a thread's own list."""
    alone = Q() if thread_id else Q(batch=None)
    return [
        *(model.latest(source, thread_id).filter(within, alone) for model in (Repair, Resume)),
        *(model.latest(source, thread_id).filter(within) for model in (Batch, Prune, Compensation)),
        Settlement.latest(source, thread_id).filter(within).exclude(digest=""),
    ]


def waiting_for(user: User) -> int:
    """Counts the proposals that wait for approval, among those that the user may see."""
    if not any_row((Repair, Resume, Batch, Prune, Compensation, Settlement), state="proposed"):
        return 0
    waiting = Q(state="proposed", expires_at__gt=Now())
    first, *rest = (found.filter(waiting).order_by().values_list("pk") for found in proposals(visibility.records(user)))
    return len(first.union(*rest, all=True))


def frame(request: HttpRequest) -> dict[str, Any]:
    return {"awaiting_approval": cache(lambda: waiting_for(user_of(request)))}
