"""The pages that show what a source or one thread has cost."""

from datetime import UTC, datetime, timedelta
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.masking import mask
from agentdebug.web.shortcuts import link
from checkpoints.doctor.case import Case
from checkpoints.doctor.contents import unreadable
from checkpoints.threads import inbox
from checkpoints.threads.forms import PERIODS, StepQuery, UsageQuery
from checkpoints.threads.registry import source_of
from checkpoints.threads.usage import totals
from checkpoints.threads.usage.totals import Total

_ROWS_SHOWN = 50
_STEPS_SHOWN = 500


@requires("viewer", on=places.source)
def source_page(request: HttpRequest, source: str) -> HttpResponse:
    query = UsageQuery(request.GET).checked()
    by, days = query["by"] or "model", int(query["days"] or 30)
    standing, since = inbox.standing(source, user_of(request)), datetime.now(UTC) - timedelta(days=days - 1)
    daily = dict(totals.of_source(standing.index, "day", since, days + 2))
    rows = totals.of_source(standing.index, by, since, days + 2 if by == "day" else _ROWS_SHOWN + 1)
    context = {
        "source": source,
        "standing": standing,
        "total": sum((total for day, total in daily.items() if day != totals.UNKNOWN), Total()),
        "chart": _chart([(since + timedelta(days=n)).date().isoformat() for n in range(days)], daily),
        "tables": [_table(source, by, rows, len(rows) if by == "day" else _ROWS_SHOWN)],
        "groupings": [(name, link("usage", source, by=name, days=days)) for name in totals.GROUPINGS[:-1]],
        "periods": [(int(count), link("usage", source, by=by, days=count)) for count in PERIODS],
        "by": by,
        "days": days,
    }
    return render(request, "threads/usage.html", context)


@requires("viewer", on=places.thread)
def thread_page(request: HttpRequest, source: str) -> HttpResponse:
    thread_id = StepQuery(request.GET).checked()["id"]
    with source_of(source, thread_id).read() as reader:
        case = Case(reader, thread_id, mask)
        spent, gap = list(totals.spent_in(case)), next(unreadable(case), None)
    note_read(user_of(request), source, thread_id)
    context = {
        "source": source,
        "of_thread": True,
        "thread_id": thread_id,
        "gap": gap,
        "total": sum((item.total for item in spent), Total()),
        "tables": [_table(source, by, totals.grouped(spent, by), _STEPS_SHOWN) for by in ("model", "node", "step")],
    }
    return render(request, "threads/usage.html", context)


def _table(source: str, by: str, rows: list[tuple[str, Total]], limit: int) -> dict[str, Any]:
    def url(key: str) -> str:
        return link("thread", source, id=key) if by == "thread" else ""

    return {"by": by, "rows": [(key, url(key), total) for key, total in rows[:limit]], "cut": len(rows) > limit}


def _chart(days: list[str], daily: dict[str, Total]) -> dict[str, Any] | None:
    """Returns a bar for each day. The bars show money if every call has a price, and otherwise tokens."""
    found = [daily.get(day, Total()) for day in days]
    priced = not any(total.unpriced_calls for total in found)
    values = [total.known_cost_usd if priced else total.tokens for total in found]
    if not (top := max(values)):
        return None
    bars = [
        {
            "day": day,
            "total": total,
            "height": (height := f"{max(1.0, 100 * value / top):.1f}"),
            "y": f"{100 - float(height):.1f}",
            "x": n,
        }
        for n, (day, total, value) in enumerate(zip(days, found, values, strict=True))
        if value
    ]
    shown = totals.dollars(top) if priced else f"{top:,.0f} tokens"
    return {
        "title": "Cost" if priced else "Tokens",
        "bars": bars,
        "top": shown,
        "width": len(days),
        "first": days[0],
        "last": days[-1],
    }
