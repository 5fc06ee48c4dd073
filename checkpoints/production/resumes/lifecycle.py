"""Takes a resume up to its start: it is proposed, checked in the sandbox, and then approved or cancelled."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from django.db import transaction

from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.core.errors import Conflict, Problem
from agentdebug.core.fields import key_of
from agentdebug.launcher.client import RunnerRefused, run_job
from agentdebug.launcher.projects import load_project, revision_of
from agentdebug.masking import mask, mask_text
from agentdebug.runner.protocol.jobs import CheckJob
from agentdebug.runner.protocol.results import CheckResult
from agentdebug.runs.leases import Claim
from agentdebug.runs.queue import cancel as cancel_run
from agentdebug.runs.queue import enqueue
from checkpoints.doctor.case import Case
from checkpoints.history.due_tasks import UNNAMED
from checkpoints.history.values import Value
from checkpoints.production.common import interventions, source_writes
from checkpoints.production.models import Batch, Resume, ResumeState
from checkpoints.production.resumes import contexts, crewai, execution
from checkpoints.production.resumes.preflight import Blocked, code_reasons, must_be_clear, preflight
from checkpoints.production.resumes.reasons import Reason
from checkpoints.threads import examination
from checkpoints.threads.edits import must_be_well_formed

WORKING = execution.WORKING


def propose(
    source: str,
    thread_id: str,
    answers: Mapping[str, Value],
    reason: str = "",
    *,
    head: str = "",
    context: Mapping[str, Value] | None = None,
    by: User,
    batch: Batch | None = None,
) -> Resume:
    require(by, "operator", "propose a resume", Place(source, thread_id))
    store = source_writes.writable(source)
    if store.capabilities.resume:
        raise Conflict(store.capabilities.resume)
    load_project(store.config)
    must_be_well_formed(list(answers.values()), "An answer")
    contexts.must_be_written_out(context)
    with _audited_if_blocked(by, Place(source, thread_id)), store.read() as reader:
        interventions.head_of(reader, thread_id, head)
        plan = must_be_clear(store, reader, thread_id, answers)
        seen = interventions.as_seen(interventions.case_of(store, reader, thread_id))
    with transaction.atomic():
        resume = Resume.objects.create(
            source=source,
            thread_id=thread_id,
            state=ResumeState.CHECKING,
            created_by=by,
            reason=mask_text(reason.strip()),
            store=source_writes.store_key(store),
            answers=dict(answers),
            context=None if context is None else dict(context),
            plan=plan.as_json(),
            batch=batch,
            **seen,
        )
        resume.audit(by, "requested", reason=resume.reason, verdict=plan.verdict, answered=list(answers))
        enqueue(
            "check", resume.pk, key_of("check", str(resume.pk)), "This resume is being checked already.", resume.source
        )
    return resume


@contextmanager
def _audited_if_blocked(by: User, place: Place, **details: int) -> Iterator[None]:
    """Records an attempt that the preflight stops. It changes no record, so the report would not know of it."""
    try:
        yield
    except Blocked as blocked:
        audit.record(by, "resume.blocked", source=place.source, thread_id=place.thread_id, why=blocked.title, **details)
        raise


def check(subject: str, claim: Claim) -> None:
    """Checks in the sandbox that today's code fits the thread, and then puts the resume up for approval."""
    resume = Resume.find(subject)
    store = source_writes.store_for(resume)
    project = load_project(store.config)
    revision = revision_of(project)
    with store.read() as reader:
        if interventions.went_stale(resume, ResumeState.CHECKING, reader, claim):
            return
        job: CheckJob = {
            **execution.job_for(resume, store, reader, project),
            **examination.needs_of(reader, reader.head(resume.thread_id)),
            "mode": "check",
            "invariants": store.config.invariants,
        }
    try:
        result = run_job(job, store.config, project, claim)
    except RunnerRefused as refusal:
        with claim.finishing():
            resume.move([ResumeState.CHECKING], ResumeState.REFUSED, message=str(refusal), details=refusal.details)
        return
    if job["layout"] == crewai.LAYOUT:
        crewai.must_fit(result)
    elif missing := set(resume.plan["will_run"]) - {*result["tasks"], UNNAMED}:
        raise Conflict(
            f"Today's graph would not run {min(missing)!r}, which is due. Repair the thread as the node before it."
        )
    with store.read() as reader:
        due = result["tasks"] if crewai.applies_to(reader) else None
        plan = must_be_clear(store, reader, resume.thread_id, resume.answers, resume, due)
        case = Case(reader, resume.thread_id, mask, code=_as_report(resume, result))
        plan = replace(
            plan,
            reasons=[*plan.reasons, *code_reasons(case), *contexts.reasons(resume, store.config, result["context"])],
        )
    if plan.obstacle:
        raise Conflict(plan.obstacle.text)
    resume.plan = {**plan.as_json(), "context": contexts.shown(resume, store.config)}
    resume.plan["context_seal"] = contexts.seal(resume, store.config)
    about = resume.store, resume.thread_id, resume.fingerprint, resume.answers, resume.context, resume.plan, revision
    learnt = {"graph": result["graph"], "containment": result["containment"], "revision": revision, "plan": resume.plan}
    learnt["guarded"] = result["guarded"]
    with claim.finishing():
        interventions.open_review(resume, ResumeState.CHECKING, review.digest_of("resume", resume.pk, *about), **learnt)


