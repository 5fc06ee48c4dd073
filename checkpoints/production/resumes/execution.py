"""Runs an approved resume for real. No step is run a second time unless that is known to be safe."""

import math
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec
from django.db import transaction

from agentdebug import config
from agentdebug.approvals import review
from agentdebug.core.errors import Conflict, Problem, Stale, Unavailable
from agentdebug.launcher.client import run_job
from agentdebug.launcher.projects import Project, load_project, revision_of, same_code
from agentdebug.runner.protocol.jobs import ResumeJob, ThreadJob
from agentdebug.runner.protocol.messages import ResumeMessage, RowsReply
from agentdebug.runner.protocol.results import GuardedNodes, ResumeResult
from agentdebug.runs.dispatch import draining
from agentdebug.runs.leases import OUTAGES, Claim, HandBack
from checkpoints.history.messages import calls_of
from checkpoints.history.queries.fingerprints import fingerprint
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Ref, StoredRows
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.history.values import fields_of, is_message, walk
from checkpoints.production.common import interventions, source_writes
from checkpoints.production.models import Member, Resume, ResumeState
from checkpoints.production.resumes import contexts, crewai
from checkpoints.production.resumes.preflight import Blocked, must_be_clear, preflight
from checkpoints.sources.stores import Store
from checkpoints.threads import runner_input
from ledger import fences

_BEFORE_START = (ResumeState.CHECKING, ResumeState.APPROVED)
_UNDER_WAY = (ResumeState.RUNNING, ResumeState.CANCELLING)
WORKING = (*_BEFORE_START, *_UNDER_WAY)
SERVICE = "agentdebug"
GRACE_SECONDS = 10  # for the step that is under way when it is cancelled
_STEPS_KEPT = 200
_ENDING_BY_STATUS = {
    "done": ResumeState.FINISHED,
    "interrupted": ResumeState.INTERRUPTED,
    "pending": ResumeState.INTERRUPTED,
}
_CUT_OFF = (
    "The resume was cut off part-way, and is not started again by itself."
    " Look at the thread and its operations before you propose another."
)


def identity_of(resume: Resume) -> str:
    """Returns the name under which the resume runs. It has the worker's credentials, and never a person's."""
    return f"{SERVICE} for {resume.created_by.name}"[:150]


def job_for(resume: Resume, store: Store, reader: Reader, project: Project) -> ThreadJob:
    head = reader.head(resume.thread_id)
    rows = runner_input.rows_to_continue(reader, head)
    return runner_input.job_for(reader, head, rows, project, store.config.graph, resume.graph)


