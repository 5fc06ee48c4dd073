"""Many threads at once: a frozen set, each prepared by itself, one approval, and then one thread after another."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from agentdebug.access import places
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.core import encryption
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import BadInput, Conflict, NotFound, Problem, Unavailable
from agentdebug.core.fields import key_of
from agentdebug.launcher.projects import load_project
from agentdebug.masking import mask, mask_text
from agentdebug.runs import queue
from agentdebug.runs.leases import Claim, HandBack
from agentdebug.runs.queue import enqueue
from checkpoints.doctor.fixes import FIXABLE
from checkpoints.history.paths import read_path
from checkpoints.production.batches import shapes
from checkpoints.production.common import interventions, source_writes
from checkpoints.production.models import Batch, BatchState, Member, Repair, RepairState, Resume, ResumeState
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import proposals
from checkpoints.production.resumes import lifecycle as resumes
from checkpoints.threads import inbox
from checkpoints.threads.edits import must_be_well_formed
from checkpoints.threads.models import IndexedThread

MAX_THREADS = 1000
WORKING = (BatchState.PREPARING, BatchState.APPROVED, BatchState.RUNNING)
_PREPARED_AT_ONCE = 3  # so that forks and single repairs still get a turn
_PAUSE_SECONDS = 0.2
# The states of its threads' records. A state that repairs and resumes share is named once.
_PREPARING = (RepairState.REHEARSING, ResumeState.CHECKING)
_UNDER_WAY = (RepairState.APPROVED, RepairState.APPLYING, ResumeState.RUNNING, ResumeState.CANCELLING)
_SUCCEEDED = (RepairState.APPLIED, ResumeState.FINISHED, ResumeState.INTERRUPTED)
_UNTOUCHED = (ResumeState.STALE, ResumeState.REJECTED, ResumeState.CANCELLED)
OPEN = {True: ("queued", *_PREPARING), False: ("ready", *_UNDER_WAY)}  # by whether the batch is being prepared
_REPAIR_KEYS = {"set": "values", "as_node": "as_node", "fix": "fix", "migration": "migration"}

Frozen = Sequence[tuple[str, str]]
"""Each thread's id, and its head as it was when it was chosen. An empty head stands for whatever it is now."""


def chosen(
    source: str, *, group: int = 0, shape: str = "", repaired_by: int = 0, thread_ids: Sequence[str] = ()
) -> tuple[Frozen, str, int]:
    """The threads, where they came from, and how many there are. Of too many, those that have waited longest."""
    if sum(map(bool, (group, shape, repaired_by, thread_ids))) != 1:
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
    """`request` has what each repair is proposed with: `set`, `as_node`, `fix` or `migration`.

    `contexts` has the runtime context of each thread's resume.
    """
    require(by, "operator", "propose a batch", Place(source))
    project = load_project(source_writes.writable(source).config)
    review.require_reason(reason)
    request = {key: value for key, value in request.items() if value}
    if action not in ("repair", "resume") or (action == "repair") != bool(request):
        raise BadInput("A batch of repairs needs a fix, a migration or values to set. A batch of resumes takes none.")
    if request.get("fix", "stalled") not in FIXABLE:
        raise BadInput(f"fix must be one of: {', '.join(sorted(FIXABLE))}.")
    must_be_well_formed(list(request.get("set", {}).values()), "A value")
    if "migration" in request:
        proposals.check_migration(project, request["migration"])
    if not (0.01 <= per_minute <= 6000 and 0 <= failures_allowed <= MAX_THREADS):
        raise BadInput(
            f"The rate must be from 0.01 to 6000 a minute, and the failures allowed from 0 to {MAX_THREADS}."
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
            "It is being prepared already.",
            batch.source,
        )
    return batch


def members_of(batch: Batch) -> QuerySet[Member]:
    return batch.members.select_related("repair", "resume").order_by("pk")


def _records(batch: Batch) -> QuerySet[Any]:
    return (Repair if batch.action == "repair" else Resume).objects.filter(batch=batch).order_by("pk")


def _ready(batch: Batch) -> QuerySet[Any]:
    records = _records(batch)
    return records.filter(state=records.model.states.PROPOSED)


def _until(done: Callable[[Batch], bool], subject: str) -> None:
    """All progress is in the database, so a batch that waits for its threads keeps no worker's place."""
    if not done(Batch.find(subject)):
        raise HandBack(_PAUSE_SECONDS)


