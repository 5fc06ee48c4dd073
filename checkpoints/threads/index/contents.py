"""The index's slower pass, which examines a thread and stores its profile: its words, findings and tokens."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from django.db import connection, transaction

from agentdebug.core.fields import escaped
from agentdebug.core.priority import give_way
from checkpoints.doctor.case import Case, Entry
from checkpoints.doctor.diagnosis import TRIPS
from checkpoints.doctor.findings import Finding
from checkpoints.doctor.stalls import next_look
from checkpoints.history.values import Value
from checkpoints.sources.stores import Store
from checkpoints.threads import examination, marks, moving, secrets
from checkpoints.threads.index import filter_values, groups, words
from checkpoints.threads.index.profiles import Profile, profile_of
from checkpoints.threads.models import IndexedThread, Range, SourceIndex, Spending
from checkpoints.threads.usage import totals

_VERSION = ("id", "head_id", "all_checkpoints", "all_writes")
_CHANGED = ("examine_at", "summary", "details", "problems", "undecodable")
logger = logging.getLogger(__name__)


def examine(store: Store, index: SourceIndex, taken: Range, seconds: float) -> bool:
    """Examines the threads of a range for about `seconds`. Returns whether that was enough for all of them."""
    rows = IndexedThread.objects.filter(index=index, examine_at=taken.stamp)
    threads = {thread.thread_id: thread for thread in rows.order_by("-updated_at").defer("details", "summary")}
    # Marks and open calls are read after the range was made. One that is missed here takes its thread out of it.
    marked = marks.latest(store, list(threads))
    recorded = examination.with_confirmed(store, list(threads), _open_calls(index))
    profiles: dict[IndexedThread, Profile] = {}
    identity = store.identity
    with store.catalogue() as (catalogue, reader):
        until = 0.0
        for case in examination.cases(catalogue, reader, list(threads)):
            until = until or time.monotonic() + seconds
            give_way()
            thread = threads.pop(case.thread_id)
            case.operations, case.code = recorded[thread.thread_id], report_on(thread)
            with (
                secrets.hiding(case.reader, identity, thread.thread_id),
                moving.reading_only_the_new(catalogue, identity, case),
            ):
                profile = profiles[thread] = _profile(case)
            profile.take_mark(marked.get(thread.thread_id))
            thread.examine_at = min(filter(None, [next_look(case), moving.next_whole_reading(case)]), default=None)
            if threads and time.monotonic() > until:
                _store(index, taken, profiles, [])
                return False
    _store(index, taken, profiles, list(threads.values()))
    return True


def _profile(case: Case) -> Profile:
    """Returns the thread's profile. One thread that trips our code must not stop the index for all the others."""
    try:
        return profile_of(case, to_store=True)
    except (RecursionError, *TRIPS) as error:
        logger.exception("A thread could not be examined")
        message = f"An internal error stopped the examination of this thread ({type(error).__name__})."
        finding = Finding("unreadable", "problem", case.head.header.ref, message, "Please report it.")
        facets: dict[words.Facet, None] = {("check", finding.check): None}
        return Profile(case.head.header, [finding], [], {}, {}, facets, [""], [])


def _open_calls(index: SourceIndex) -> dict[str, list[Entry]]:
    ledger = SourceIndex.objects.get(pk=index.pk).marks.get("ledger", {})
    return {thread: [Entry(*fields) for fields in found] for thread, found in ledger.get("unknown", {}).items()}


def _store(
    index: SourceIndex, taken: Range, profiles: dict[IndexedThread, Profile], gone: Sequence[IndexedThread]
) -> None:
    """Stores the profiles of the threads that are still in the range."""
    # All that takes time is done before the transaction, for which every other writer of SQLite waits.
    texts = {thread: words.prepared(profile.words(), profile.texts) for thread, profile in profiles.items()}
    sightings = {thread: groups.sightings_of(thread, profile.findings) for thread, profile in profiles.items()}
    facets = (facet for profile in profiles.values() for facet in profile.facets)
    offered = filter_values.among(facets, [profile.metadata for profile in profiles.values()])
    for thread, profile in profiles.items():
        thread.summary, thread.details = profile.summary, profile.as_json()
        thread.problems = sum(finding.severity == "problem" for finding in profile.findings)
        thread.undecodable = any(finding.check == "unreadable" for finding in profile.findings)
    for thread in gone:
        thread.examine_at = None
    with transaction.atomic():
        in_range = IndexedThread.objects.filter(index=index, examine_at=taken.stamp).select_for_update()
        still = set(in_range.values_list("pk", flat=True))
        saved = save([thread for thread in profiles if thread.pk in still], *_CHANGED)
        emptied = save([thread for thread in gone if thread.pk in still], "examine_at")
        words.store({thread.pk: texts[thread] for thread in saved})
        _store_spending(index, {thread: profiles[thread] for thread in saved})
        index.lock()
        groups.record(index, {thread: sightings.get(thread, []) for thread in (*saved, *emptied)})
        if len(saved) < len(profiles):  # a value may be personal, and its thread may have been erased meanwhile
            facets = (facet for thread in saved for facet in profiles[thread].facets)
            offered = filter_values.among(facets, [profiles[thread].metadata for thread in saved])
        filter_values.add(index, offered)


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
