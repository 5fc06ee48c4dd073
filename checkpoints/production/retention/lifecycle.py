"""Makes a plan of what to delete, and has it approved, once or as a standing policy."""

from datetime import timedelta
from itertools import islice
from typing import Any

from django.db import transaction
from django.db.models import Count, Q, Sum
from django.utils import timezone

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.core.errors import BadInput, Conflict, Problem, Unavailable
from agentdebug.core.fields import key_of
from agentdebug.core.parsing import parse_age
from agentdebug.masking import mask_text
from agentdebug.runs import queue
from agentdebug.runs.leases import Claim
from agentdebug.runs.models import Run
from agentdebug.runs.queue import enqueue
from checkpoints.production.common import source_writes
from checkpoints.production.models import Doomed, Prune, PruneState
from checkpoints.production.retention import erasure, parts, plans
from checkpoints.sources.stores import Store
from checkpoints.threads.registry import store_named

WORKING = (PruneState.PLANNING, PruneState.APPROVED, PruneState.DELETING)
_BEGUN = (PruneState.DELETING, PruneState.FINISHED, PruneState.STOPPED)
DELETED = "deleted"
_STORED_AT_ONCE = 2000
MAX_KEPT = 2**31 - 1


def check_terms(older_than: str, keep_last: int, every: str = "") -> timedelta:
    """Returns the age that a thread must have. Raises `BadInput` if one of the terms cannot be used."""
    if not 0 <= keep_last <= MAX_KEPT:
        raise BadInput("The number of checkpoints to keep must be 1 or more.")
    check_interval(every)
    return parse_age(older_than, "The age")


def check_interval(every: str) -> None:
    if every and parse_age(every, "The time between runs") < timedelta(minutes=1):
        raise BadInput("A standing policy runs at most once a minute.")


def _deletable(source: str) -> Store:
    store = store_named(source)
    if store.capabilities.delete:
        raise Conflict(store.capabilities.delete)
    return store


def propose(
    source: str,
    older_than: str,
    reason: str,
    *,
    keep_last: int = 0,
    every: str = "",
    by: User,
    wake_worker: bool = True,
) -> tuple[Prune, Run]:
    require(by, "operator", "propose to delete threads", Place(source))
    check_terms(older_than, keep_last, every)
    terms = {"older_than": older_than.strip(), "keep_last": keep_last, "every": every.strip()}
    return _create(_deletable(source), reason, by, wake_worker, thread_id="", **terms)


def propose_erasure(
    source: str, thread_id: str, reason: str, *, by: User, wake_worker: bool = True
) -> tuple[Prune, Run]:
    require(by, "operator", "propose to erase a thread", Place(source, thread_id))
    must_be_known(store := _deletable(source), thread_id)
    return _create(store, reason, by, wake_worker, thread_id=thread_id, erases=True)


def must_be_known(store: Store, thread_id: str) -> None:
    """Raises `NotFound` unless the source has the thread, or something is left to erase of it."""
    if not erasure.holds_anything(store, thread_id):
        with store.read() as reader:
            reader.extent(thread_id)


def _create(store: Store, reason: str, by: User, wake_worker: bool, **terms: Any) -> tuple[Prune, Run]:
    review.require_reason(reason)
    with transaction.atomic():
        place = {"source": store.name, "store": source_writes.store_key(store)}
        prune = Prune.objects.create(
            **place, state=PruneState.PLANNING, created_by=by, reason=mask_text(reason.strip()), **terms
        )
        actor = f"policy {prune.policy_id}" if prune.policy_id else by
        prune.audit(actor, "requested", reason=prune.reason, **terms_of(prune))
        lock = key_of("plan-prune", str(prune.policy_id or prune.pk))
        return prune, enqueue(
            "plan-prune",
            prune.pk,
            lock,
            "The policy's last plan is still being made.",
            prune.source,
            wake_worker=wake_worker,
        )


def store_for(prune: Prune) -> Store:
    store = _deletable(prune.source)
    if source_writes.store_key(store) != prune.store:
        raise Conflict(f"The source {prune.source!r} is now another database than when this was proposed.")
    return store


def make_plan(subject: str, claim: Claim) -> None:
    """Stores the plan, and puts it up for approval. A standing policy's plan is queued at once."""
    store = store_for(prune := Prune.find(subject))
    if not prune.erases:
        parts.plan_all(store, prune, claim)
    elif not (made := plans.plan_erasure(store, prune.thread_id)).doomed:
        why = [plans.REASONS[reason] for reason in made.kept] or ["is gone already"]
        raise Conflict(f"The thread {why[0]}, so it cannot be erased.")
    with claim.finishing():
        totals = plans.Totals()
        chosen = totals.add([made] if prune.erases else parts.results(prune))
        while rows := [Doomed(prune=prune, **thread._asdict()) for thread in islice(chosen, _STORED_AT_ONCE)]:
            Doomed.objects.bulk_create(rows)
        prune.parts.all().delete()
        if not totals.threads and not prune.every:
            prune.move(
                [PruneState.PLANNING],
                PruneState.FINISHED,
                plan=totals.as_json(),
                message="There was nothing to delete.",
            )
        elif policy := prune.policy:
            approval = {name: getattr(policy, name) for name in ("decided_by", "decided_at", "approver_ids")}
            if prune.move(
                [PruneState.PLANNING],
                PruneState.APPROVED,
                f"policy {policy.pk}",
                plan=totals.as_json(),
                digest=digest_of(prune),
                **approval,
            ):
                _queue(prune)
        else:
            review.open_review(prune, PruneState.PLANNING, digest_of(prune), plan=totals.as_json())


