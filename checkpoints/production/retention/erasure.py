"""Erases all that the ledger and people have said of a thread, beyond what goes with any deleted thread."""

from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connection, transaction
from django.db.models import Max, Q, QuerySet

from agentdebug.access import audit
from agentdebug.access.models import AuditEntry
from agentdebug.access.records import Record
from agentdebug.core import sqlite_files
from agentdebug.core.addresses import SqliteAddress
from agentdebug.core.errors import Conflict
from agentdebug.core.fields import key_of
from agentdebug.runs.models import Run
from checkpoints.production.common import source_writes
from checkpoints.production.models import Batch, Hold, Member, Prune, PruneState, Quarantine, Repair, Resume, lock_of
from checkpoints.production.retention import aliases, local_copies, source_rows
from checkpoints.sources.stores import Store
from checkpoints.threads import marks
from checkpoints.threads.index import heads
from checkpoints.threads.models import DroppedThread, IndexedThread
from ledger import erasure
from ledger.models import Compensation, Settlement

_MAX_REWRITTEN_BYTES = 100 * 10**6  # LangGraph's saver gives up after waiting 5 s to write
_OF_A_STORE = (Repair, Resume, Hold, Prune)
# A resume may never have had a reason, so its other fields tell whether it was erased.
_BLANK: dict[type[Record], Q] = {Resume: Q(reason="", answers={}, context=None, steps=[])}
_RUNS: dict[type[Record], tuple[str, ...]] = {
    Repair: ("stage", "apply"),
    Resume: ("check", "resume"),
    Settlement: ("settle",),
    Compensation: ("compensate",),
}


def holds_anything(store: Store, thread_id: str) -> bool:
    """Tells whether anything is left to erase of a thread that has gone from its source."""
    named = Q(source__in=_names(store, thread_id), thread_id=thread_id)
    records = [*_records(store, thread_id), Settlement.objects.filter(named), Compensation.objects.filter(named)]
    return (
        any(rows.exclude(_BLANK.get(rows.model, Q(reason=""))).exists() for rows in records if rows.model is not Prune)
        or Prune.objects.filter(
            store=source_writes.store_key(store), thread_id=thread_id, state=PruneState.STOPPED
        ).exists()
        or _was_indexed(store, thread_id)
        or marks.of_threads(store, [thread_id]).exists()
        or bool(local_copies.sandbox_copies(store, [thread_id]))
        or any(erasure.knows(alias.config, thread_id) for alias in aliases.of(store))
        or source_rows.anything_left(store, thread_id)
    )


def _was_indexed(store: Store, thread_id: str) -> bool:
    place = {"index": heads.index_of(store), "key": key_of(thread_id)}
    return any(model.objects.filter(**place).exists() for model in (IndexedThread, DroppedThread))


def check_ledgers(store: Store, thread_id: str) -> None:
    """Raises `Conflict`, before anything is deleted, if a ledger would have to keep the thread's text."""
    written = [alias.config.ledger_address() for alias in local_copies.writing_ledgers(store)]
    for alias in aliases.of(store):
        if (
            alias.config.ledger
            and alias.config.ledger_address() not in written
            and erasure.knows(alias.config, thread_id)
        ):
            raise Conflict(f"The ledger of {alias.name!r} has calls of this thread. Give that source allow_writes.")


def erase(store: Store, thread_id: str) -> str:
    """Erases the traces of a deleted thread, and can be repeated. Returns what a file's owner has left to do."""
    source_rows.erase_orphans(store, thread_id)
    ledgers = [alias.config for alias in local_copies.writing_ledgers(store)]
    names, batches = _names(store, thread_id), _spent_batches(store, thread_id)
    # These are filed under the thread that began the operation, which may be another.
    theirs = Q(source__in=names, thread_id=thread_id)
    theirs |= Q(operation_id__in=[id_ for ledger in ledgers for id_ in erasure.operation_ids(ledger, thread_id)])
    settlements, compensations = Settlement.objects.filter(theirs), Compensation.objects.filter(theirs)
    with transaction.atomic():
        for rows in (*_records(store, thread_id), batches, settlements, compensations):
            _blank(rows)
        settlements.update(result=None)
        compensations.update(details="")
        Repair.objects.filter(store=source_writes.store_key(store), thread_id=thread_id).update(origin="")
        local_copies.blank_members(names, [thread_id])
        batches.update(request={}, origin="")
        audit.erase(_entries(store, thread_id, names, [batches, settlements, compensations]))
    for ledger in ledgers:
        erasure.erase(ledger, thread_id)
    return _wipe_files(store)


