"""Lists, filters and searches the index. A page costs the same wherever it starts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from django.core.cache import cache
from django.db import connection

from agentdebug.access.models import Grant
from agentdebug.core.errors import BadInput
from agentdebug.core.fields import escaped, key_of, unescaped
from agentdebug.core.parsing import parse_end, parse_time
from checkpoints.history.steps import STATUSES, Status
from checkpoints.threads.index import words
from checkpoints.threads.index.selection import Selection
from checkpoints.threads.index.words import Term
from checkpoints.threads.models import IndexedThread, Sighting, SourceIndex, ThreadText

SORTS = {"newest": ("updated_at", True), "oldest": ("updated_at", False), "longest": ("checkpoint_count", True)}
MAX_COUNTED = 1000  # of one status, under filters
_CAPPED_SECONDS = 20  # an open page asks every two seconds, and a count that reaches the cap is the costly kind
_FEW_MATCHES = 900
_NONE = "id IN (NULL)"

Condition = tuple[str, list[Any]]


class ListedThread(NamedTuple):
    """One thread in a list, with the columns that the list reads from the index."""

    id: int
    thread_id: str
    status: str
    head_id: str
    checkpoint_count: int
    updated_at: float
    node: str
    graph: str
    summary: str
    details: dict[str, Any]  # `Profile.as_json`, or empty until the thread has been examined


class Counts(NamedTuple):
    """How many threads of each status meet some filters."""

    threads: dict[Status, int]
    capped: list[Status]  # these have more threads than were counted


def page(
    index: SourceIndex, selection: Selection, after: str = "", limit: int = 50, within: Sequence[Grant] | None = None
) -> tuple[list[ListedThread], str]:
    """Returns a page of threads, and the `after` of the next page if there is one.

    With `within`, only the threads that those grants cover are listed.
    """
    if (selection.sort or "newest") not in SORTS:
        raise BadInput(f"The sort must be one of: {', '.join(SORTS)}.")
    column, descending = SORTS[selection.sort or "newest"]
    conditions = list(_conditions(index, selection, within))
    if after:
        found = re.fullmatch(r"(-?\d{1,15}(?:\.\d{1,20})?)_(\d{1,18})", after)
        if not found:
            raise BadInput("The value of `after` must be the `next` that the page before gave.")
        value = float(found[1]) if column == "updated_at" else int(float(found[1]))
        conditions.append((f"({column}, id) {'<' if descending else '>'} (%s, %s)", [value, int(found[2])]))
    direction = "DESC" if descending else "ASC"
    where, params = _all_of(conditions)
    # Plain SQL, as building this query through the ORM takes several times longer than running it.
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT {', '.join(ListedThread._fields)} FROM {IndexedThread._meta.db_table} WHERE {where}"
            f" ORDER BY {column} {direction}, id {direction} LIMIT {int(limit) + 1}",
            params,
        )
        rows = [
            ListedThread._make([*(unescaped(cell) if type(cell) is str else cell for cell in row), json.loads(details)])
            for *row, details in cursor.fetchall()
        ]
    following = f"{getattr(rows[limit - 1], column)}_{rows[limit - 1].id}" if len(rows) > limit else ""
    return rows[:limit], following


def counts(index: SourceIndex, selection: Selection, within: Sequence[Grant] | None = None) -> Counts:
    """Counts the threads of each status that meet the other filters.

    Without filters, the index has the totals at hand. With filters, counting stops at `MAX_COUNTED` of a status.
    """
    others = replace(selection, status="", sort="")
    if within is None and others == Selection():
        return Counts(dict(index.counts.get("statuses", {})), [])
    key = key_of("counts", index.key, repr(others), repr(within and [grant.pk for grant in within]))
    found: Counts | None = cache.get(key)
    if found is None:
        found = _counted(*_all_of(list(_conditions(index, others, within))))
        if found.capped:
            cache.set(key, found, _CAPPED_SECONDS)
    return found


def _counted(where: str, params: list[Any]) -> Counts:
    found: dict[Status, int] = {}
    left = list(STATUSES)
    with connection.cursor() as cursor:
        while left:
            # A sample that is not full is complete. In a full one, some status has passed the cap, and drops out.
            size = len(left) * MAX_COUNTED + 1
            cursor.execute(
                f"SELECT status, COUNT(*) FROM (SELECT status FROM {IndexedThread._meta.db_table} WHERE {where}"
                f" AND status IN ({', '.join(['%s'] * len(left))}) LIMIT {size}) AS sample GROUP BY status",
                [*params, *left],
            )
            found |= (sample := dict(cursor.fetchall()))
            left = [status for status in left if found.get(status, 0) <= MAX_COUNTED and sum(sample.values()) == size]
    capped = [status for status in STATUSES if found.get(status, 0) > MAX_COUNTED]
    return Counts({status: min(count, MAX_COUNTED) for status, count in found.items()}, capped)


def _all_of(conditions: Sequence[Condition]) -> Condition:
    return " AND ".join(sql for sql, _ in conditions), [param for _, params in conditions for param in params]


def _conditions(index: SourceIndex, selection: Selection, within: Sequence[Grant] | None) -> Iterator[Condition]:
    if selection.status and selection.status not in STATUSES:
        raise BadInput(f"The status must be one of: {', '.join(STATUSES)}.")
    yield "index_id = %s", [index.pk]
    if within is not None:
        yield _granted(within)
    for sql, moment in (
        ("updated_at >= %s", parse_time(selection.since, "since")),
        ("updated_at < %s", parse_end(selection.until, "until")),
    ):
        if moment:
            yield sql, [moment.timestamp()]
    for sql, value in (
        ("status = %s", selection.status),
        ("graph = %s", escaped(_graph_named(index, selection.graph))),
        (f"id IN (SELECT thread_id FROM {Sighting._meta.db_table} WHERE group_id = %s)", selection.group),
    ):
        if value:
            yield sql, [value]
    if selection.node:
        examined, params = words.matching([Term(selection.node_label())])
        # A thread that is not examined yet has only its column. An OR would make the database read every row.
        listed = f"SELECT id FROM {IndexedThread._meta.db_table} WHERE index_id = %s AND node = %s"
        yield _among(f"{listed} UNION ALL {examined}", [index.pk, escaped(selection.node), *params])
    if labels := selection.labels():
        yield _holding([Term(label) for label in labels])
    if selection.q:
        sql, params = _holding(words.terms_of(selection.q))
        for phrase in words.phrases_of(selection.q):  # it has only letters, digits and spaces, so nothing to escape
            sql += f" AND (SELECT t.words LIKE %s FROM {ThreadText._meta.db_table} t WHERE t.thread_id = id)"
            params.append(f"%{phrase}%")
        named = IndexedThread.objects.filter(index=index.pk, key=key_of(selection.q)).values_list("pk", flat=True)
        yield next(((f"({sql} OR id = {pk})", params) for pk in named), (sql, params))


def _graph_named(index: SourceIndex, typed: str) -> str:
    """Returns the graph's name as the threads spell it."""
    alike = (name for name in index.graphs if words.folded(name) == words.folded(typed))
    return typed if not typed or typed in index.graphs else next(alike, typed)