def prepare(subject: str, claim: Claim) -> None:
    def done(batch: Batch) -> bool:
        if batch.state != BatchState.PREPARING:
            _withdraw(batch)
            return True
        busy = _records(batch).filter(state__in=_PREPARING).count()
        waiting = list(batch.members.filter(left_out="", repair=None, resume=None).order_by("pk")[:_PREPARED_AT_ONCE])
        for member in waiting[: max(0, _PREPARED_AT_ONCE - busy)]:
            with places.hiding(Place(batch.source, member.thread_id), at_once=True):
                _propose_member(batch, member, claim)
        if not (busy or waiting):
            _open_review(batch, claim)
        return not (busy or waiting)

    _until(done, subject)


def _propose_member(batch: Batch, member: Member, claim: Claim) -> None:
    common: dict[str, Any] = {"reason": batch.reason, "head": member.head_id, "by": batch.created_by, "batch": batch}
    try:
        record = _records(batch).filter(thread_id=member.thread_id).first()  # from a worker that died just then
        if batch.action == "resume":
            member.resume = record or resumes.propose(
                batch.source, member.thread_id, {}, context=member.context, **common
            )
        else:
            asked = {"values": {}, **{_REPAIR_KEYS[key]: value for key, value in batch.request.items()}}
            member.repair = record or proposals.propose(batch.source, member.thread_id, **asked, **common)
    except Unavailable:
        raise
    except Problem as problem:
        member.left_out = mask_text(str(problem))
    with claim.transaction():
        member.save()


def _doubt(batch: Batch, record: Repair | Resume) -> str:
    """Nobody reads a thousand previews, so what would need a person's eye is left out unless they ask for it."""
    if record.state != record.states.PROPOSED:
        return record.message or record.state
    if isinstance(record, Resume):
        doubts = [reason["text"] for reason in record.plan["reasons"] if reason["verdict"] != "safe"]
    else:
        doubts = repairs.doubts_about(record)
    return "" if batch.include_uncertain else next(iter(doubts), "")


def _open_review(batch: Batch, claim: Claim) -> None:
    for member in members_of(batch).filter(left_out=""):
        if member.record and (doubt := _doubt(batch, member.record)):
            with claim.transaction():
                # The doubt can quote the thread, so it stays out of the audit log.
                if member.record.move(
                    [member.record.states.PROPOSED],
                    member.record.states.REJECTED,
                    message="It was left out of its batch.",
                ):
                    said = {"message": f"It was left out of its batch. {doubt}"}
                    _records(batch).filter(pk=member.record.pk).update(**encryption.as_stored(member.record, said))
                member.left_out = doubt
                member.save(update_fields=["left_out"])
    ready = list(_ready(batch))
    with claim.finishing():
        if not ready:
            batch.move(
                [BatchState.PREPARING], BatchState.REFUSED, message="Every thread was left out, for the reasons below."
            )
            return
        batch.sealed = {str(record.pk): record.digest for record in ready}
        needed = max(record.approvals_needed for record in ready)
        review.open_review(batch, BatchState.PREPARING, _digest(batch), sealed=batch.sealed, approvals_needed=needed)


def _digest(batch: Batch) -> str:
    pace = batch.per_minute, batch.failures_allowed, batch.pause_after_first
    return review.digest_of("batch", batch.pk, batch.source, batch.action, batch.reason, pace, batch.sealed)


def approve(batch: Batch, digest: str, *, by: User) -> None:
    review.approve(batch, digest, by, lambda: None, lambda: _queue(batch))


def _queue(batch: Batch) -> None:
    enqueue(
        "run-batch", batch.pk, key_of("batch", batch.source), "Another batch is running on this source.", batch.source
    )


def go_on(batch: Batch, *, by: User) -> None:
    """After the pause that follows the first thread."""
    require(by, "operator", f"go on with batch {batch.pk}", batch.place)
    bring_up_to_date(batch)
    with transaction.atomic():
        if not batch.move([BatchState.PAUSED], BatchState.RUNNING, by, pause_over=True):
            raise Conflict(f"This batch is {batch.state}, not paused.")
        _queue(batch)


def cancel(batch: Batch, *, by: User) -> None:
    """The thread that is under way is left to end. It can be cancelled on its own page."""
    require(by, "operator", f"cancel batch {batch.pk}", batch.place)
    if not batch.move((*WORKING, BatchState.PROPOSED, BatchState.PAUSED), BatchState.CANCELLED, by):
        raise Conflict(f"This batch is {batch.state}, so there is nothing to cancel.")
    queue.cancel("run-batch", batch.pk)
    _withdraw(batch)


def _withdraw(batch: Batch) -> None:
    waiting = (
        (RepairState.REHEARSING, RepairState.PROPOSED)
        if batch.action == "repair"
        else (ResumeState.CHECKING, ResumeState.PROPOSED)
    )
    for record in _records(batch).filter(state__in=waiting):
        record.move(waiting, record.states.REJECTED, message=f"Its batch was {batch.state} before its turn.")


