"""Shares the planning of a prune among workers. Each takes one part of the threads at a time."""

import time
from collections.abc import Iterator
from functools import partial

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Q

from agentdebug import config
from agentdebug.core.parsing import parse_age
from agentdebug.runs import dispatch, pool
from agentdebug.runs.leases import Claim, HandBack, Lease, count_held, take_first
from checkpoints.history.reader import batched
from checkpoints.production.common import source_writes
from checkpoints.production.models import PlanPart, Prune, PruneState
from checkpoints.production.retention import plans
from checkpoints.sources.stores import Store
from checkpoints.threads.registry import store_named

_THREADS = 200
_FEW_PARTS = 10  # are planned in the time that other processes need to start
_LOOK_SECONDS = 0.2


def plan_all(store: Store, prune: Prune, claim: Claim) -> None:
    """Returns once every part is planned, here or by others. After a worker's death, the finished parts stand."""

    def must_stop() -> bool:
        return claim.lost.is_set() or dispatch.draining.is_set()

    if not prune.parts.exists():
        oldest_first = batched(store.thread_ids()[::-1], _THREADS)
        with claim.transaction():
            PlanPart.objects.bulk_create((PlanPart(prune=prune, thread_ids=ids) for ids in oldest_first), 100)
    while (waiting := prune.parts.filter(done=False)).exists():
        on_every_core = settings.EMBEDDED_WORKER and waiting.count() > _FEW_PARTS
        pool.repeat(partial(plan_next, prune.pk), pool.size_for(store.config) if on_every_core else 1, must_stop)
        if must_stop():
            raise HandBack
        time.sleep(_LOOK_SECONDS * waiting.exists())


def help_with_plans() -> None:
    """Plans parts of the prunes that other workers have begun."""
    planning = Prune.objects.filter(state=PruneState.PLANNING, source__in=list(config.sources()), parts__done=False)
    for prune_id in planning.values_list("pk", flat=True).distinct():
        pool.repeat(partial(plan_next, prune_id), 1, dispatch.draining.is_set)


def plan_next(prune_id: int) -> bool:
    """Takes a part and plans it. Returns False if there was none to take."""
    store = store_named((prune := Prune.objects.get(pk=prune_id)).source)
    if source_writes.store_key(store) != prune.store or (part := _take(prune, store.config.max_readers)) is None:
        return False
    # Every part has the same limit, however late it is planned.
    before = (prune.created_at - parse_age(prune.older_than, "The age")).timestamp()
    lease = Lease(PlanPart.objects.filter(pk=part.pk, done=False))
    try:
        with lease.kept():
            made = plans.plan(store, part.thread_ids, before, prune.keep_last)
    except Exception:
        lease.release(0)
        raise
    lease.release(0, done=True, thread_ids=[], doomed=made.doomed, kept=made.kept)
    return True


@transaction.atomic
def _take(prune: Prune, max_readers: int) -> PlanPart | None:
    if not Prune.objects.select_for_update(no_key=True).filter(pk=prune.pk, state=PruneState.PLANNING).first():
        return None
    waiting = prune.parts.filter(done=False)
    return take_first(waiting) if count_held(waiting) < max_readers else None


def results(prune: Prune) -> Iterator[plans.Plan]:
    """Yields the plan of each part, the oldest threads first."""
    for doomed, kept in prune.parts.order_by("pk").values_list("doomed", "kept").iterator(20):
        yield plans.Plan([plans.Chosen(*thread) for thread in doomed], kept)


def percent_done(prune: Prune) -> int | None:
    """Returns how much of the plan is made, or None until the threads are listed."""
    counts = prune.parts.aggregate(all=Count("pk"), done=Count("pk", filter=Q(done=True)))
    return 100 * counts["done"] // counts["all"] if counts["all"] else None