class _Attempt:
    """This is one worker's attempt at a resume. An earlier worker may have begun the resume and died."""

    def __init__(self, resume: Resume, claim: Claim) -> None:
        self._resume, self._claim = resume, claim
        self._store = source_writes.store_for(resume)
        self._lease = f"resume {resume.pk} try {claim.run.epoch}"
        self._again = resume.started  # an earlier worker began it
        self._seen = resume.fingerprint
        self._saved = self._listening = False
        self._killer = threading.Timer(GRACE_SECONDS, claim.lost.set)  # the next claim then says what came of it
        self._killer.daemon = True

    def run(self) -> None:
        resume, source = self._resume, self._store.config
        if self._again and (ending := self._why_not_go_on()):
            return self._end(*ending)
        project = load_project(source)
        revision = revision_of(project)
        if resume.revision and not same_code(revision, resume.revision):
            raise Conflict("The agent's code has changed since this was checked and approved. Propose it again.")
        if "context_seal" not in resume.plan:
            raise Conflict(
                "An earlier release checked this resume, and not its context or its graph. Propose it again."
            )
        if resume.plan["context_seal"] != contexts.seal(resume, source):
            raise Conflict(
                "The source's production context has changed since this was checked and approved. Propose it again."
            )
        with self._store.read() as reader:
            if not self._again and interventions.went_stale(resume, ResumeState.APPROVED, reader, self._claim):
                return None
            thread = job_for(resume, self._store, reader, project)
            if crewai.applies_to(reader):
                thread["rows"] = runner_input.to_send(crewai.rows_to_resume(self._store, reader, resume.thread_id))
        stamps = {
            "resume": resume.pk,
            "actor": SERVICE,
            "operator": resume.created_by.name,
            "approver": ",".join(user.name for user in resume.approvers),
            "revision": revision,
        }
        job: ResumeJob = {
            **thread,
            "mode": "resume",
            # An answer is given once. The same id may by now stand for the node's next question.
            "answers": {} if self._again else resume.answers,
            "lease": self._lease,
            "context": contexts.to_run_with(resume, source),
            "ledger": fences.description(source),
            "metadata": {f"agentdebug_{name}": value for name, value in stamps.items()},
        }
        try:
            result = run_job(job, source, project, self._claim, self._on_message, stop=self._must_stop, grace=math.inf)
        except Problem as problem:
            resume.refresh_from_db()
            if isinstance(problem, Unavailable):
                raise
            if not resume.started:
                with self._claim.finishing():
                    return give_up(str(resume.pk), problem)
            self._disown()
            state = ResumeState.CANCELLED if resume.state == ResumeState.CANCELLING else ResumeState.HELD
            return self._end(state, f"{problem} {_CUT_OFF}", getattr(problem, "details", ""))
        finally:
            self._killer.cancel()
        return self._conclude(result)

    def _on_message(self, message: ResumeMessage) -> RowsReply:
        if message["type"] == "starting":
            self._start()
            return None
        rows = msgspec.convert(message["rows"], StoredRows)
        self._claim.patiently(lambda: self._save(rows))
        # Never inside a subgraph: the node that called it would run again from its start.
        return "drain" if draining.is_set() and any(not checkpoint.ns for checkpoint in rows.checkpoints) else None

    def _start(self) -> None:
        """Makes the last checks and lets the agent begin. It reads the primary database, as a replica may lag."""
        resume = self._resume
        with source_writes.writing(self._store) as writer:
            moved = fingerprint(writer.reader, resume.thread_id) != self._seen
        if moved:
            raise Stale(interventions.MOVED)
        with self._store.read() as reader:
            must_be_clear(self._store, reader, resume.thread_id, {} if self._again else resume.answers, resume)
        (review.recheck_people if self._again else review.must_still_hold)(resume)
        fences.grant(self._store.config, resume.thread_id, self._lease)
        changes = {"started": True, "started_at": time.time(), "paused_at": ""}
        with self._claim.transaction():
            moved = resume.move(
                [ResumeState.APPROVED, ResumeState.RUNNING], ResumeState.RUNNING, identity_of(resume), **changes
            )
        if not moved:
            raise Conflict("The resume was cancelled before it started.")
        self._listening = True

    def _save(self, rows: StoredRows) -> None:
        """Writes the agent's rows to the source. A checkpoint is refused if another run has added one meanwhile."""
        thread_id = self._resume.thread_id
        with suppress(*OUTAGES):  # the heartbeat judges those, and a result must not be lost to one
            self._claim.renew()
        with source_writes.writing(self._store) as writer:
            # CrewAI's rows are events, and its writer makes these checks on them.
            for checkpoint in () if crewai.applies_to(writer.reader) else rows.checkpoints:
                if writer.reader.rows.headers([Ref(thread_id, checkpoint.ns, checkpoint.id)]):
                    return  # its commit got through, and the answer did not
                if not checkpoint.ns and (head := writer.reader.head(thread_id).id) != checkpoint.parent_id:
                    raise Conflict(f"Another run wrote to the thread at the same time: its head is now {head}.")
            writer.add(thread_id, rows)
        self._saved = self._saved or bool(rows.checkpoints or rows.writes)

    def _must_stop(self) -> bool:
        if not self._listening:
            return False
        with suppress(*OUTAGES):
            if Resume.objects.filter(pk=self._resume.pk, state=ResumeState.CANCELLING).exists():
                fences.revoke(self._store.config, self._resume.thread_id)
                self._killer.start()
                return True
        return False

    def _conclude(self, result: ResumeResult) -> None:
        resume = self._resume
        resume.refresh_from_db()
        with source_writes.writing(self._store) as writer:
            head, now = writer.reader.head(resume.thread_id), fingerprint(writer.reader, resume.thread_id)
            inside = bool(Subgraphs(writer.reader, resume.thread_id).live(head))
        if resume.state == ResumeState.CANCELLING and (result.get("drained") or result.get("held")):
            where = "before its next operation was sent" if result.get("held") else "between two steps"
            again = " The node that called its subgraph would then run again from its start." if inside else ""
            self._end(
                ResumeState.CANCELLED,
                f"{resume.message} The run was stopped {where}, and can be resumed.{again}".strip(),
            )
        elif result.get("drained"):
            with self._claim.transaction():
                Resume.objects.filter(pk=resume.pk).update(paused_at=now)
            raise HandBack
        elif result["error"]:
            self._end(
                ResumeState.HELD if result.get("held") else ResumeState.FAILED, result["error"], result["traceback"]
            )
        elif not self._saved:
            self._end(
                ResumeState.FAILED, "The run ended without an error, but stored nothing. The thread has not advanced."
            )
        elif not self._is_ours(head):
            self._end(ResumeState.HELD, "Another run wrote to the thread too, and its checkpoint is now the head.")
        else:
            self._end(_ENDING_BY_STATUS.get(head.status, ResumeState.FAILED))

    def _is_ours(self, head: Step) -> bool:
        return head.id == self._resume.head_id or head.header.metadata.get("agentdebug_resume") == self._resume.pk

    def _disown(self) -> None:
        """Stops the agent's process from sending more, should it live on. Its unanswered operations become unknown."""
        fences.revoke(self._store.config, self._resume.thread_id)
        fences.give_up_waiting(self._store.config, self._resume.thread_id, self._resume.started_at)

    def _why_not_go_on(self) -> tuple[ResumeState, str] | None:
        """Returns the state to end in and the reason, or None if a fresh preflight shows that nothing can repeat."""
        resume = self._resume
        self._disown()
        with self._store.read() as reader:
            head, self._seen = reader.head(resume.thread_id), fingerprint(reader, resume.thread_id)
            plan = preflight(self._store, reader, resume.thread_id, {}, resume)
            # A pause inside a subgraph is in the middle of the node that called it.
            paused = self._seen == resume.paused_at and not Subgraphs(reader, resume.thread_id).live(head)
            unproven = set() if paused else _unrecorded(reader, head, resume.guarded)
        if not self._is_ours(head):
            return ResumeState.HELD, f"Its worker stopped, and another run has written to the thread since. {_CUT_OFF}"
        if head.status == "done":
            return ResumeState.FINISHED, ""
        if resume.state == ResumeState.CANCELLING:
            return (
                ResumeState.CANCELLED,
                f"{resume.message} The run was killed in the middle of a step. Look at its operations.".strip(),
            )
        if plan.obstacle:
            return ResumeState.HELD, f"Its worker stopped. {plan.obstacle.title}. {_CUT_OFF}"
        if unproven:
            return (
                ResumeState.HELD,
                f"Its worker stopped, and nothing records all that `{min(unproven)}` had done by then. {_CUT_OFF}",
            )
        return None

    def _end(self, state: ResumeState, message: str = "", details: str = "") -> None:
        with interventions.reader_if_up(self._resume) as reader:
            steps = steps_of(self._resume, reader) if reader else []
            if reader:  # this has the new head checked against the invariants, in time for the report
                with suppress(Problem):
                    interventions.case_of(self._store, reader, self._resume.thread_id)
        sources = [ResumeState.CANCELLING] if state == ResumeState.CANCELLED else _UNDER_WAY
        with self._claim.finishing():
            self._resume.move(sources, state, identity_of(self._resume), message=message, details=details, steps=steps)


