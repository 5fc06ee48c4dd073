"""Lists, filters and searches the index. A page costs the same wherever it starts."""

import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.db import connection
from django.db.models import Q, QuerySet
from django.db.models.expressions import RawSQL

from agentdebug.errors import BadInput
from agentdebug.fields import key_of
from checkpoints.history.steps import STATUSES
from checkpoints.threads.index import words
from checkpoints.threads.models import IndexedThread, Sighting, SourceIndex

SORTS = {"newest": ("updated_at", True), "oldest": ("updated_at", False), "longest": ("checkpoint_count", True)}
_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_FEW_MATCHES = 900


@dataclass(frozen=True)
class Selection:
    status: str = ""
    graph: str = ""
    node: str = ""
    metadata: list[str] = field(default_factory=list)  # each `name=value`
    since: str = ""
    until: str = ""
    q: str = ""
    group: int = 0
    sort: str = ""


class Listed(NamedTuple):
    id: int
    thread_id: str
    status: str
    head_id: str
    checkpoint_count: int
    updated_at: float
    node: str
    graph: str
    summary: str
    problems: int


def page(index: SourceIndex, selection: Selection, after: str = "", limit: int = 50) -> tuple[list[Listed], str]:
    """The threads, and the `after` of the next page if there is one."""
    if (selection.sort or "newest") not in SORTS:
        raise BadInput(f"sort must be one of: {', '.join(SORTS)}.")
    column, descending = SORTS[selection.sort or "newest"]
    threads = _selected(index, selection)
    if after:
        found = re.fullmatch(r"(-?\d{1,15}(?:\.\d{1,20})?)_(\d{1,18})", after)
        if not found:
            raise BadInput("after must be the value that the page before gave as next.")
        beyond, value = "lt" if descending else "gt", float(found[1])
        threads = threads.filter(**{f"{column}__{beyond}e": value})
        threads = threads.filter(Q(**{f"{column}__{beyond}": value}) | Q(**{f"pk__{beyond}": int(found[2])}))
    sign = "-" * descending
    rows = [
        Listed(*row) for row in threads.order_by(sign + column, sign + "id").values_list(*Listed._fields)[: limit + 1]
    ]
    following = f"{getattr(rows[limit - 1], column)}_{rows[limit - 1].id}" if len(rows) > limit else ""
    return rows[:limit], following


def _selected(index: SourceIndex, selection: Selection) -> QuerySet[IndexedThread]:
    if selection.status and selection.status not in STATUSES:
        raise BadInput(f"status must be one of: {', '.join(STATUSES)}.")
    conditions: dict[str, Any] = {name: getattr(selection, name) for name in ("status", "graph", "node")}
    conditions |= {
        "updated_at__gte": _time(selection.since, "since"),
        "updated_at__lt": _time(selection.until, "until"),
    }
    threads = IndexedThread.objects.filter(index=index.pk, **{key: value for key, value in conditions.items() if value})
    if selection.group:
        threads = threads.filter(pk__in=Sighting.objects.filter(group=selection.group).values("thread"))
    if labels := [(_label(entry), False) for entry in selection.metadata if entry]:
        threads = threads.filter(pk__in=_holding(labels))
    if selection.q:
        named = list(IndexedThread.objects.filter(index=index.pk, key=key_of(selection.q)).values_list("pk", flat=True))
        terms = words.terms_of(selection.q)
        found = _holding(terms) if terms else []
        threads = threads.filter(
            Q(pk__in=found + named) if isinstance(found, list) else Q(pk__in=found) | Q(pk__in=named)
        )
    return threads


def _holding(terms: list[tuple[str, bool]]) -> list[int] | RawSQL:
    """A few matches are looked up by key. Many are met soon enough by walking the list in its order."""
    sql, params = words.matching(terms)
    with connection.cursor() as cursor:
        cursor.execute(f"{sql} LIMIT {_FEW_MATCHES}", params)
        rows = [row for (row,) in cursor.fetchall()]
    return rows if len(rows) < _FEW_MATCHES else RawSQL(sql, params)


def _label(entry: str) -> str:
    name, equals, value = entry.partition("=")
    if not equals:
        raise BadInput(f"Write the metadata filter as name=value, not {entry!r}.")
    return words.label(name.strip(), value.strip())


def _time(text: str, name: str) -> float | None:
    if not text:
        return None
    if found := re.fullmatch(r"(\d{1,6}) ?([mhdw])", text):
        return time.time() - int(found[1]) * _SECONDS[found[2]]
    try:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(f"{name} must be an age such as 30m, 6h or 7d, or a time such as 2026-03-01T14:00.") from None
