"""Chooses the threads of a batch, and stores the batch with that frozen set."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.db import transaction

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.core import encryption
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import BadInput, Conflict, NotFound
from agentdebug.core.fields import key_of
from agentdebug.launcher.projects import load_project
from agentdebug.masking import mask_text
from agentdebug.runs.queue import enqueue
from checkpoints.doctor.fixes import FIXABLE
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.batches import shapes
from checkpoints.production.common import source_writes
from checkpoints.production.models import Batch, BatchState, Member, Repair, RepairState
from checkpoints.production.repairs import proposals
from checkpoints.threads import inbox
from checkpoints.threads.edits import must_be_well_formed
from checkpoints.threads.models import IndexedThread

MAX_THREADS = 1000
MAX_PER_MINUTE = 6000

Frozen = Sequence[tuple[str, str]]
"""Each thread's id, and its head as it was when it was chosen. An empty head stands for whatever it is now."""


def chosen(
    source: str, *, group: int = 0, shape: str = "", repaired_by: int = 0, like: int = 0, thread_ids: Sequence[str] = ()
) -> tuple[Frozen, str, int]:
    """Returns the threads, where they came from, and how many there are.

    Where a group or a shape has more than a batch takes, those that have waited longest are returned.
    """
    if sum(map(bool, (group, shape, repaired_by, like, thread_ids))) != 1:
        raise BadInput("Give one of group, shape, repaired_by and thread_ids.")
    if group:
        return _of_group(source, group)
    if shape:
        threads = shapes.find(source, shape).threads
        return threads[::-1][:MAX_THREADS], f"the state shape {shape}", len(threads)
    if repaired_by:
        applied = Repair.objects.filter(batch=repaired_by, source=source, state=RepairState.APPLIED).order_by("pk")
        return (
            [(r.thread_id, r.head_id if r.ns else r.checkpoint_id) for r in applied],
            f"batch {repaired_by}",
            len(applied),
        )
    if like:
        if (earlier := Batch.find(like)).source != source:
            raise NotFound(f"That batch is not one of {source!r}.")
        left = [(member.thread_id, "") for member in batches.left_to_do(earlier)]
        return left, f"what batch {like} left undone", len(left)
    return [(thread_id, "") for thread_id in thread_ids], "a list of ids", len(thread_ids)


def _of_group(source: str, group_id: int) -> tuple[Frozen, str, int]:
    group = inbox.find_group(group_id)
    if group.index_id != inbox.standing(source).index.pk:
        raise NotFound(f"That group is not one of {source!r}.")
    found = IndexedThread.objects.filter(sighting__group=group).order_by("updated_at")[:MAX_THREADS]
    return list(found.values_list("thread_id", "head_id")), f"the inbox group “{group.text}”", group.count


def propose(
    source: str,
    threads: Frozen,
    origin: str,
    action: str,
    reason: str,
    request: dict[str, Any],
    *,
    per_minute: float = 30,
    failures_allowed: int = 0,
    include_uncertain: bool = False,
    pause_after_first: bool = False,
    contexts: Mapping[str, Mapping[str, Any]] | None = None,
    by: User,
) -> Batch:
    """Stores the batch and queues its preparation.

    `request` has what each repair is proposed with: `set`, `as_node`, `fix` or `migration`. `contexts` has the runtime
    context of each thread's resume.
    """
    require(by, "operator", "propose a batch", Place(source))
    project = load_project((store := source_writes.writable(source)).config)
    if why_not := store.capabilities.edit if action == "repair" else None:
        raise Conflict(why_not)
    review.require_reason(reason)
    request = {key: value for key, value in request.items() if value}
    if action not in ("repair", "resume") or (action == "repair") != bool(request):
        raise BadInput("A batch of repairs needs a fix, a migration or values to set. A batch of resumes takes none.")
    if request.get("fix", "stalled") not in FIXABLE:
        raise BadInput(f"fix must be one of: {', '.join(sorted(FIXABLE))}.")
    must_be_well_formed(list(request.get("set", {}).values()), "A value")
    if "migration" in request:
        proposals.check_migration(project, request["migration"])
    if not (0.01 <= per_minute <= MAX_PER_MINUTE and 0 <= failures_allowed <= MAX_THREADS):
        raise BadInput(
            f"The rate must be from 0.01 to {MAX_PER_MINUTE} a minute,"
            f" and the failures allowed from 0 to {MAX_THREADS}."
        )
    if not 0 < len(heads := dict(threads)) <= MAX_THREADS:
        raise BadInput(f"A batch takes from 1 to {MAX_THREADS:,} threads, and this has {len(heads):,}.")
    if (contexts := contexts or {}) and action != "resume":
        raise BadInput("Only a batch of resumes takes contexts.")
    if strangers := contexts.keys() - heads.keys():
        raise BadInput(f"There is a context for {min(strangers)!r}, which is not a thread of this batch.")
    if not all(type(context) is dict for context in contexts.values()):
        raise BadInput('Give each thread\'s context under its id, as in {"support-7": {"account": "acme"}}.')
    pace = {"per_minute": per_minute, "failures_allowed": failures_allowed, "pause_after_first": pause_after_first}
    with transaction.atomic():
        batch = Batch.objects.create(
            source=source,
            thread_id="",
            state=BatchState.PREPARING,
            created_by=by,
            reason=mask_text(reason.strip()),
            action=action,
            origin=mask_text(origin),
            request=request,
            encrypted_with=encryption.key_id() if aes_key() else "",
            include_uncertain=include_uncertain,
            **pace,
        )
        Member.objects.bulk_create(
            Member(batch=batch, thread_id=id_, head_id=head, context=contexts.get(id_)) for id_, head in heads.items()
        )
        batch.audit(by, "requested", reason=batch.reason, of=action, threads=len(heads), origin=batch.origin)
        enqueue(
            "prepare-batch",
            batch.pk,
            key_of("prepare-batch", str(batch.pk)),
            "This batch is being prepared already.",
            batch.source,
        )
    return batch