def _unrecorded(reader: Reader, head: Step, guarded: GuardedNodes) -> set[str]:
    """Returns the nodes that may have been running, and may have had an effect that the ledger does not know of.

    A node that calls a subgraph may have done anything before or after that call, so it is always among them.
    """
    found = set()
    for step in (head, *Subgraphs(reader, head.header.ref.thread_id).live(head)):
        messages = [item for item in walk(reader.stored_states.at(step.header.ref).channels) if is_message(item)]
        answered = {(fields_of(message) or {}).get("tool_call_id") for message in messages}
        latest = next((calls for message in reversed(messages) if (calls := calls_of(message))), [])
        open_calls = [call for message in messages for call in calls_of(message) if call.get("id") not in answered]
        called = {call["name"] for call in (*latest, *open_calls)}
        for task in (task for task in step.tasks if task.planned and task.state != "finished"):
            tools = guarded.get(task.name, [])
            if not (tools is None or (called and called <= set(tools))):
                found.add(task.name)
    return found


def steps_of(resume: Resume, reader: Reader) -> list[dict[str, Any]]:
    """Returns the checkpoints that the resume made, oldest first, each with the nodes that led to it."""
    page = reader.page(resume.thread_id, limit=_STEPS_KEPT)
    known = {**page.parents, **{step.id: step for step in page.steps}}
    return [
        {"checkpoint_id": step.id, "step": step.header.step, "nodes": parent.next if parent else []}
        for step in reversed(page.steps)
        if step.header.metadata.get("agentdebug_resume") == resume.pk
        for parent in [known.get(step.header.parent_id or "")]
    ]


def perform(subject: str, claim: Claim) -> None:
    if (resume := Resume.find(subject)).state in WORKING:
        _Attempt(resume, claim).run()


def give_up(subject: str, problem: Problem) -> None:
    """Ends a resume whose run has failed for good. A resume that had started is held for a person to look at."""
    resume, reason, details = Resume.find(subject), str(problem), getattr(problem, "details", "")
    if resume.started:
        with suppress(Problem):
            fences.revoke(config.source(resume.source), resume.thread_id)
        resume.move(_UNDER_WAY, ResumeState.HELD, message=f"{reason} {_CUT_OFF}", details=details)
        return
    with transaction.atomic():
        if resume.move(_BEFORE_START, problem.ending, message=reason, details=details) and isinstance(problem, Blocked):
            for member in Member.objects.filter(resume=resume):  # nothing ran, so its batch counts no failure
                member.left_out = resume.message
                member.save(update_fields=["left_out"])
