"""Stages a repair through the agent's graph, checks the rows, and runs a copy of the result in the sandbox."""

import hashlib
import json
import time
from typing import Any

import msgspec

from agentdebug.approvals import review
from agentdebug.core.errors import Conflict
from agentdebug.launcher.client import RunnerRefused, run_job
from agentdebug.launcher.projects import Project, load_project, revision_of
from agentdebug.masking import mask
from agentdebug.runner.protocol.jobs import StageJob, ThreadJob
from agentdebug.runner.protocol.results import StageResult
from agentdebug.runs.leases import Claim
from checkpoints.forks.inputs import jobs
from checkpoints.history import lineage
from checkpoints.history.due_tasks import START
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import NULL_TASK, Ref, StoredRows
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.production.common import interventions, source_writes
from checkpoints.production.models import Repair, RepairState, Staged
from checkpoints.production.repairs import policy, preview, proposals, workflows
from checkpoints.sources.layouts import LOG_LAYOUTS
from checkpoints.sources.stores import Store
from checkpoints.threads import runner_input

_RUN_SECONDS = 20
_STEPS_LISTED = 500


def digest_of(repair: Repair, rows: bytes, rebuilt: bytes) -> str:
    place = repair.store, repair.thread_id, repair.fingerprint
    seen = [repair.rehearsal] if repair.rehearsal else []
    return review.digest_of(
        "repair", repair.pk, place, repair.reason, hashlib.sha256(rows + rebuilt).hexdigest(), *seen
    )


def rehearse(subject: str, claim: Claim) -> None:
    repair = Repair.find(subject)
    store = source_writes.store_for(repair)
    project = load_project(store.config)
    repair.revision = revision_of(project)
    with store.read() as reader:
        if interventions.went_stale(repair, RepairState.REHEARSING, reader, claim):
            return
        head, parent = reader.head(repair.thread_id), reader.step(Ref(repair.thread_id, repair.ns, repair.parent_id))
        rows = [
            runner_input.rows_to_continue(reader, head),
            reader.rows.stored(runner_input.with_ancestors(reader, parent.header)),
        ]
        base = StoredRows.merged(rows)
        job = runner_input.job_for(
            reader, head, _to_build_on(reader, repair, parent, base), project, store.config.graph
        )
        rewound = _rewound(reader, repair)
        is_workflow = repair.layout == workflows.LAYOUT
        again = workflows.preflight(store, reader, repair.thread_id, repair.rewind_to) if is_workflow else None
    try:
        result = run_job(_staging(job, repair, store), store.config, project, claim)
    except RunnerRefused as refusal:
        with claim.finishing():
            repair.move([RepairState.REHEARSING], RepairState.REFUSED, message=str(refusal), details=refusal.details)
        return
    with store.read() as reader:
        rebuilt = preview.rebuilt_for(repair, reader)
    staged = msgspec.convert(result["rows"], StoredRows)
    preview.check(repair, base, staged, project)
    if result["absorbs"]:
        metadata = {**json.loads(staged.checkpoints[0].metadata), "agentdebug_absorbs": ",".join(result["absorbs"])}
        staged.checkpoints[0].metadata = json.dumps(metadata)
    repair.rehearsal = {
        **mask({"schema_errors": result["schema_errors"], "invariants": result["invariants"]}),
        "rewound": rewound,
        "replaced": result["replaced"],
        "overruled": result["overruled"],
        "breakpoints": result["breakpoints"],
        "skipped": result["skipped"],
        **({} if again is None else {"runs_again": mask(again)}),
    }
    shown = preview.preview(repair, base, staged, rebuilt)
    _refuse_unsound(repair, shown, result)
    repair.rehearsal["run"] = (
        shown.after.next and _run(repair, store, project, base + staged, result["graph"], claim)
    ) or None
    packed = staged.pack()
    learnt: dict[str, Any] = {
        "graph": result["graph"],
        "containment": result["containment"],
        "rehearsal": repair.rehearsal,
    }
    learnt |= {
        "revision": repair.revision,
        "approvals_needed": policy.approvals_for(repair.source, shown.touched),
    }
    with claim.finishing():
        if Repair.objects.filter(pk=repair.pk, state=RepairState.REHEARSING).exists():
            Staged.objects.create(repair=repair, base=base.pack(), rows=packed, rebuilt=rebuilt)
            interventions.open_review(repair, RepairState.REHEARSING, digest_of(repair, packed, rebuilt), **learnt)


