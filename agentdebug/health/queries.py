"""The queries behind a source's figures. `index` is the id of its index."""

from datetime import datetime
from typing import Any

from django.db.models import Count, Min, OuterRef, Q, QuerySet, Subquery, Sum

from agentdebug.core.queries import built_once
from agentdebug.health.models import Failure, Sample, Survey
from checkpoints.production.models import Repair, Resume
from checkpoints.threads.models import Group, IndexedThread, Sighting

_UNDER_WAY = ("rehearsing", "checking", "proposed", "approved", "applying", "running", "cancelling")


@built_once
def survey(index: int) -> QuerySet[Survey]:
    return Survey.objects.filter(index=index)


@built_once
def threads_by_check(index: int) -> QuerySet[Any, Any]:
    return Group.objects.filter(index=index).values_list("kind").annotate(Sum("count"))


@built_once
def stalled(index: int, *limits: float) -> QuerySet[Any, Any]:
    return _ages(Sighting.objects.filter(group__index=index, group__kind="stalled"), "group__index", "at", limits)


@built_once
def waiting(index: int, *limits: float) -> QuerySet[Any, Any]:
    return _ages(IndexedThread.objects.filter(index=index, status="interrupted"), "index", "updated_at", limits)


def _ages(rows: QuerySet[Any], index: str, since: str, limits: tuple[float, ...]) -> QuerySet[Any, Any]:
    """One row, if there is anything to count: how many, the oldest time, and how many since each limit."""
    within = {f"since_{n}": Count(since, filter=Q(**{f"{since}__gte": limit})) for n, limit in enumerate(limits)}
    counted: QuerySet[Any, Any] = rows.values(index).annotate(all=Count("*"), first=Min(since), **within)
    return counted.values_list("all", "first", *within)


@built_once
def repairs(index: int, source: str, since: datetime) -> QuerySet[Any, Any]:
    return _ended(Repair, index, source, since).values_list("node", "as_node", "state")


@built_once
def resumes(index: int, source: str, since: datetime) -> QuerySet[Any, Any]:
    return _ended(Resume, index, source, since).values_list("node", "plan", "state")


def _ended(model: type[Repair | Resume], index: int, source: str, since: datetime) -> QuerySet[Any]:
    failed_at = Subquery(Failure.objects.filter(index=index, head_id=OuterRef("head_id")).values("node")[:1])
    ended = model.objects.filter(source=source, updated_at__gte=since).exclude(state__in=_UNDER_WAY)
    return ended.annotate(node=failed_at)


@built_once
def failed_by_node(index: int) -> QuerySet[Any, Any]:
    return IndexedThread.objects.filter(index=index, status="failed").values_list("node").annotate(threads=Count("*"))


@built_once
def outcomes_by_node(index: int, since: float) -> QuerySet[Any, Any]:
    ended = Failure.objects.filter(index=index, ended_at__gte=since)
    return ended.values_list("node", "outcome").annotate(Count("pk"))


@built_once
def undecodable(index: int) -> QuerySet[Any, Any]:
    threads = IndexedThread.objects.filter(index=index, undecodable=True)
    return threads.values("index").annotate(threads=Count("*")).values_list("threads")


@built_once
def first_size(index: int, since: int) -> QuerySet[Any, tuple[int, int | None]]:
    sized = Sample.objects.filter(index=index, at__gte=since, bytes__isnull=False)
    return sized.order_by("at").values_list("at", "bytes")[:1]


@built_once
def samples(index: int, since: int, only_hourly: bool) -> QuerySet[Any, Any]:
    found = Sample.objects.filter(Q(hourly=True) | Q(hourly=only_hourly), index=index, at__gte=since)
    return found.order_by("at").values_list("at", "statuses", "bytes")