def _as_report(resume: Resume, result: CheckResult) -> examination.CodeReport:
    """Puts the runner's result into the form that the doctor takes."""
    broken = [found for found in result["invariants"] if found["after"]]
    at = {"checkpoint_id": resume.head_id, "lasting": True}
    return {**result, "violations": [{"name": found["name"], "message": found["after"], **at} for found in broken]}


def new_doubts(resume: Resume) -> list[Reason]:
    """Returns what has come to stand against a proposed resume since it was checked, such as a quarantine."""
    known = [(reason["title"], reason["verdict"]) for reason in resume.plan.get("reasons", ())]
    with suppress(Problem), interventions.reader_if_up(resume) as reader:
        if reader:
            plan = preflight(source_writes.store_for(resume), reader, resume.thread_id, resume.answers, resume)
            return [r for r in plan.reasons if r.verdict != "safe" and (r.title, r.verdict) not in known]
    return []


def approve(resume: Resume, digest: str, *, by: User) -> None:
    def check() -> None:
        interventions.must_stand_alone(resume)
        store = source_writes.store_for(resume)
        interventions.must_be_current(resume)
        with _audited_if_blocked(by, resume.place, id=resume.pk), store.read() as reader:
            must_be_clear(store, reader, resume.thread_id, resume.answers, resume)

    review.approve(resume, digest, by, check, lambda: queue(resume))


def queue(resume: Resume) -> None:
    enqueue("resume", resume.pk, resume.lock, interventions.BUSY, resume.source)


def cancel(resume: Resume, *, by: User) -> None:
    """Cancels a resume. One that has started sends no further operation, and stops at the end of its step."""
    require(by, "operator", f"cancel resume {resume.pk}", resume.place)
    unstarted = (ResumeState.CHECKING, ResumeState.PROPOSED, ResumeState.APPROVED)
    if resume.move(
        unstarted, ResumeState.CANCELLED, by, stopped_by=by, message="The resume was cancelled before anything ran."
    ):
        for kind in ("check", "resume"):
            cancel_run(kind, resume.pk)
    elif (
        not resume.move([ResumeState.RUNNING], ResumeState.CANCELLING, by, stopped_by=by)
        and resume.state != ResumeState.CANCELLING
    ):
        raise Conflict(f"This resume is {resume.shown_state}, so there is nothing to cancel.")


def describe(resume: Resume) -> dict[str, Any]:
    own = {"answers": resume.answers, "context": resume.context, "preflight": resume.plan, "steps": resume.steps}
    people = {"runs_as": execution.identity_of(resume), "cancelled_by": resume.stopped_by and resume.stopped_by.name}
    return {**interventions.describe(resume), **mask(own), **people}
