"""Removes what agentdebug kept of a deleted thread. Who did what stays, in the records and in the audit log."""

from collections.abc import Collection, Sequence

from agentdebug.sdk import tables
from checkpoints.forks.erasure import copies_of, erase_forks
from checkpoints.production.common import source_writes
from checkpoints.production.models import Hold, HoldState, Member, Repair, Resume, Staged
from checkpoints.production.retention import aliases, source_rows
from checkpoints.sources.stores import Store
from checkpoints.threads import marks, remembered
from checkpoints.threads.index import heads, totals
from ledger import operations
from ledger.models import Settlement

ERASED = "Its thread has been erased."


def update_index(store: Store, thread_ids: Sequence[str]) -> None:
    """Drops the threads from the index. Where a replica still has them, the index does so once it has caught up."""
    remembered.forget(store.identity, thread_ids)
    if thread_ids:
        with store.catalogue() as (catalogue, reader):
            heads.update(index := heads.index_of(store), catalogue, reader, thread_ids)
        totals.update_now(index)  # the index's own probes will find nothing changed


def check_ledger(store: Store) -> None:
    """Raises, before anything is deleted, if `update_ledger` would be refused afterwards."""
    _forget_places(store, {"": ""})  # no step comes before this one


def update_ledger(store: Store, thread_ids: Sequence[str]) -> None:
    """Removes the ledger's links to the deleted checkpoints. The operations themselves stay on record."""
    with source_rows.of(store, thread_ids, write=True).opened() as rows:  # a replica may lag
        oldest = {thread_id: min(rows.links(thread_id, ""), default=None) for thread_id in thread_ids}
    _forget_places(store, oldest)


def writing_ledgers(store: Store) -> list[Store]:
    """Returns the sources whose ledgers are to be changed.

    An alias without a ledger of its own has it in this database, and may lack the credentials, so it is left out.
    """
    return [
        a
        for a in aliases.of(store)
        if a.config.may_have_ledger and (a is store or (a.config.ledger and a.config.allow_writes))
    ]


def _forget_places(store: Store, oldest: dict[str, str | None]) -> None:
    for alias in writing_ledgers(store):
        with operations.opened(alias.config, write=True) as session:
            for thread_id, checkpoint_id in oldest.items():
                if session:
                    tables.forget_places(session, thread_id, checkpoint_id)


def sandbox_copies(store: Store, thread_ids: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each source name and thread id under which the sandbox has copies of these threads."""
    # A hold on these threads would have kept them, so this one is on a namesake in another database.
    holds = Hold.objects.filter(state=HoldState.ACTIVE).exclude(store=source_writes.store_key(store))
    held = set(holds.values_list("source", "thread_id"))
    return [
        place
        for place, checkpoint_ids in copies_of(thread_ids).items()
        if place not in held and not aliases.is_anothers(store, *place, checkpoint_ids)
    ]


def forget(store: Store, thread_ids: Sequence[str], copies: list[tuple[str, str]]) -> None:
    """Blanks the threads' values in our own records, and erases their marks and forks."""
    Settlement.objects.filter(source__in=aliases.names(store), thread_id__in=thread_ids).update(result=None)
    theirs = {"store": source_writes.store_key(store), "thread_id__in": thread_ids}
    blank = {"findings": [], "details": "", "message": ERASED}
    Staged.objects.filter(repair__in=Repair.objects.filter(**theirs)).delete()
    Repair.objects.filter(**theirs).update(edits=[], rehearsal={}, decided=[], **blank)
    for resume in Resume.objects.filter(**theirs):
        plan: dict[str, object] = {**resume.plan, "questions": [], "reasons": [], "context": None}
        Resume.objects.filter(pk=resume.pk).update(answers={}, context=None, plan=plan, steps=[], **blank)
    marks.of_threads(store, thread_ids).delete()
    blank_members(aliases.names(store), thread_ids)
    for source, thread_id in copies:
        erase_forks(source, thread_id)


def blank_members(sources: Collection[str], thread_ids: Sequence[str]) -> None:
    """Blanks what batches kept of these threads: each context, and each reason for leaving a thread out."""
    members = Member.objects.filter(batch__source__in=sources, thread_id__in=thread_ids)
    members.update(context=None)
    members.exclude(left_out="").update(left_out=ERASED)
