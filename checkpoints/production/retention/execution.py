"""Carries out an approved plan, a few threads at a time, so that the application can go on writing."""

import time

from agentdebug.approvals import review
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import Conflict
from agentdebug.runs import dispatch
from agentdebug.runs.leases import Claim, HandBack
from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.production.models import Doomed, Prune, PruneState
from checkpoints.production.retention import erasure, local_copies, plans, source_rows
from checkpoints.production.retention import lifecycle as prunes
from checkpoints.production.retention.lifecycle import DELETED
from checkpoints.sources.stores import Store
from checkpoints.threads.index.heads import summarise

_THREADS_A_LOCK = 20
_PAUSE_SECONDS = 0.1  # between two locks, for the application
_STALE_SECONDS = 1  # after such a wait for the lock, what protects a thread is read again


def perform(subject: str, claim: Claim) -> None:
    prune = Prune.find(subject)
    store = prunes.store_for(prune)
    if prune.state == PruneState.APPROVED:
        if prunes.digest_of(prune) != prune.digest:
            raise Conflict("The plan is no longer the one that was approved. Propose it again.")
        review.must_still_hold(prune)
        prune.move([PruneState.APPROVED], PruneState.DELETING)
    while prune.state == PruneState.DELETING and (
        waiting := list(prune.threads.filter(outcome="").order_by("pk")[:_THREADS_A_LOCK])
    ):
        review.recheck_people(prune)
        claim.renew()
        local_copies.check_ledger(store)
        if prune.erases:
            erasure.check_ledgers(store, prune.thread_id)
        done, missing = _delete_some(store, prune.keep_last, waiting)
        gone = [thread.thread_id for thread in done if thread.outcome == DELETED]
        local_copies.update_ledger(store, gone)
        local_copies.update_index(store, gone)
        whole = [] if prune.keep_last else gone
        copies = local_copies.sandbox_copies(store, whole)
        with claim.transaction():
            Doomed.objects.bulk_update(done, ["outcome"])
            if gone:
                prune.audit("worker", "deleted", threads=gone)
            # A worker that died after its commit may have deleted them, before anything protected them.
            if unrecorded := sorted(missing - set(gone)):
                prune.audit("worker", "found_deleted", threads=unrecorded)
            local_copies.forget(store, whole, copies)
        if dispatch.draining.wait(_PAUSE_SECONDS):
            raise HandBack
        prune.refresh_from_db()
    erased = prune.erases and prune.threads.filter(outcome=DELETED).exists()
    left_to_do = erasure.erase(store, prune.thread_id) if erased else ""
    spared = prune.threads.exclude(outcome__in=("", DELETED)).first() if prune.erases else None
    with claim.finishing():
        message = f"The thread {plans.REASONS[spared.outcome]}, so it was not erased." if spared else left_to_do
        prune.move([PruneState.DELETING], PruneState.STALE if spared else PruneState.FINISHED, message=message)


def _delete_some(store: Store, keep_last: int, waiting: list[Doomed]) -> tuple[list[Doomed], set[str]]:
    """Deletes threads for as long as one lock may last. All that the plan rested on is checked again under it.

    Returns the threads that it got to, each with its outcome, and the ids of those that had left the source since the
    plan was made.
    """
    source = source_rows.of(store, [thread.thread_id for thread in waiting], write=True)
    spared, missing = plans.protected(store), set()
    with source.opened() as rows:
        asked_at = time.monotonic()
        source.keep_others_out()
        if time.monotonic() - asked_at > _STALE_SECONDS:
            return [], set()
        reader, until = Reader(rows, Decoder(aes_key())), time.monotonic() + source.seconds_at_a_stretch
        now = {summary.thread_id: summary for summary in summarise(rows, reader, [t.thread_id for t in waiting])}
        for number, thread in enumerate(waiting, 1):
            summary = now.get(thread.thread_id)
            only = plans.surplus(reader, thread.thread_id, keep_last)[0] if summary and keep_last else None
            if summary is None:  # only our copies are left
                thread.outcome = spared.get(thread.thread_id, DELETED)
                if thread.outcome == DELETED and not keep_last and not source.delete_remains(thread.thread_id):
                    thread.outcome = "moved"
                elif thread.checkpoints:
                    missing.add(thread.thread_id)
            elif only == [] and summary.updated_at == thread.updated_at:
                thread.outcome = DELETED  # by a worker that died after its commit
            elif reason := spared.get(thread.thread_id) or (plans.stamp_of(summary) != thread.stamp and "moved"):
                thread.outcome = reason
            else:
                thread.outcome = DELETED if source.delete(thread.thread_id, only) else "moved"
            if time.monotonic() > until:
                return waiting[:number], missing
    return waiting, missing