def terms_of(prune: Prune) -> dict[str, Any]:
    return {name: getattr(prune, name) or None for name in ("erases", "older_than", "keep_last", "every")}


def digest_of(prune: Prune) -> str:
    threads = list(prune.threads.order_by("pk").values_list("thread_id", "stamp"))
    return review.digest_of("prune", prune.pk, prune.store, prune.reason, terms_of(prune), threads)


def approve(prune: Prune, digest: str, *, by: User, wake_worker: bool = True) -> None:
    def start() -> None:
        if prune.every:
            prune.next_at = timezone.now() + parse_age(prune.every, "The time between runs")
            prune.save(update_fields=["next_at"])
        _queue(prune, wake_worker)

    review.approve(prune, digest, by, lambda: None, start)


def _queue(prune: Prune, wake_worker: bool = True) -> None:
    lock = key_of("prune", prune.store, prune.thread_id)
    enqueue(
        "prune",
        prune.pk,
        lock,
        "Another plan is being carried out on this source. Wait for it to end.",
        prune.source,
        wake_worker=wake_worker,
    )


def stop(prune: Prune, *, by: User) -> None:
    """Stops the prune from deleting any more. If it is a standing policy, this ends the policy."""
    require(by, "operator", f"stop prune {prune.pk}", prune.place)
    with transaction.atomic():
        if stood := Prune.objects.filter(pk=prune.pk).exclude(next_at=None).update(next_at=None):
            prune.audit(by, "policy_ended")
        stopped = [
            item
            for item in (prune, *prune.runs.filter(state__in=WORKING))
            if item.move(WORKING, PruneState.CANCELLED, by)
        ]
    for item in stopped:
        queue.cancel("plan-prune", item.pk)  # one that is deleting looks at its state between two locks
        item.parts.all().delete()
    if not (stood or stopped):
        raise Conflict(f"This prune is {prune.state}, so there is nothing to stop.")


def run_standing_policies() -> None:
    """Starts a plan for each policy that is due. A policy whose own first plan never began is ended."""
    policies = Prune.objects.exclude(next_at=None).exclude(state=PruneState.APPROVED).select_related("created_by")
    for policy in policies.filter(Q(next_at__lte=timezone.now()) | ~Q(state__in=_BEGUN)):
        due = Prune.objects.filter(pk=policy.pk, next_at=policy.next_at)
        try:
            if policy.state not in _BEGUN:
                raise Conflict(policy.message)
            store = store_for(policy)
            review.recheck_people(policy)
            with transaction.atomic():
                later = timezone.now() + parse_age(policy.every, "The time between runs")
                if due.update(next_at=later) and not policy.runs.filter(state__in=WORKING).exists():
                    terms = {"older_than": policy.older_than, "keep_last": policy.keep_last, "policy": policy}
                    _create(store, policy.reason, policy.created_by, True, thread_id="", **terms)
        except Unavailable:
            continue
        except Problem as problem:
            with transaction.atomic():
                if due.update(next_at=None, message=mask_text(f"The standing policy has ended. {problem}")):
                    policy.audit("worker", "policy_ended", message=str(problem))


def describe_thread(thread: Doomed | plans.Chosen) -> dict[str, Any]:
    figures = {"updated_at": thread.updated_at, "checkpoints": thread.checkpoints, "bytes": thread.size}
    return {"thread_id": thread.thread_id, **figures, "outcome": getattr(thread, "outcome", "") or None}


def brief(prune: Prune) -> dict[str, Any]:
    own = {"thread_id": prune.thread_id if prune.erases else None, "policy": prune.policy_id, "next_run": prune.next_at}
    return {**review.describe(prune), **terms_of(prune), **own, "plan": prune.plan or None}


def describe(prune: Prune) -> dict[str, Any]:
    done = prune.threads.filter(outcome=DELETED).aggregate(
        threads=Count("*"), count=Sum("checkpoints"), bytes=Sum("size")
    )
    spared = prune.threads.exclude(outcome__in=("", DELETED)).values_list("outcome").annotate(count=Count("*"))
    deleted = {"threads": done["threads"], "checkpoints": done["count"] or 0, "bytes": done["bytes"] or 0}
    return {**brief(prune), "deleted": deleted, "spared": dict(spared)}


def give_up(subject: str, problem: Problem) -> None:
    prune = Prune.find(subject)
    prune.parts.all().delete()
    if not prune.move([PruneState.PLANNING, PruneState.APPROVED], problem.ending, message=str(problem)):
        prune.move([PruneState.DELETING], PruneState.STOPPED, message=str(problem))