def _names(store: Store, thread_id: str) -> set[str]:
    """Returns what the database is called, and what it was called when the thread's records were made."""
    ours = {"store": source_writes.store_key(store), "thread_id": thread_id}
    found = aliases.names(store)
    for model in _OF_A_STORE:
        found.update(model.objects.filter(**ours).values_list("source", flat=True))
    used = {audit.details_of(entry).get("source", "") for entry in AuditEntry.objects.filter(thread_id=thread_id)}
    theirs = {source for rows in _of_namesakes(store, thread_id) for source in rows.values_list("source", flat=True)}
    return found | {name for name in used - theirs if not aliases.is_anothers(store, name, thread_id)}


def _records(store: Store, thread_id: str) -> list[QuerySet[Any]]:
    key = source_writes.store_key(store)
    return [
        *(model.objects.filter(store=key, thread_id=thread_id) for model in _OF_A_STORE),
        Quarantine.objects.filter(key=lock_of(key, thread_id)),
    ]


def _of_namesakes(store: Store, thread_id: str) -> list[QuerySet[Any]]:
    """Returns the records of the threads that have this id in other databases."""
    key = source_writes.store_key(store)
    return [model.objects.filter(thread_id=thread_id).exclude(store=key) for model in _OF_A_STORE]


def _spent_batches(store: Store, thread_id: str) -> QuerySet[Batch]:
    """Returns the batches whose last thread this is. A batch's reason and values belong to all of its threads."""
    ours = Q(repair__store=source_writes.store_key(store)) | Q(resume__store=source_writes.store_key(store))
    members = Member.objects.filter(ours | Q(batch__source__in=aliases.names(store)), thread_id=thread_id)
    with source_rows.of(store, [], write=True).opened() as rows:  # a replica may lag
        spent = [
            batch_id
            for batch_id in members.values_list("batch_id", flat=True)
            if not any(
                rows.extent(other, "")
                for other in Member.objects.filter(batch_id=batch_id).values_list("thread_id", flat=True)
            )
        ]
    return Batch.objects.filter(pk__in=spent)


def _blank(rows: QuerySet[Any]) -> None:
    """Blanks the records' reasons and messages, and the errors of their runs, which may quote the thread too."""
    rows.update(reason="", message=local_copies.ERASED)
    subjects = [str(pk) for pk in rows.values_list("pk", flat=True)]
    Run.objects.filter(kind__in=_RUNS.get(rows.model, ()), subject__in=subjects).update(error="")


def _entries(store: Store, thread_id: str, names: set[str], also: list[QuerySet[Any]]) -> list[AuditEntry]:
    """Returns the audit entries of the thread, and those of the records in `also`.

    A name may have stood for another database too, whose records keep their entries.
    """
    theirs = {
        (rows.model._meta.model_name, pk)
        for rows in _of_namesakes(store, thread_id)
        for pk in rows.values_list("pk", flat=True)
    }
    spent = {(record.kind, record.pk) for rows in also for record in rows}
    kinds = {f"{kind}." for kind, _ in spent}
    found = []
    for entry in AuditEntry.objects.filter(
        reduce(or_, (Q(action__startswith=kind) for kind in kinds), Q(thread_id=thread_id))
    ):
        details = audit.details_of(entry)
        record = entry.action.partition(".")[0], details.get("id")
        if record in spent or (
            entry.thread_id == thread_id and details.get("source", "") in names and record not in theirs
        ):
            found.append(entry)
    return found


def _wipe_files(store: Store) -> str:
    """Rewrites the SQLite files, so that no freed page keeps the thread. Returns a note for each that is too large."""
    if connection.vendor == "sqlite":
        dropped = DroppedThread.objects.aggregate(last=Max("pk"))["last"] or 0
        with connection.cursor() as cursor:  # the text index keeps a deleted row's words until it is merged
            cursor.execute("INSERT INTO threads_text (threads_text) VALUES ('optimize')")
        sqlite_files.wipe(Path(str(settings.DATABASES["default"]["NAME"])))
        DroppedThread.objects.filter(pk__lte=dropped).delete()
    ledgers = (alias.config.ledger_address(write=True) for alias in local_copies.writing_ledgers(store))
    addresses = store.config.location(write=True), *ledgers
    too_large = []
    for path in {address.path for address in addresses if isinstance(address, SqliteAddress) and address.path.exists()}:
        if path.stat().st_size > _MAX_REWRITTEN_BYTES:
            too_large.append(path.name)
            sqlite_files.empty_log(path)
        else:
            sqlite_files.wipe(path)
    return " ".join(
        f"{name} is too large to rewrite while the agent runs, and may hold older copies of the deleted rows."
        " Run VACUUM on it when the agent is idle."
        for name in too_large
    )
