"""A repair: proposed, staged through the real graph, approved, and appended exactly once."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import msgspec
from django.db import transaction

from agentdebug.access.masking import mask_text
from agentdebug.access.models import User
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.errors import BadInput, Conflict
from agentdebug.fields import key_of
from agentdebug.projects import load_project
from agentdebug.runs.process import RunnerRefused, run_job
from agentdebug.runs.queueing import Claim, Kind, enqueue, register
from checkpoints.history import lineage
from checkpoints.history.fingerprints import fingerprint
from checkpoints.history.ids import id_after
from checkpoints.history.reader import Reader
from checkpoints.history.rows import Ref, StoredRows
from checkpoints.history.steps import Step
from checkpoints.history.subgraphs import Subgraphs, node_path
from checkpoints.history.values import Value
from checkpoints.repairs import interventions, preview, writing
from checkpoints.repairs.models import Repair, Staged
from checkpoints.threads import edits, handover

WORKING = ("rehearsing", "approved", "applying")


def propose(
    source: str,
    thread_id: str,
    values: Mapping[str, Value],
    reason: str,
    *,
    as_node: str = "",
    head: str = "",
    by: User,
) -> Repair:
    require(by, "operator", "propose a repair")
    store = writing.writable(source)
    review.require_reason(reason)
    load_project(store.config)
    with store.read() as reader:
        step = interventions.head_of(reader, thread_id, head)
        _refuse_unsound(reader, step, as_node)
        changes = edits.edits_for(reader.states.at(step.header.ref), values)
        seen, layout = fingerprint(reader, thread_id), reader.rows.layout
    if not changes and not as_node:
        raise BadInput(
            "That changes nothing: the thread already has those values." if values else "Give a value to set."
        )
    with transaction.atomic():
        repair = Repair.objects.create(
            source=source,
            thread_id=thread_id,
            state="rehearsing",
            created_by=by,
            reason=mask_text(reason.strip()),
            store=writing.store_key(store),
            head_id=step.id,
            fingerprint=seen,
            edits=changes,
            as_node=as_node,
            checkpoint_id=id_after(step.id),
            layout=layout,
        )
        repair.audit(
            by, "requested", reason=repair.reason, paths=[change["label"] for change in changes], as_node=as_node
        )
        enqueue("stage", repair.pk, key_of("stage", str(repair.pk)), "It is being rehearsed already.")
    return repair


def _refuse_unsound(reader: Reader, head: Step, as_node: str) -> None:
    if head.header.ref.id >= id_after(head.id):
        raise Conflict("This thread's checkpoint ids are not LangGraph's own, so a new one would not become its head.")
    for inner in Subgraphs(reader, head.header.ref.thread_id).live(head)[:1]:
        node = node_path(inner.header.ref.ns)[0]
        if node != as_node:
            raise Conflict(
                f"The thread is part-way through the subgraph {node!r}. A new checkpoint would start it again and"
                " repeat its effects. Resume it past the subgraph first, or set the state as"
                f" {node!r} to stand in for it."
            )


def _stage(subject: str, claim: Claim) -> None:
    repair = Repair.find(subject)
    store = writing.store_for(repair)
    project = load_project(store.config)
    with store.read() as reader:
        if interventions.went_stale(repair, reader, claim):
            return
        head = reader.head(repair.thread_id)
        base = reader.rows.stored(handover.with_ancestors(reader, head.header))
        job = handover.job_for(reader, head, base)
    provenance = {"agentdebug_repair": repair.pk, "agentdebug_proposer": repair.created_by.name}
    job |= {name: getattr(repair, name) for name in ("edits", "as_node", "head_id", "checkpoint_id")}
    job |= {"mode": "stage", "graphs": project.graphs_for(store.config.graph, job["graph_hint"])}
    try:
        result = run_job({**job, "provenance": provenance}, store.config, project, claim)
    except RunnerRefused as refusal:
        with claim.finishing():
            repair.move(["rehearsing"], "refused", message=str(refusal), details=refusal.details)
        return
    staged = msgspec.convert(result["rows"], StoredRows)
    preview.check(repair, base, staged)
    shown = preview.preview(repair, base, staged)
    if missing := set(shown.after.next) - set(result["next"]):
        raise Conflict(
            f"Today's graph would not run {min(missing)!r}, which is due. Set the state as the node before it."
        )
    packed = staged.pack()
    with claim.finishing():
        Staged.objects.create(repair=repair, base=base.pack(), rows=packed)
        digest = _digest(repair, packed)
        review.open_review(repair, "rehearsing", digest, graph=result["graph"], containment=result["containment"])


def _digest(repair: Repair, rows: bytes) -> str:
    place = repair.store, repair.thread_id, repair.fingerprint
    return review.digest_of("repair", repair.pk, place, repair.reason, hashlib.sha256(rows).hexdigest())


def approve(repair: Repair, digest: str, *, by: User) -> None:
    def queue() -> None:
        enqueue("apply", repair.pk, repair.lock, interventions.BUSY)

    review.approve(repair, digest, by, lambda: interventions.must_be_current(repair), queue)


def _apply(subject: str, claim: Claim) -> None:
    repair = Repair.find(subject)
    store = writing.store_for(repair)
    packed = bytes(Staged.objects.values_list("rows", flat=True).get(repair=repair))
    if _digest(repair, packed) != repair.digest:
        raise Conflict("The staged rows are no longer those that were approved.")
    rows = StoredRows.unpack(packed)
    assert repair.decided_by
    metadata = {**json.loads(rows.checkpoints[0].metadata), "agentdebug_approver": repair.decided_by.name}
    rows.checkpoints[0].metadata = json.dumps(metadata)
    with claim.transaction():
        if repair.state == "approved":
            review.recheck_people(repair)
        repair.move(["approved"], "applying")
    with writing.writing(store, exclusive=True) as writer:
        applied = bool(writer.reader.rows.headers([Ref(repair.thread_id, "", repair.checkpoint_id)]))
        if not applied and not interventions.has_moved(repair, writer.reader):
            writer.add(repair.thread_id, rows)
            applied = True
    with claim.finishing():
        repair.move(["applying"], "applied" if applied else "stale", message="" if applied else interventions.MOVED)


def bring_up_to_date(repair: Repair) -> None:
    """Whoever looks at a repair sees whether it still holds."""
    interventions.bring_up_to_date(repair)
    if repair.state == "applied":
        with interventions.reader_if_up(repair) as reader:
            links = reader.rows.links(repair.thread_id, "") if reader else {}
        # A replica may not have the repair yet, and retention may have taken it.
        if repair.checkpoint_id in links and repair.checkpoint_id not in lineage.ancestry(links, max(links)):
            message = "Another writer carried on from an older checkpoint, so the thread no longer holds this repair."
            repair.move(["applied"], "superseded", message=message)


def describe(repair: Repair) -> dict[str, Any]:
    shown = preview.preview_of(repair)
    own = {
        "edits": edits.described(repair.edits),
        "as_node": repair.as_node or None,
        "checkpoint_id": repair.checkpoint_id,
    }
    return {**interventions.describe(repair), **own, **(shown.as_json() if shown else {})}


def _give_up(subject: str, reason: str) -> None:
    repair = Repair.find(subject)
    if repair.state == "applying":  # the write may have been committed just before the answer was lost
        with interventions.reader_if_up(repair) as reader:
            if reader is None:
                reason += (
                    f" It may have been written: look for checkpoint {repair.checkpoint_id} once the source is back."
                )
            elif reader.rows.headers([Ref(repair.thread_id, "", repair.checkpoint_id)]):
                repair.move(["applying"], "applied")
                return
    repair.move(WORKING, "refused", message=reason)


register("stage", Kind("sandbox", _stage, _give_up))
register("apply", Kind("production", _apply, _give_up))
