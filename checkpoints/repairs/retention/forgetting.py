"""Removes what we ourselves kept of a deleted thread. Who did what stays, in the records and in the audit log."""

from collections.abc import Sequence

from django.db import connection

from agentdebug.sdk import tables
from checkpoints.forks.erasing import erase_forks
from checkpoints.repairs import fence, writing
from checkpoints.repairs.models import Member, Repair, Resume, Staged
from checkpoints.sources.stores import Store
from checkpoints.threads.index import heads
from ledger import operations
from ledger.models import Settlement

_ERASED = "Its thread has been erased."


def update_index(store: Store, thread_ids: Sequence[str]) -> None:
    """Where a replica still has them, the index drops them once it has caught up."""
    if thread_ids:
        with store.catalogue() as (catalogue, reader):
            heads.update(heads.index_of(store), catalogue, reader, thread_ids)


def update_ledger(store: Store, thread_ids: Sequence[str]) -> None:
    """Operations stay on record. The places in the thread that they were called from go with those places."""
    with fence.connected(store, write=True) as (_, rows):  # a replica may lag
        oldest = {thread_id: min(rows.links(thread_id, ""), default=None) for thread_id in thread_ids}
    with operations.opened(store.config, write=True) as session:
        if session is None:
            return
        for thread_id, checkpoint_id in oldest.items():
            tables.forget_places(session, thread_id, checkpoint_id)


def forget(store: Store, thread_ids: Sequence[str]) -> None:
    theirs = {"store": writing.store_key(store), "thread_id__in": thread_ids}
    blank = {"findings": [], "details": "", "message": _ERASED}
    Staged.objects.filter(repair__in=Repair.objects.filter(**theirs)).delete()
    Repair.objects.filter(**theirs).update(edits=[], rehearsal={}, **blank)
    for resume in Resume.objects.filter(**theirs):
        plan = {**resume.plan, "questions": [], "reasons": []}
        Resume.objects.filter(pk=resume.pk).update(answers={}, plan=plan, **blank)
    Member.objects.filter(batch__source=store.name, thread_id__in=thread_ids).exclude(left_out="").update(
        left_out=_ERASED
    )
    Settlement.objects.filter(source=store.name, thread_id__in=thread_ids).update(result=None)
    for thread_id in thread_ids:
        erase_forks(store.name, thread_id)


def compact_index() -> None:
    """SQLite's full-text index keeps a deleted row's words until it is merged."""
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("PRAGMA secure_delete = ON")
            cursor.execute("INSERT INTO threads_text (threads_text) VALUES ('optimize')")
