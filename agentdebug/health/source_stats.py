"""Computes a source's figures from agentdebug's own database alone, for the page, the API and /metrics."""

import time
from collections import Counter, defaultdict
from datetime import timedelta
from typing import Any

from django.db.models import Count, Min, Q, QuerySet
from django.utils import timezone

from agentdebug.core.errors import Problem
from agentdebug.health import queries
from agentdebug.health.models import Sample, Survey
from agentdebug.health.surveys import DAY, OUTCOME_DAYS, open_calls
from checkpoints.sources import sizes
from checkpoints.threads import inbox
from checkpoints.threads.models import IndexedThread, SourceIndex
from checkpoints.threads.registry import store_named

STATUSES = ("failed", "interrupted", "pending", "done")
AGES = {"1h": 3600, "6h": 6 * 3600, "1d": DAY, "7d": 7 * DAY, "30d": 30 * DAY}
FAILURE_OUTCOMES = ("recovered", "failed_again", "deleted")
_MAX_NODES = 50
OTHER_NODES = "(other)"

Figures = dict[str, Any]


def of_source(name: str) -> Figures:
    standing, now = inbox.standing(name), time.time()
    index = standing.index
    survey = Survey.objects.filter(index=index.pk).first() or Survey()
    by_check = dict(queries.threads_by_check(index.pk))
    threads = IndexedThread.objects.filter(index=index.pk)
    calls = [(entry.state, survey.open_since.get(entry.id, now)) for entry in open_calls(index)]
    interventions = _interventions(name, index)
    return {
        "name": name,
        "threads": dict.fromkeys(STATUSES, 0) | standing.statuses,  # with `unreadable`, if there are any
        "stalled": _ages(queries.stalled(index.pk), "at", now),
        "waiting": _ages(threads.filter(status="interrupted"), "updated_at", now),
        "unknown_operations": _ages_of([now - since for state, since in calls if state == "unknown"]),
        "held_calls": _ages_of([now - since for state, since in calls if state == "held"]),
        "nodes": _nodes(index, interventions),
        "conflicts": {
            "concurrent_runs": by_check.get("concurrent-runs", 0),
            "parallel_writes": by_check.get("write-conflict", 0),
            "stale": sum(count for (_, _, outcome), count in interventions.items() if outcome == "stale"),
            "superseded": queries.lost_repairs(name, timezone.now() - timedelta(days=OUTCOME_DAYS)),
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
            # A thread's words are indexed when it is examined.
            **dict.fromkeys(("unsearched", "unexamined"), index.counts.get("unexamined", 0)),
        },
        "storage": _storage(name, index, survey),
    }


def _ages(rows: QuerySet[Any], since: str, now: float) -> Figures:
    """Counts the rows by the time in their column `since`. `within` counts those no older than each limit."""
    within = {name: Count(since, filter=Q(**{f"{since}__gte": now - age})) for name, age in AGES.items()}
    found = rows.aggregate(total=Count("*"), first=Min(since, default=now), **within)
    oldest = max(0, now - found["first"])
    return {"count": found["total"], "oldest_seconds": oldest, "within": {name: found[name] for name in AGES}}


def _ages_of(ages: list[float]) -> Figures:
    within = {name: sum(age <= limit for age in ages) for name, limit in AGES.items()}
    return {"count": len(ages), "oldest_seconds": max([0, *ages]), "within": within}


def _interventions(name: str, index: SourceIndex) -> Counter[tuple[str, str, str]]:
    """Counts the ended repairs and resumes by kind, node and state. A resume of several nodes counts once."""
    since = timezone.now() - timedelta(days=OUTCOME_DAYS)
    repairs, resumes = queries.repairs(index.pk, name, since), queries.resumes(index.pk, name, since)
    return Counter(
        [
            *(("repairs", node or as_node, state) for node, as_node, state in repairs),
            *(("resumes", node or min(plan.get("will_run") or [""]), state) for node, plan, state in resumes),
        ]
    )


def _nodes(index: SourceIndex, interventions: Counter[tuple[str, str, str]]) -> list[Figures]:
    """Returns a row for each busy node and one for all the rest, so that /metrics has a bounded number of series."""
    tally = interventions.copy()
    for node, count in queries.failed_by_node(index.pk):
        tally["failed", node, ""] = count
    for node, outcome, count in queries.outcomes_by_node(index.pk, time.time() - OUTCOME_DAYS * DAY):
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


def _storage(name: str, index: SourceIndex, survey: Survey) -> Figures:
    try:
        reason = sizes.why_unmeasured(store_named(name))
    except Problem as problem:
        reason = str(problem)
    largest = IndexedThread.objects.filter(index=index.pk, key__in=[key for key, _ in survey.threads])
    ids = dict(largest.values_list("key", "thread_id"))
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
    """Returns the bytes added each day over the last week, or None if less than an hour of it was watched."""
    sized = Sample.objects.filter(index=index.pk, at__gte=int(time.time()) - 7 * DAY, bytes__isnull=False)
    first = sized.order_by("at").first()
    if first is None or first.bytes is None or survey.bytes is None or survey.sized_at - first.at < 3600:
        return None
    return round((survey.bytes - first.bytes) * DAY / (survey.sized_at - first.at))


def history(name: str, days: int) -> list[Figures]:
    """Returns the samples, oldest first. They are five minutes apart for one day, and an hour apart for longer."""
    rows = queries.samples(inbox.standing(name).index.pk, int(time.time()) - days * DAY, days > 1)
    return [{"at": at, "threads": statuses, "bytes": size} for at, statuses, size in rows]
