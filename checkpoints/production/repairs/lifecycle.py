"""Takes a rehearsed repair through its approval, appends it exactly once, and watches whether it still holds."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.utils import timezone

from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.approvals import review
from agentdebug.core.errors import Conflict, Problem
from agentdebug.masking import mask
from agentdebug.runs.leases import Claim
from agentdebug.runs.queue import enqueue
from checkpoints.history import lineage
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Ref, StoredRows
from checkpoints.production.common import interventions, source_writes
from checkpoints.production.models import Repair, RepairState, Resume, Staged
from checkpoints.production.repairs import policy, preview, rehearsals, workflows
from checkpoints.threads import edits

WORKING = (RepairState.REHEARSING, RepairState.APPROVED, RepairState.APPLYING)
_WATCHED_FOR, _WATCHED = timedelta(hours=1), 100
_LATE_WRITER = "Another writer carried on from an older checkpoint, so the thread no longer holds this repair."


def approve(repair: Repair, digest: str, *, by: User) -> None:
    def check() -> None:
        interventions.must_stand_alone(repair)
        interventions.must_be_current(repair)
        _approvals_under_policy(repair)
        with (store := source_writes.store_for(repair)).read() as reader:
            workflows.must_be_as_approved(repair, store, reader)

    review.approve(repair, digest, by, check, lambda: queue(repair))


def queue(repair: Repair) -> None:
    enqueue("apply", repair.pk, repair.lock, interventions.BUSY, repair.source)


def _approvals_under_policy(repair: Repair) -> int:
    """Returns how many approvals the repair needs under today's policy, or raises if that policy forbids it."""
    shown = preview.preview_of(repair)
    assert shown
    if "updates" in shown.difference.caveats.values():
        raise Conflict("The repair was rehearsed without the real value of a DeltaChannel. Propose it again.")
    if objection := policy.objection(repair.source, shown.touched):
        raise Conflict(objection)
    return policy.approvals_for(repair.source, shown.touched)


def apply(subject: str, claim: Claim) -> None:
    """Appends the approved rows, unless the thread has moved. A second attempt finds them and adds nothing."""
    repair = Repair.find(subject)
    if repair.state not in (RepairState.APPROVED, RepairState.APPLYING):
        return
    store = source_writes.store_for(repair)
    packed, rebuilt = map(bytes, Staged.objects.values_list("rows", "rebuilt").get(repair=repair))
    if rehearsals.digest_of(repair, packed, rebuilt) != repair.digest:
        raise Conflict("The staged rows are no longer those that were approved. Propose the repair again.")
    review.must_still_hold(repair)
    review.must_have_approvals(repair, _approvals_under_policy(repair))
    tried_before = repair.state == RepairState.APPLYING
    with claim.transaction():
        repair.move([RepairState.APPROVED], RepairState.APPLYING)
    if repair.state != RepairState.APPLYING:
        return
    rows = StoredRows.unpack(packed)
    signed = {
        "agentdebug_approver": ",".join(user.name for user in repair.approvers),
        "agentdebug_digest": repair.digest,
        "agentdebug_audit": audit.anchor(),
    }
    rows.checkpoints[0].metadata = json.dumps({**json.loads(rows.checkpoints[0].metadata), **signed})
    with source_writes.writing(store, exclusive=True) as writer:
        applied, before = _is_written(repair, writer.reader), None
        if tried_before and not applied and repair.layout == workflows.LAYOUT:
            raise Conflict(workflows.NOT_AGAIN)
        if not applied and not interventions.has_moved(repair, writer.reader):
            workflows.must_be_as_approved(repair, store, writer.reader)
            before = writer.reader.head(repair.thread_id)
            writer.add(repair.thread_id, rows)
            applied = True
    with source_writes.writing(store) as writer:  # the database that was written: a replica may lag
        overtaken = applied and _overtaken(repair, writer.reader)
        passed = _gone_back_past(repair, writer.reader) if applied and repair.rewind_to else []
        warning = workflows.late_news(repair, writer.reader, before) if before else ""
    with claim.finishing():
        repair.move(
            [RepairState.APPLYING],
            RepairState.APPLIED if applied else RepairState.STALE,
            message=warning if applied else interventions.MOVED,
        )
        if overtaken:
            repair.move([RepairState.APPLIED], RepairState.SUPERSEDED, **overtaken)
        for earlier, why in passed:
            earlier.move([RepairState.APPLIED], RepairState.SUPERSEDED, **why)


def _is_written(repair: Repair, reader: Reader) -> bool:
    return bool(reader.rows.headers([Ref(repair.thread_id, repair.ns, repair.checkpoint_id)]))