def _holding(terms: list[Term]) -> Condition:
    """Returns the condition for threads that hold every term."""
    return _among(*words.matching(terms)) if terms else (_NONE, [])


def _among(sql: str, params: list[Any]) -> Condition:
    """Returns the condition for the threads whose ids a query gives.

    A few matches are looked up by key. Many matches are met soon enough by walking the list in its order.
    """
    with connection.cursor() as cursor:
        cursor.execute(f"{sql} LIMIT {_FEW_MATCHES}", params)
        rows = [row for (row,) in cursor.fetchall()]
    if len(rows) < _FEW_MATCHES:
        return f"id IN ({', '.join(map(str, rows))})" if rows else _NONE, []
    return f"id IN ({sql})", params


def _labelled(labels: Mapping[str, str]) -> list[Term]:
    return [Term(words.label(name, value)) for name, value in labels.items()]


def labelled(index: SourceIndex, labels: Mapping[str, str]) -> Condition:
    """Returns a query for the ids of the threads that have this metadata."""
    sql, params = words.matching(_labelled(labels))
    table = IndexedThread._meta.db_table
    return f"SELECT thread_id FROM {table} WHERE index_id = %s AND id IN ({sql})", [index.pk, *params]


def _granted(grants: Sequence[Grant]) -> Condition:
    parts: list[Condition] = [
        _holding(_labelled(grant.metadata)) if grant.metadata else ("key = %s", [key_of(grant.thread_id or "")])
        for grant in grants
    ]
    return f"({' OR '.join(sql for sql, _ in parts) or '1 = 0'})", [param for _, params in parts for param in params]
