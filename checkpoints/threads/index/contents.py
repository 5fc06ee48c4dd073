"""The index's slower pass, which examines a thread and stores its profile: its words, findings and tokens."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from django.db import connection, transaction

from agentdebug.core.fields import escaped
from agentdebug.core.priority import give_way
from checkpoints.doctor.case import Entry
from checkpoints.doctor.stalls import next_look
from checkpoints.history.values import Value
from checkpoints.sources.stores import Store
from checkpoints.threads import marks, secrets
from checkpoints.threads.examination import cases
from checkpoints.threads.index import filter_values, groups, words
from checkpoints.threads.index.profiles import Profile, profile_of
from checkpoints.threads.models import IndexedThread, SourceIndex, Spending
from checkpoints.threads.usage import totals

_BATCH = 250
_VERSION = ("id", "head_id", "all_checkpoints", "all_writes")


def examine(
    store: Store, index: SourceIndex, ledger: Callable[[list[str]], dict[str, list[Entry]]], seconds: float
) -> bool:
    """Examines the threads that are due, for about `seconds`. Returns whether any thread was due."""
    due = IndexedThread.objects.filter(index=index, examine_at__lte=time.time()).order_by("examine_at", "-updated_at")
    profiles: dict[IndexedThread, Profile | None] = {}
    with store.catalogue() as (catalogue, reader):
        threads = {thread.thread_id: thread for thread in due[: min(_BATCH, catalogue.threads_at_once)]}
        recorded = ledger(list(threads)) if threads else {}
        until = 0.0
        for case in cases(catalogue, reader, list(threads)):
            until = until or time.monotonic() + seconds
            give_way()
            thread = threads[case.thread_id]
            case.operations, case.code = recorded[thread.thread_id], report_on(thread)
            with secrets.hiding(reader, index.key, thread.thread_id):
                profiles[thread] = profile_of(case, to_store=True)
            thread.examine_at = next_look(case)
            if time.monotonic() > until:
                break
        else:
            for gone in set(threads.values()) - profiles.keys():
                profiles[gone], gone.examine_at = None, None
    if profiles:
        _store(store, index, profiles)
    return bool(profiles)


@transaction.atomic
def _store(store: Store, index: SourceIndex, profiles: dict[IndexedThread, Profile | None]) -> None:
    # The rows are locked before the marks are read. So a mark that is missed here makes its thread due again.
    saved = save(list(profiles), "examine_at")
    marked = marks.latest(store, [thread.thread_id for thread in saved])
    current = {thread: profile for thread in saved if (profile := profiles[thread])}
    for thread, profile in current.items():
        profile.take_mark(marked.get(thread.thread_id))
        thread.summary, thread.details = profile.summary, profile.as_json()
        thread.problems = sum(finding.severity == "problem" for finding in profile.findings)
        thread.undecodable = any(finding.check == "unreadable" for finding in profile.findings)
    save(list(current), "summary", "details", "problems", "undecodable")
    groups.record(index, {thread: current[thread].findings if thread in current else [] for thread in saved})
    words.store({thread.pk: (profile.words(), profile.texts) for thread, profile in current.items()})
    facets = (facet for profile in current.values() for facet in profile.facets)
    filter_values.add(index, facets, [profile.metadata for profile in current.values()])
    _store_spending(index, current)


def _store_spending(index: SourceIndex, profiles: dict[IndexedThread, Profile]) -> None:
    Spending.objects.filter(thread__in=[thread.pk for thread in profiles]).delete()
    columns = ["index_id", "thread_id", "day", "model", "node", *totals.FIGURES]
    rows = [
        (index.pk, thread.pk, day, escaped(model), escaped(node), *figures)
        for thread, profile in profiles.items()
        for day, model, node, *figures in totals.rows_for(profile.spent)
    ]
    with connection.cursor() as cursor:
        places = ", ".join(["%s"] * len(columns))
        cursor.executemany(f"INSERT INTO {Spending._meta.db_table} ({', '.join(columns)}) VALUES ({places})", rows)


def save(threads: Sequence[IndexedThread], *names: str) -> list[IndexedThread]:
    """Stores these fields and returns the saved threads. A thread that moved since it was read stays due."""
    fields: list[Any] = [IndexedThread._meta.get_field(name) for name in (*names, *_VERSION)]
    assigned, same = (
        separator.join(f"{name} = %s" for name in part) for separator, part in ((", ", names), (" AND ", _VERSION))
    )
    saved = []
    with connection.cursor() as cursor:  # building a query for each row would take longer than reading its thread
        for thread in threads:
            values = [field.get_prep_value(getattr(thread, field.name)) for field in fields]
            cursor.execute(f"UPDATE {IndexedThread._meta.db_table} SET {assigned} WHERE {same}", values)
            saved += [thread] * cursor.rowcount
    return saved


def report_on(thread: IndexedThread) -> dict[str, Value] | None:
    """Returns what today's code made of the thread, or None if that report is about an earlier head."""
    report: dict[str, Value] | None = thread.code_report
    return report if report and report["head_id"] == thread.head_id else None
