"""Builds the recovery report: what broke in a thread, who did what about it, and how the thread stands."""

from typing import Any

from django.utils import timezone

from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.access.reads import note_read
from agentdebug.core.errors import Problem
from agentdebug.core.parsing import parse_time
from agentdebug.launcher.projects import load_project, revision_of
from agentdebug.masking import mask
from checkpoints.doctor.case import VALUE_BYTES, Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Ref, StoredRows
from checkpoints.production.common import interventions
from checkpoints.production.models import Intervention, Repair, RepairState, Resume, Staged
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.repairs import lifecycle as repair_lifecycle
from checkpoints.production.repairs import preview
from checkpoints.production.reports import faults
from checkpoints.production.resumes import lifecycle as resume_lifecycle
from checkpoints.sources.stores import Store
from checkpoints.threads.registry import store_named
from ledger import operations
from ledger.models import Settlement
from ledger.states import SettlementState

_ACTIONS = 1000
_ROUTINE = ("thread.read", "report.made")
_DONE = (RepairState.APPLIED, RepairState.SUPERSEDED)


def report(source: str, thread_id: str, since: str = "", *, by: User) -> dict[str, Any]:
    """Returns the thread's report, masked. `since` leaves out an earlier incident of the same thread."""
    note_read(by, source, thread_id)
    store, start = store_named(source), parse_time(since, "since")
    place = {"source": source, "thread_id": thread_id, **({"created_at__gte": start} if start else {})}
    repairs, resumes = (
        list(Repair.objects.filter(**place).order_by("pk")),
        list(Resume.objects.filter(**place).order_by("pk")),
    )
    for repair in repairs:
        repair_lifecycle.bring_up_to_date(repair)
    for resume in resumes:
        interventions.bring_up_to_date(resume)
    acted: list[Intervention] = [*(r for r in repairs if r.state in _DONE), *(r for r in resumes if r.started)]
    first = min(acted or [*repairs, *resumes], key=lambda item: item.created_at, default=None)
    with store.read() as reader:
        case = interventions.case_of(store, reader, thread_id)
        now = [finding.as_json() for finding in diagnose(case) if finding.severity == "problem"]
        settled = Settlement.objects.filter(**place, state=SettlementState.APPLIED).order_by("pk")
        fault = faults.of_incident(store, case, settled, first.findings if first else now)
        before = _state_before(first, reader) if first else _state(reader, case.head.header.ref)
        final = {**_state(reader, case.head.header.ref), "findings": mask(now)}
        invariants = _invariants(store, case)
    entries = audit.entries(audit.Search(source=source, thread_id=thread_id, since=since), limit=_ACTIONS, by=by)
    actions = [e for e in reversed(entries) if e["action"] not in _ROUTINE and e.get("thread_id", "") == thread_id]
    audit.record(by, "report.made", source=source, thread_id=thread_id)
    return {
        "source": source,
        "thread_id": thread_id,
        "made_at": timezone.now(),
        "made_by": by.name,
        "revision": _revision(store),
        "fault": mask(fault),
        "state_before": before,
        "ledger": _ledger(store, thread_id),
        "repairs": [repair_lifecycle.describe(repair) for repair in repairs],
        "resumes": [resume_lifecycle.describe(resume) for resume in resumes],
        "done": [{"kind": item.kind, "id": item.pk} for item in acted],
        "actions": _with_approvers(actions, [*repairs, *resumes]),
        "resumed_steps": [{**mask(step), "resume": resume.pk} for resume in resumes for step in resume.steps],
        "final_state": final,
        "invariants": invariants,
        "quarantine": mask(quarantines.reason_for(store, thread_id)),
        "audit_head": audit.anchor(),
    }


def _with_approvers(entries: list[dict[str, Any]], records: list[Intervention]) -> list[dict[str, Any]]:
    """Names the people who approved a batch, where the log has the batch pass their approval on to a thread."""
    passed_on = {(f"{record.kind}.approved", record.pk): record for record in records if record.batch_id}
    return [
        {**entry, "actor": ", ".join(user.name for user in record.approvers), "batch": record.batch_id}
        if (record := passed_on.get((entry["action"], entry.get("id"))))
        else entry
        for entry in entries
    ]


def _state(reader: Reader, ref: Ref) -> dict[str, Any]:
    step, state = reader.step(ref), reader.states.at(ref, max_bytes=VALUE_BYTES)
    return {
        "checkpoint_id": ref.id,
        "step": step.header.step,
        "status": step.status,
        **mask({"next": step.next}),
        "values": mask(state.values),
        **({"caveats": state.caveats} if state.caveats else {}),
    }


def _state_before(first: Intervention, reader: Reader) -> dict[str, Any] | None:
    """Returns the state before the first intervention, or None if that checkpoint is gone.

    A repair keeps its own copy of the rows. A resume writes to the step that it starts from, which then looks finished,
    so the status comes from the record.
    """
    ref = Ref(first.thread_id, "", first.head_id)
    if isinstance(first, Repair) and (staged := Staged.objects.filter(repair=first).first()):
        reader = preview.reader_of(first, StoredRows.unpack(staged.base), bytes(staged.rebuilt))
    if not reader.rows.headers([ref]):
        return None
    return {**_state(reader, ref), **({"status": first.status_before} if first.status_before else {})}


def _revision(store: Store) -> str | None:
    try:
        return revision_of(load_project(store.config))
    except Problem:
        return None


def _ledger(store: Store, thread_id: str) -> list[dict[str, Any]] | None:
    if (recorded := operations.of_thread(store.config, thread_id)) is None:
        return None
    return [operations.describe(store.name, op, operations.find(store.config, op.id)[1]) for op in recorded]


def _invariants(store: Store, case: Case) -> list[dict[str, Any]]:
    """Returns each invariant's verdict on the final state. `holds` is None until the sandbox has checked this head."""
    checked = case.code is not None and "refusal" not in case.code
    broken = {found["name"]: found["message"] for found in (case.code or {}).get("violations", ()) if found["lasting"]}
    waiting = (case.code or {}).get("refusal") or "It is being checked in the sandbox. Ask again in a moment."
    return [
        {
            "name": name,
            "holds": name not in broken if checked else None,
            "message": mask(broken.get(name) if checked else waiting),
        }
        for name in (reference.rpartition(":")[2] for reference in store.config.invariants)
    ]
