"""Removes what we ourselves kept of a deleted thread. Who did what stays, in the records and in the audit log."""

from collections.abc import Sequence
from itertools import product

from django.db import connection

from agentdebug.sdk import tables
from checkpoints.forks.erasing import erase_forks
from checkpoints.forks.models import Fork, Replayed
from checkpoints.repairs import fence, writing
from checkpoints.repairs.models import Hold, Member, Repair, Resume, Staged
from checkpoints.repairs.retention import aliases
from checkpoints.sources.stores import Store
from checkpoints.threads.index import counting, heads
from ledger import operations
from ledger.models import Settlement

_ERASED = "Its thread has been erased."


def update_index(store: Store, thread_ids: Sequence[str]) -> None:
    """Where a replica still has them, the index drops them once it has caught up."""
    if thread_ids:
        with store.catalogue() as (catalogue, reader):
            heads.update(index := heads.index_of(store), catalogue, reader, thread_ids)
        counting.update_now(index)  # the index's own probes will find nothing changed


def check_ledger(store: Store) -> None:
    """Raises now, with nothing deleted, if `update_ledger` would be refused afterwards."""
    _forget_places(store, {"": ""})  # no step comes before this one


def update_ledger(store: Store, thread_ids: Sequence[str]) -> None:
    """Operations stay on record. The places in the thread that they were called from go with those places."""
    with fence.connected(store, write=True) as (_, rows):  # a replica may lag
        oldest = {thread_id: min(rows.links(thread_id, ""), default=None) for thread_id in thread_ids}
    _forget_places(store, oldest)


def _forget_places(store: Store, oldest: dict[str, str | None]) -> None:
    for alias in aliases.of(store):
        # One without a ledger of its own has it in this database, and may lack the credentials.
        if alias is store or (alias.config.ledger and alias.config.allow_writes):
            with operations.opened(alias.config, write=True) as session:
                for thread_id, checkpoint_id in oldest.items():
                    if session:
                        tables.forget_places(session, thread_id, checkpoint_id)


def holds_copies(store: Store, thread_id: str) -> bool:
    names, theirs = aliases.names(store), {"thread_id": thread_id}
    kept = (
        *(model.objects.filter(**theirs, store=writing.store_key(store)) for model in (Repair, Resume)),
        *(model.objects.filter(**theirs, source__in=names) for model in (Fork, Settlement)),
        Replayed.objects.filter(**theirs, replay__source__in=names),
    )
    return any(rows.exists() for rows in kept)


def forget(store: Store, thread_ids: Sequence[str]) -> None:
    theirs = {"store": writing.store_key(store), "thread_id__in": thread_ids}
    names = aliases.names(store)
    blank = {"findings": [], "details": "", "message": _ERASED}
    Staged.objects.filter(repair__in=Repair.objects.filter(**theirs)).delete()
    Repair.objects.filter(**theirs).update(edits=[], rehearsal={}, **blank)
    for resume in Resume.objects.filter(**theirs):
        plan: dict[str, object] = {**resume.plan, "questions": [], "reasons": [], "context": None}
        Resume.objects.filter(pk=resume.pk).update(answers={}, context=None, plan=plan, **blank)
    Member.objects.filter(batch__source__in=names, thread_id__in=thread_ids).exclude(left_out="").update(
        left_out=_ERASED
    )
    # These go by the source's name, which may once have stood for another database.
    held = set(Hold.objects.filter(state="active", source__in=names).values_list("source", "thread_id"))
    for name, thread_id in set(product(names, thread_ids)) - held:
        Settlement.objects.filter(source=name, thread_id=thread_id).update(result=None)
        erase_forks(name, thread_id)


def compact_index() -> None:
    """SQLite's full-text index keeps a deleted row's words until it is merged."""
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("PRAGMA secure_delete = ON")
            cursor.execute("INSERT INTO threads_text (threads_text) VALUES ('optimize')")
