"""A source's health, from our own database alone. The page, the API and /metrics all show this."""

import time
from collections import Counter, defaultdict
from datetime import timedelta
from typing import Any

from django.db.models import Count, Min, OuterRef, Q, QuerySet, Subquery, Sum
from django.utils import timezone

from agentdebug.errors import Problem
from agentdebug.health.models import Failure, Sample, Survey
from agentdebug.health.surveying import DAY, OUTCOME_DAYS, open_calls
from checkpoints.repairs.models import Repair, Resume
from checkpoints.sources import sizes
from checkpoints.threads import inbox
from checkpoints.threads.models import Group, IndexedThread, Sighting, SourceIndex
from checkpoints.threads.registry import store_named

STATUSES = ("failed", "interrupted", "pending", "done")
AGES = {"1h": 3600, "6h": 6 * 3600, "1d": DAY, "7d": 7 * DAY, "30d": 30 * DAY}
FAILURE_OUTCOMES = ("recovered", "failed_again", "deleted")
_UNDER_WAY = ("rehearsing", "checking", "proposed", "approved", "applying", "running", "cancelling")
_MAX_NODES = 50
OTHER_NODES = "(other)"

Figures = dict[str, Any]


def of_source(name: str) -> Figures:
    standing, now = inbox.standing(name), time.time()
    index = standing.index
    survey = Survey.objects.filter(index=index.pk).first() or Survey()
    threads = IndexedThread.objects.filter(index=index.pk)
    groups = Group.objects.filter(index=index.pk)
    by_check = dict(groups.values_list("kind").annotate(Sum("count")))
    stalled = Sighting.objects.filter(group__in=list(groups.filter(kind="stalled").values_list("pk", flat=True)))
    calls = [(entry.state, survey.open_since.get(entry.id, now)) for entry in open_calls(index)]
    interventions = _interventions(name, index)
    return {
        "name": name,
        "threads": dict.fromkeys(STATUSES, 0) | standing.statuses,  # with `unreadable`, if there are any
        "stalled": _ages(stalled, "at", now),
        "waiting": _ages(threads.filter(status="interrupted"), "updated_at", now),
        "unknown_operations": _ages_of([now - since for state, since in calls if state == "unknown"]),
        "held_calls": _ages_of([now - since for state, since in calls if state == "held"]),
        "nodes": _nodes(index, threads, interventions),
        "conflicts": {
            "concurrent_runs": by_check.get("concurrent-runs", 0),
            "parallel_writes": by_check.get("write-conflict", 0),
            **{
                state: sum(count for (_, _, outcome), count in interventions.items() if outcome == state)
                for state in ("stale", "superseded")
            },
        },
        "errors": {
            "source": index.error or None,
            "ledger": index.marks.get("ledger", {}).get("error") or None,
            "source_reads": index.read_errors if index.pk else 0,
            "ledger_reads": index.ledger_errors if index.pk else 0,
            "undecodable_threads": threads.filter(undecodable=True).count(),
        },
        "index": {
            "lag_seconds": index.checked_at and max(0, now - index.checked_at),
            **{backlog: index.counts.get(backlog, 0) for backlog in ("unsearched", "unexamined")},
        },
        "storage": _storage(name, index, survey, threads),
    }


def _ages(rows: QuerySet[Any], since: str, now: float) -> Figures:
    """`within` counts those no older than each limit."""
    limits = {f"in_{name}": Count("pk", filter=Q(**{f"{since}__gte": now - limit})) for name, limit in AGES.items()}
    found = rows.aggregate(count=Count("pk"), first=Min(since), **limits)
    return {
        "count": found["count"],
        "oldest_seconds": max(0, now - found["first"]) if found["count"] else 0,
        "within": {name: found[f"in_{name}"] for name in AGES},
    }


def _ages_of(ages: list[float]) -> Figures:
    within = {name: sum(age <= limit for age in ages) for name, limit in AGES.items()}
    return {"count": len(ages), "oldest_seconds": max([0, *ages]), "within": within}


