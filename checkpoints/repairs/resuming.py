"""A resume: checked in the sandbox, approved, and run for real, never twice."""

from collections.abc import Mapping
from typing import Any

import msgspec
from django.db import transaction

from agentdebug import config
from agentdebug.access.masking import mask, mask_text
from agentdebug.access.models import User
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.errors import Conflict, Problem
from agentdebug.fields import key_of
from agentdebug.projects import Project, load_project
from agentdebug.runs.process import Frame, RunnerRefused, run_job
from agentdebug.runs.queueing import Claim, Kind, enqueue, register
from checkpoints.history.fingerprints import fingerprint
from checkpoints.history.planning import UNNAMED
from checkpoints.history.reader import Reader
from checkpoints.history.rows import StoredRows
from checkpoints.history.values import Value
from checkpoints.repairs import interventions, writing
from checkpoints.repairs.models import Resume
from checkpoints.repairs.preflight import Preflight, preflight
from checkpoints.sources.stores import Store
from checkpoints.threads import handover
from ledger import fencing

WORKING = ("checking", "approved", "running")
_OUTCOMES = {"done": "finished", "interrupted": "interrupted", "pending": "interrupted"}
_CUT_OFF = "It was cut off part-way, and is not started again by itself. Look at the thread and its operations first."


def propose(
    source: str, thread_id: str, answers: Mapping[str, Value], reason: str = "", *, head: str = "", by: User
) -> Resume:
    require(by, "operator", "propose a resume")
    store = writing.writable(source)
    load_project(store.config)
    with store.read() as reader:
        step = interventions.head_of(reader, thread_id, head)
        plan = _must_be_clear(store, reader, thread_id, answers)
        seen = fingerprint(reader, thread_id)
    with transaction.atomic():
        resume = Resume.objects.create(
            source=source,
            thread_id=thread_id,
            state="checking",
            created_by=by,
            reason=mask_text(reason.strip()),
            store=writing.store_key(store),
            head_id=step.id,
            fingerprint=seen,
            answers=dict(answers),
            plan=plan.as_json(),
        )
        resume.audit(by, "requested", reason=resume.reason, verdict=plan.verdict, answered=list(answers))
        enqueue("check", resume.pk, key_of("check", str(resume.pk)), "It is being checked already.")
    return resume


def _must_be_clear(store: Store, reader: Reader, thread_id: str, answers: Mapping[str, Value]) -> Preflight:
    plan = preflight(store, reader, thread_id, answers)
    if plan.obstacle:
        raise Conflict(f"The resume is blocked. {plan.obstacle.title}. {plan.obstacle.text}")
    return plan


def _job(resume: Resume, store: Store, project: Project, claim: Claim) -> Frame | None:
    with store.read() as reader:
        if interventions.went_stale(resume, reader, claim):
            return None
        head = reader.head(resume.thread_id)
        job = handover.job_for(reader, head, handover.rows_to_continue(reader, head))
    return {**job, "graphs": project.graphs_for(store.config.graph, resume.graph, job["graph_hint"])}


def _check(subject: str, claim: Claim) -> None:
    resume = Resume.find(subject)
    store = writing.store_for(resume)
    project = load_project(store.config)
    if not (job := _job(resume, store, project, claim)):
        return
    try:
        result = run_job({**job, "mode": "check"}, store.config, project, claim)
    except RunnerRefused as refusal:
        with claim.finishing():
            resume.move(["checking"], "refused", message=str(refusal), details=refusal.details)
        return
    if missing := set(resume.plan["will_run"]) - {*result["tasks"], UNNAMED}:
        raise Conflict(
            f"Today's graph would not run {min(missing)!r}, which is due. Repair the thread as the node before it."
        )
    digest = review.digest_of(
        "resume", resume.pk, resume.store, resume.thread_id, resume.fingerprint, resume.answers, resume.plan
    )
    with claim.finishing():
        review.open_review(resume, "checking", digest, graph=result["graph"], containment=result["containment"])


def approve(resume: Resume, digest: str, *, by: User) -> None:
    def check() -> None:
        interventions.must_be_current(resume)
        store = writing.store_for(resume)
        with store.read() as reader:
            _must_be_clear(store, reader, resume.thread_id, resume.answers)

    review.approve(resume, digest, by, check, lambda: enqueue("resume", resume.pk, resume.lock, interventions.BUSY))


def _run(subject: str, claim: Claim) -> None:
    resume = Resume.find(subject)
    if resume.started:
        raise Conflict("Its worker stopped.")
    store = writing.store_for(resume)
    project = load_project(store.config)
    if not (job := _job(resume, store, project, claim)):
        return

    def on_frame(frame: Frame) -> None:
        if frame["type"] == "starting":
            _start(resume, store, claim)
        else:
            _save(resume, store, claim, msgspec.convert(frame["rows"], StoredRows))

    job |= {"mode": "resume", "answers": resume.answers, "metadata": {"agentdebug_resume": resume.pk}}
    job["lease"] = _lease(resume)
    try:
        result = run_job(job, store.config, project, claim, on_frame)
        with writing.writing(store) as writer:
            status = writer.reader.head(resume.thread_id).status
    except Problem as problem:
        with claim.finishing():
            _give_up(subject, str(problem), getattr(problem, "details", ""))
        return
    state = "held" if result.get("held") else "failed" if result["error"] else _OUTCOMES.get(status, "failed")
    with claim.finishing():
        resume.move(["running"], state, message=result["error"], details=result["traceback"])


def _start(resume: Resume, store: Store, claim: Claim) -> None:
    """The last look, at the database that is written: a replica may lag."""
    with writing.writing(store) as writer:
        moved = interventions.has_moved(resume, writer.reader)
    if moved:
        raise Conflict(interventions.MOVED)
    with store.read() as reader:
        _must_be_clear(store, reader, resume.thread_id, resume.answers)
    fencing.grant(store.config, resume.thread_id, _lease(resume))
    with claim.transaction():
        review.recheck_people(resume)
        resume.move(["approved"], "running", started=True)


def _lease(resume: Resume) -> str:
    return f"resume {resume.pk}"


def _save(resume: Resume, store: Store, claim: Claim, rows: StoredRows) -> None:
    """Results are always kept. A checkpoint is kept only if nobody else has written one meanwhile."""
    claim.renew()
    with writing.writing(store) as writer:
        for checkpoint in rows.checkpoints:
            if not checkpoint.ns and (head := writer.reader.head(resume.thread_id).id) != checkpoint.parent_id:
                raise Conflict(f"Another run wrote to the thread at the same time: its head is now {head}.")
        writer.add(resume.thread_id, rows)


def describe(resume: Resume) -> dict[str, Any]:
    return {**interventions.describe(resume), "answers": mask(resume.answers), "preflight": resume.plan}


def _give_up(subject: str, reason: str, details: str = "") -> None:
    resume = Resume.find(subject)
    if resume.started:
        fencing.revoke(config.source(resume.source), resume.thread_id)
        resume.move(WORKING, "held", message=f"{reason} {_CUT_OFF}", details=details)
    else:
        resume.move(WORKING, "stale" if reason == interventions.MOVED else "refused", message=reason, details=details)


register("check", Kind("sandbox", _check, _give_up))
register("resume", Kind("production", _run, _give_up))