def bring_up_to_date(batch: Batch) -> None:
    review.expire_if_due(batch)
    if (
        batch.state == BatchState.PAUSED
        and time.time() - batch.last_start > 60 * review.policy_of(batch.source).expire_minutes
    ):
        batch.move([BatchState.PAUSED], BatchState.EXPIRED, message="It was paused for longer than an approval lasts.")
    if batch.state in (BatchState.EXPIRED, BatchState.REJECTED):
        _withdraw(batch)


def perform(subject: str, claim: Claim) -> None:
    batch = Batch.find(subject)
    if _digest(batch) != batch.digest:
        raise Conflict("The batch is no longer the one that was approved.")
    if batch.state == BatchState.APPROVED:
        review.must_still_hold(batch)
        batch.move([BatchState.APPROVED], BatchState.RUNNING)
    _until(lambda batch: batch.state != BatchState.RUNNING or _advance(batch, claim), subject)


def _advance(batch: Batch, claim: Claim) -> bool:
    """True once it has ended or paused."""
    started = _records(batch).exclude(decided_at=None).exclude(state__in=_UNTOUCHED)
    states = Counter(started.values_list("state", flat=True))
    if any(states[state] for state in _UNDER_WAY):
        return False
    succeeded = sum(states[state] for state in _SUCCEEDED)
    failed, record = states.total() - succeeded, _ready(batch).first()
    if failed > (batch.failures_allowed if succeeded else 0):
        why = f"{failed} of its threads failed" if succeeded else "The thread that was tried first failed"
        return _end(batch, claim, BatchState.STOPPED, f"{why}, so no further one was started.")
    if record is None:
        return _end(batch, claim, BatchState.FINISHED)
    if succeeded and batch.pause_after_first and not batch.pause_over:
        return _end(batch, claim, BatchState.PAUSED)
    if (wait := batch.last_start + 60 / batch.per_minute - time.time()) > 0:
        raise HandBack(wait)
    _start(batch, record, claim)
    return False


def _end(batch: Batch, claim: Claim, state: BatchState, message: str = "") -> bool:
    with claim.finishing():
        if batch.move([BatchState.RUNNING], state, message=message) and state == BatchState.STOPPED:
            _withdraw(batch)
    return True


def _start(batch: Batch, record: Repair | Resume, claim: Claim) -> None:
    """Its own run checks once more that the thread is as it was, and that the people still may."""
    review.recheck_people(batch)
    if batch.sealed.get(str(record.pk)) != record.digest:
        raise Conflict(f"{record.kind.capitalize()} {record.pk} is no longer the one that was approved.")
    approval = {name: getattr(batch, name) for name in ("decided_by", "decided_at", "approver_ids")}
    try:
        with claim.transaction():
            running = Batch.objects.filter(pk=batch.pk, state=BatchState.RUNNING).update(last_start=time.time())
            if running and record.move(
                [record.states.PROPOSED], record.states.APPROVED, f"batch {batch.pk}", **approval
            ):
                repairs.queue(record) if isinstance(record, Repair) else resumes.queue(record)
    except Conflict:
        record.move([record.states.PROPOSED], record.states.STALE, message=interventions.BUSY)


def state_of(left_out: str, record_state: str | None) -> str:
    """Of a member."""
    return "left_out" if left_out else {None: "queued", "proposed": "ready"}.get(record_state, record_state or "")


def outcome_of(member: Member) -> tuple[str, str]:
    record = member.record
    return state_of(member.left_out, record.state if record else None), member.left_out or (
        record.message if record else ""
    )


def describe(batch: Batch) -> dict[str, Any]:
    plain = ("action", "origin", "per_minute", "failures_allowed", "include_uncertain", "pause_after_first")
    threads = [
        {
            "thread_id": member.thread_id,
            "state": state,
            "message": mask_text(message),
            batch.action: member.repair_id or member.resume_id,
        }
        for member in members_of(batch)
        for state, message in [outcome_of(member)]
    ]
    return {
        **review.describe(batch),
        **{name: getattr(batch, name) for name in plain},
        "request": request_of(batch),
        "counts": dict(Counter(thread["state"] for thread in threads)),
        "threads": threads,
    }


def request_of(batch: Batch) -> dict[str, Any]:
    values = {path: mask(value, read_path(path)[0]) for path, value in batch.request.get("set", {}).items()}
    return {**batch.request, **({"set": values} if values else {})}


def give_up(subject: str, problem: Problem) -> None:
    batch = Batch.find(subject)
    if not batch.move([BatchState.PREPARING, BatchState.APPROVED], problem.ending, message=str(problem)):
        batch.move([BatchState.RUNNING], BatchState.STOPPED, message=str(problem))
    _withdraw(batch)