def _interventions(name: str, index: SourceIndex) -> Counter[tuple[str, str, str]]:
    """How our own repairs and resumes ended: by kind, node and state. One that names several nodes counts once."""
    recent = Q(source=name, updated_at__gte=timezone.now() - timedelta(days=OUTCOME_DAYS)) & ~Q(state__in=_UNDER_WAY)
    failed_at = Subquery(Failure.objects.filter(index=index.pk, head_id=OuterRef("head_id")).values("node")[:1])
    repairs = Repair.objects.filter(recent).annotate(node=failed_at).values_list("node", "as_node", "state")
    resumes = Resume.objects.filter(recent).annotate(node=failed_at).values_list("node", "plan", "state")
    return Counter(
        [
            *(("repairs", node or as_node, state) for node, as_node, state in repairs),
            *(("resumes", node or min(plan.get("will_run") or [""]), state) for node, plan, state in resumes),
        ]
    )


def _nodes(
    index: SourceIndex, threads: QuerySet[IndexedThread], interventions: Counter[tuple[str, str, str]]
) -> list[Figures]:
    """The busiest nodes by name, and the rest as one, so that /metrics has a bounded number of series."""
    tally = interventions.copy()
    for node, count in threads.filter(status="failed").values_list("node").annotate(threads=Count("*")):
        tally["failed", node, ""] = count
    ended = Failure.objects.filter(index=index.pk, ended_at__gte=time.time() - OUTCOME_DAYS * DAY)
    for node, outcome, count in ended.values_list("node", "outcome").annotate(Count("pk")):
        tally[outcome, node, ""] = count
    weights: Counter[str] = Counter()
    for (_, node, _), count in tally.items():
        weights[node] += count
    named = dict(weights.most_common(_MAX_NODES))
    rows: defaultdict[str, Figures] = defaultdict(
        lambda: {"failed": 0, **dict.fromkeys(FAILURE_OUTCOMES, 0), "repairs": {}, "resumes": {}}
    )
    for (what, node, state), count in sorted(tally.items()):
        row = rows[node if node in named else OTHER_NODES]
        counts, key = (row[what], state) if state else (row, what)
        counts[key] = counts.get(key, 0) + count
    return sorted(({"node": node, **row} for node, row in rows.items()), key=lambda row: (-row["failed"], row["node"]))


def _storage(name: str, index: SourceIndex, survey: Survey, threads: QuerySet[IndexedThread]) -> Figures:
    try:
        reason = sizes.why_unmeasured(store_named(name))
    except Problem as problem:
        reason = str(problem)
    ids = dict(threads.filter(key__in=[key for key, _ in survey.threads]).values_list("key", "thread_id"))
    return {
        "unavailable": reason,
        "error": survey.scan_error or None,
        "bytes": survey.bytes,
        "growth_bytes_a_day": _growth(index, survey),
        "scanned_at": survey.scanned_at,
        "largest_threads": [{"thread_id": ids[key], "bytes": size} for key, size in survey.threads if key in ids],
        "largest_channels": [{"channel": channel, "bytes": size} for channel, size in survey.channels],
    }


def _growth(index: SourceIndex, survey: Survey) -> int | None:
    """Over the last week, or as much of it as was watched. Less than an hour says too little."""
    week = Sample.objects.filter(index=index.pk, at__gte=time.time() - 7 * DAY, bytes__isnull=False)
    for at, earlier in week.order_by("at").values_list("at", "bytes")[:1]:
        if survey.bytes is not None and earlier is not None and survey.sized_at - at >= 3600:
            return round((survey.bytes - earlier) * DAY / (survey.sized_at - at))
    return None


def history(name: str, days: int) -> list[Figures]:
    """Oldest first: every five minutes for a day, and hourly for longer."""
    samples = Sample.objects.filter(index=inbox.standing(name).index.pk, at__gte=time.time() - days * DAY)
    rows = (samples if days == 1 else samples.filter(hourly=True)).order_by("at").values_list("at", "statuses", "bytes")
    return [{"at": at, "threads": statuses, "bytes": size} for at, statuses, size in rows]
