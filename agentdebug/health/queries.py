"""Holds the queries behind a source's figures. In each, `index` is the id of the source's index."""

from datetime import datetime
from typing import Any

from django.db.models import Count, OuterRef, Q, QuerySet, Subquery, Sum

from agentdebug.health.models import Failure, Sample
from checkpoints.production.models import Repair, Resume
from checkpoints.threads.models import Group, IndexedThread, Sighting

_UNDER_WAY = ("rehearsing", "checking", "proposed", "approved", "applying", "running", "cancelling")


def threads_by_check(index: int) -> QuerySet[Any, Any]:
    return Group.objects.filter(index=index, severity="problem").values_list("kind").annotate(Sum("count"))


def stalled(index: int) -> QuerySet[Sighting]:
    return Sighting.objects.filter(group__index=index, group__kind="stalled", group__severity="problem")


def repairs(index: int, source: str, since: datetime) -> QuerySet[Any, Any]:
    return _ended(Repair, index, source, since).values_list("node", "as_node", "state")


def lost_repairs(source: str, since: datetime) -> int:
    """Counts the repairs that another writer superseded. One that a later repair undid met no conflict."""
    return Repair.objects.filter(source=source, updated_at__gte=since, lost_to_a_writer=True).count()


def resumes(index: int, source: str, since: datetime) -> QuerySet[Any, Any]:
    return _ended(Resume, index, source, since).values_list("node", "plan", "state")


def _ended(model: type[Repair | Resume], index: int, source: str, since: datetime) -> QuerySet[Any]:
    failed_at = Subquery(Failure.objects.filter(index=index, head_id=OuterRef("head_id")).values("node")[:1])
    ended = model.objects.filter(source=source, updated_at__gte=since).exclude(state__in=_UNDER_WAY)
    return ended.annotate(node=failed_at)


def failed_by_node(index: int) -> QuerySet[Any, Any]:
    return IndexedThread.objects.filter(index=index, status="failed").values_list("node").annotate(threads=Count("*"))


def outcomes_by_node(index: int, since: float) -> QuerySet[Any, Any]:
    ended = Failure.objects.filter(index=index, ended_at__gte=since)
    return ended.values_list("node", "outcome").annotate(Count("pk"))


def samples(index: int, since: int, only_hourly: bool) -> QuerySet[Any, Any]:
    found = Sample.objects.filter(Q(hourly=True) if only_hourly else Q(), index=index, at__gte=since)
    return found.order_by("at").values_list("at", "statuses", "bytes")