def _staging(job: ThreadJob, repair: Repair, store: Store) -> StageJob:
    provenance = {
        "repair": repair.pk,
        "proposer": repair.created_by.name,
        "replaces": repair.replaced_id,
        "revision": repair.revision,
        "batch": repair.batch_id,
        "migration": repair.migration,
        "undoes": repair.undoes_id,
    }
    return {
        **job,
        "mode": "stage",
        "edits": repair.edits,
        "as_node": repair.as_node,
        "send_index": repair.send_index,
        "goto": repair.goto,
        "decided": repair.decided,
        "migration": repair.migration,
        "ns": repair.ns,
        "parent_id": repair.parent_id,
        "checkpoint_id": repair.checkpoint_id,
        "invariants": store.config.invariants,
        "provenance": {f"agentdebug_{name}": value for name, value in provenance.items() if value},
    }


def _to_build_on(reader: Reader, repair: Repair, parent: Step, rows: StoredRows) -> StoredRows:
    """Returns the rows that the new checkpoint builds on.

    After a rewind, a step that was completed runs again. A step that was not keeps its own work, but not the work of
    later edits.
    """
    if not repair.rewind_to:
        return rows
    completed = proposals.was_completed(reader, parent.header.ref)
    kept = set() if completed else {NULL_TASK, *(task.id for task in parent.tasks if not task.edited)}
    writes = [
        row for row in rows.writes if (row.ns, row.checkpoint_id) != (repair.ns, parent.id) or row.task_id in kept
    ]
    return StoredRows(rows.checkpoints, rows.blobs, writes)


def _rewound(reader: Reader, repair: Repair) -> list[str]:
    """Returns the nodes that have run, and whose results the thread would forget after the rewind."""
    if not repair.rewind_to:
        return []
    links = reader.rows.links(repair.thread_id, repair.ns)
    kept = set(lineage.ancestry(links, repair.rewind_to))
    completed = proposals.was_completed(reader, Ref(repair.thread_id, repair.ns, repair.rewind_to))
    kept -= {repair.rewind_to} if completed else set()
    left = [id_ for id_ in lineage.ancestry(links, repair.replaced_id) if id_ not in kept][:_STEPS_LISTED]
    steps = reader.steps(reader.rows.headers([Ref(repair.thread_id, repair.ns, id_) for id_ in reversed(left)]))
    subgraphs = Subgraphs(reader, repair.thread_id)
    return [
        task.name
        for step in steps
        for task in step.tasks
        if task.name != START and (task.state == "finished" or subgraphs.of(step, task))
        if "agentdebug_repair" not in step.header.metadata or step.id != repair.replaced_id or not repair.undoes_id
    ]


def _refuse_unsound(repair: Repair, shown: preview.Preview, result: StageResult) -> None:
    # The runtime of a log refuses by itself what it could not run.
    if repair.layout not in LOG_LAYOUTS and (missing := set(shown.after.next) - set(result["next"])):
        raise Conflict(
            f"Today's graph would not run {min(missing)!r}, which is due. Set the state as the node before it."
        )
    if objection := policy.objection(repair.source, shown.touched):
        raise Conflict(objection)
    for error in result["schema_errors"]:
        if error["new"] and result["schema_enforced"]:
            raise Conflict(f"The graph would refuse this state: {error['path']}: {error['message']}.")
    if repair.migration and not shown.difference.changes:
        raise Conflict("The migration changes nothing in this thread.")


def _run(repair: Repair, store: Store, project: Project, rows: StoredRows, graph: str, claim: Claim) -> dict[str, Any]:
    """Runs a copy of the repaired thread with tools and models faked. The result only informs the reviewer."""
    reader = preview.reader_of(repair, rows)
    start, copied = jobs.copy_of(reader, reader.head(repair.thread_id).header, repair.thread_id)
    trial, deadline = jobs.Trial(), time.monotonic() + _RUN_SECONDS
    if "record" in copied:
        job = jobs.runnable(copied, start, store.config, trial.ID, graph=graph)
    else:
        job = jobs.runnable({**copied, "recording": []}, rows, store.config, trial.ID, rows=rows, graph=graph)
    try:
        result = run_job(
            job, store.config, project, claim, trial.keep, stop=lambda: time.monotonic() > deadline, grace=0
        )
    except RunnerRefused as refusal:
        return {
            "outcome": "stopped",
            "nodes": _nodes_run(trial),
            "stopped_at": None,
            "error": f"The copy ran for over {_RUN_SECONDS} s." if time.monotonic() > deadline else str(refusal),
        }
    return {
        "outcome": result["outcome"],
        "nodes": _nodes_run(trial),
        "stopped_at": next((ask["name"] for ask in result["asks"]), None),
        "error": result["error"] or None,
    }


def _nodes_run(trial: jobs.Trial) -> list[str]:
    return [step["node"] for step in trial.steps][:50]
