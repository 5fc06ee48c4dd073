"""The index's first pass, which makes one row for each thread from its head alone."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django.db import connection, transaction

from agentdebug.core.fields import key_of
from agentdebug.masking import mask_text
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Header
from checkpoints.sources.base.protocols import Catalogue
from checkpoints.sources.stores import Store
from checkpoints.threads.index import filter_values, groups, words
from checkpoints.threads.models import DroppedThread, IndexedThread, SourceIndex

# Values of `examine_at` that are always due. Unfinished threads go first.
AT_ONCE, AFTERWARDS = 0.0, 1.0
NAME_LENGTH = 200


class Summary(NamedTuple):
    thread_id: str
    status: str
    head_id: str
    node: str
    graph: str
    checkpoint_count: int
    all_checkpoints: int
    all_writes: int
    updated_at: float


def index_of(store: Store) -> SourceIndex:
    return SourceIndex.objects.get_or_create(key=_key_of(store))[0]


def _key_of(store: Store) -> str:
    return key_of(store.identity)


def graph_name(header: Header) -> str:
    names = (header.metadata.get(key) for key in ("graph_id", "lc_agent_name"))
    return next((name for name in names if type(name) is str), "")


def summarise(catalogue: Catalogue, reader: Reader, thread_ids: Sequence[str]) -> list[Summary]:
    heads = catalogue.heads(thread_ids)
    summaries = []
    for head, step in zip(heads, reader.steps([head.header for head in heads]), strict=True):
        status, task = step.verdict()
        node, graph = (mask_text(name)[:NAME_LENGTH] for name in (task.name if task else "", graph_name(head.header)))
        thread_id, counts = head.header.ref.thread_id, (head.checkpoint_count, *head.tally)
        summaries.append(Summary(thread_id, status, step.id, node, graph, *counts, _time_of(reader, step)))
    return summaries


def _time_of(reader: Reader, step: Step) -> float:
    if step.time:
        return step.time.timestamp()
    try:
        return datetime.fromisoformat(reader.states.at(step.header.ref, ()).created_at or "").timestamp()
    except ValueError:
        return 0


def update(index: SourceIndex, catalogue: Catalogue, reader: Reader, thread_ids: Sequence[str]) -> None:
    """Reads these threads again. Those that are gone leave the index."""
    store(index, thread_ids, summarise(catalogue, reader, thread_ids))


def store(index: SourceIndex, thread_ids: Sequence[str], summaries: Sequence[Summary]) -> None:
    """Stores what was read of these threads. Those without a summary leave the index."""
    rows = [
        IndexedThread(
            index_id=index.pk,
            key=key_of(summary.thread_id),
            examine_at=AFTERWARDS if summary.status == "done" else AT_ONCE,
            code_due=summary.status != "done",
            **summary._asdict(),
        )
        for summary in summaries
    ]
    changing = [*Summary._fields[1:], "examine_at", "code_due"]
    with transaction.atomic():
        IndexedThread.objects.bulk_create(
            rows, update_conflicts=True, unique_fields=["index", "key"], update_fields=changing
        )
        if gone := set(thread_ids) - {summary.thread_id for summary in summaries}:
            leaving = IndexedThread.objects.filter(index=index, key__in=[key_of(thread_id) for thread_id in gone])
            groups.forget(index, list(leaving.select_for_update()))
            words.forget([thread.pk for thread in leaving])
            if connection.vendor == "sqlite":
                DroppedThread.objects.bulk_create(DroppedThread(index=index, key=thread.key) for thread in leaving)
            if leaving.delete()[0]:
                filter_values.drop_unused(index)


def row_for(store: Store, head: Step, checkpoints: int) -> IndexedThread | None:
    """Returns the row of a thread that was just read from its source, and corrects a row that had fallen behind."""
    thread_id = head.header.ref.thread_id
    rows = IndexedThread.objects.filter(index__key=_key_of(store), key=key_of(thread_id))
    if (row := rows.first()) and (row.head_id, row.status, row.checkpoint_count) == (head.id, head.status, checkpoints):
        return row
    with store.catalogue() as (catalogue, reader):
        update(index_of(store), catalogue, reader, [thread_id])
    return rows.first()