def _overtaken(repair: Repair, reader: Reader) -> dict[str, Any] | None:
    """Returns the fields that say why the thread's head does not descend from the repair, or None if it does."""
    links = reader.rows.links(repair.thread_id, repair.ns)
    # A replica may not have the repair yet, and retention may have taken it.
    if repair.checkpoint_id not in links or repair.checkpoint_id in (line := lineage.ancestry(links, max(links))):
        return None
    later = Repair.objects.filter(store=repair.store, thread_id=repair.thread_id, pk__gt=repair.pk).order_by("pk")
    for other in (other for other in later if other.checkpoint_id in line and other.rewind_to):
        return {
            "message": f"Repair {other.pk} {'undid it' if other.undoes_id == repair.pk else 'went back to before it'}."
        }
    return {"message": _LATE_WRITER, "lost_to_a_writer": True}


def _gone_back_past(rewind: Repair, reader: Reader) -> list[tuple[Repair, dict[str, Any]]]:
    """Returns the earlier repairs that the thread has lost, and why. Lists would else show them as applied."""
    applied = Repair.objects.filter(store=rewind.store, thread_id=rewind.thread_id, state=RepairState.APPLIED)
    return [(earlier, why) for earlier in applied if (why := _overtaken(earlier, reader))]


def bring_up_to_date(repair: Repair) -> None:
    """Ends a proposal that is out of date, and marks an applied repair that the thread has lost as superseded."""
    interventions.bring_up_to_date(repair)
    if repair.state == RepairState.APPLIED:
        with interventions.reader_if_up(repair) as reader:
            overtaken = reader and _overtaken(repair, reader)
        if overtaken:
            repair.move([RepairState.APPLIED], RepairState.SUPERSEDED, **overtaken)


def not_run_since(applied: Sequence[Repair]) -> list[Repair]:
    """Returns those of one source's applied repairs whose threads have not been run, or changed again, since."""
    if not applied:
        return []
    resumes = Resume.objects.filter(store=applied[0].store, started=True, thread_id__in=[r.thread_id for r in applied])
    resumed_at = dict(resumes.order_by("started_at").values_list("thread_id", "started_at"))
    with interventions.reader_if_up(applied[0]) as reader:
        return [
            repair
            for repair in applied
            if reader and resumed_at.get(repair.thread_id, 0) < repair.updated_at.timestamp()
            if (extent := reader.rows.extent(repair.thread_id, repair.ns)) and extent.head_id == repair.checkpoint_id
        ]


def watch_recent() -> None:
    """Checks the repairs of the last hour. A run that hides a repair began before it, and so shows itself soon."""
    recent = Repair.objects.filter(state=RepairState.APPLIED, updated_at__gt=timezone.now() - _WATCHED_FOR)
    for repair in recent.order_by("-updated_at")[:_WATCHED]:
        bring_up_to_date(repair)


def doubts_about(repair: Repair) -> list[str]:
    """Returns what a reviewer should weigh before they approve the repair."""
    shown, rehearsal = preview.preview_of(repair), mask(repair.rehearsal)
    if shown is None:
        return []
    run = rehearsal.get("run") or {}
    return [
        *(
            f"`{e['path']}` would fail the state's schema: {e['message']}."
            for e in rehearsal.get("schema_errors", ())
            if e["new"]
        ),
        *(
            f"The invariant `{i['name']}` would be broken: {i['after']}"
            for i in rehearsal.get("invariants", ())
            if i["after"]
        ),
        *(f"The finished work of `{name}` would be lost." for name in shown.lost_work),
        *(f"The open question {question} would be lost." for question in shown.lost_questions),
        *(f"The pending `{key}` of `{node}` would be overruled." for node, key in shown.overruled),
        *(f"`{name}` had not finished, and would no longer be due." for name in shown.dropped_tasks),
        *shown.cautions,
        *(shown.unmigrated if repair.migration else ()),
        *([f"A copy failed in the sandbox: {run['error']}"] if run.get("outcome") == "failed" else []),
    ]


def describe(repair: Repair) -> dict[str, Any]:
    shown = preview.preview_of(repair)
    own = {
        "edits": edits.described(repair.edits),
        **{name: getattr(repair, name) or None for name in ("as_node", "goto", "rewind_to", "origin", "migration")},
        "namespace": repair.ns,
        "undoes": repair.undoes_id,
        "undone": repair.undone,
        "checkpoint_id": repair.checkpoint_id,
        "rehearsal": mask(repair.rehearsal) or None,
    }
    return {**interventions.describe(repair), **own, **(shown.as_json() if shown else {})}


def give_up(subject: str, problem: Problem) -> None:
    """Ends a repair whose run has failed for good. A checkpoint that did get written makes it applied."""
    repair, reason = Repair.find(subject), str(problem)
    if repair.state == RepairState.APPLYING:  # the write may have been committed just before the answer was lost
        with interventions.reader_if_up(repair) as reader:
            if reader is None:
                reason += (
                    f" The repair may have been written: look for checkpoint {repair.checkpoint_id}"
                    " once the source is back."
                )
            elif _is_written(repair, reader):
                repair.move([RepairState.APPLYING], RepairState.APPLIED)
                return
    repair.move(WORKING, problem.ending, message=reason)
