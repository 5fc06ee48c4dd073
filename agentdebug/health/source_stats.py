"""A source's health, from our own database alone. The page, the API and /metrics all show this."""

import time
from collections import Counter, defaultdict
from datetime import timedelta
from typing import Any

from django.utils import timezone

from agentdebug.core.errors import Problem
from agentdebug.health import queries
from agentdebug.health.models import Survey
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
    survey = next(iter(queries.survey(index.pk)), None) or Survey()
    by_check = dict(queries.threads_by_check(index.pk))
    limits = [now - age for age in AGES.values()]
    calls = [(entry.state, survey.open_since.get(entry.id, now)) for entry in open_calls(index)]
    interventions = _interventions(name, index)
    return {
        "name": name,
        "threads": dict.fromkeys(STATUSES, 0) | standing.statuses,  # with `unreadable`, if there are any
        "stalled": _ages(queries.stalled(index.pk, *limits), now),
        "waiting": _ages(queries.waiting(index.pk, *limits), now),
        "unknown_operations": _ages_of([now - since for state, since in calls if state == "unknown"]),
        "held_calls": _ages_of([now - since for state, since in calls if state == "held"]),
        "nodes": _nodes(index, interventions),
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
            "undecodable_threads": sum(count for (count,) in queries.undecodable(index.pk)),
        },
        "index": {
            "lag_seconds": index.checked_at and max(0, now - index.checked_at),
            **{backlog: index.counts.get(backlog, 0) for backlog in ("unsearched", "unexamined")},
        },
        "storage": _storage(name, index, survey),
    }


def _ages(rows: list[Any], now: float) -> Figures:
    """`within` counts those no older than each limit."""
    for count, first, *within in rows:
        return {"count": count, "oldest_seconds": max(0, now - first), "within": dict(zip(AGES, within, strict=True))}
    return _ages_of([])


def _ages_of(ages: list[float]) -> Figures:
    within = {name: sum(age <= limit for age in ages) for name, limit in AGES.items()}
    return {"count": len(ages), "oldest_seconds": max([0, *ages]), "within": within}


def _interventions(name: str, index: SourceIndex) -> Counter[tuple[str, str, str]]:
    """How our own repairs and resumes ended: by kind, node and state. One that names several nodes counts once."""
    since = timezone.now() - timedelta(days=OUTCOME_DAYS)
    repairs, resumes = queries.repairs(index.pk, name, since), queries.resumes(index.pk, name, since)
    return Counter(
        [
            *(("repairs", node or as_node, state) for node, as_node, state in repairs),
            *(("resumes", node or min(plan.get("will_run") or [""]), state) for node, plan, state in resumes),
        ]
    )


def _nodes(index: SourceIndex, interventions: Counter[tuple[str, str, str]]) -> list[Figures]:
    """The busiest nodes by name, and the rest as one, so that /metrics has a bounded number of series."""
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
    """Over the last week, or as much of it as was watched. Less than an hour says too little."""
    for at, earlier in queries.first_size(index.pk, int(time.time()) - 7 * DAY):
        if survey.bytes is not None and earlier is not None and survey.sized_at - at >= 3600:
            return round((survey.bytes - earlier) * DAY / (survey.sized_at - at))
    return None


def history(name: str, days: int) -> list[Figures]:
    """Oldest first: every five minutes for a day, and hourly for longer."""
    rows = queries.samples(inbox.standing(name).index.pk, int(time.time()) - days * DAY, days > 1)
    return [{"at": at, "threads": statuses, "bytes": size} for at, statuses, size in rows]
