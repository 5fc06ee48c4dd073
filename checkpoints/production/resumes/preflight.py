"""Judges from a thread's rows and its ledger whether it can be resumed without repeating a side effect."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from agentdebug.core.errors import Conflict
from agentdebug.masking import mask
from agentdebug.sdk.tables import Operation
from checkpoints.doctor.case import Case
from checkpoints.doctor.code import against_code
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.stalls import STALLED_AFTER_SECONDS, stalls
from checkpoints.history.due_tasks import START
from checkpoints.history.messages import calls_of
from checkpoints.history.queries.summaries import call_line, question_line
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.values import Value
from checkpoints.production.common import interventions, source_writes
from checkpoints.production.models import Repair, RepairState, Resume, ResumeState
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.resumes import answer_forms, crewai
from checkpoints.production.resumes.reasons import Reason, Verdict
from checkpoints.sources.stores import Store
from ledger import operations

# Findings that a resume would make worse, or silently pass over.
_BLOCKING = ("router-raised", "write-conflict", "clock-skew", "stale-answer")
_RAN = {"failed": "ran until it raised", "waiting": "ran up to its question", "finished": "has finished once"}


class Blocked(Conflict):
    """The preflight does not let the resume begin."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(f"The resume is blocked. {reason.title}. {reason.text}")
        self.title = reason.title


@dataclass(frozen=True)
class Preflight:
    head_id: str
    will_run: list[str]
    questions: list[dict[str, Any]]  # those that can be answered
    reasons: list[Reason]
    effects: list[dict[str, Any]] = field(default_factory=list)  # the ledger's, each with its state

    @property
    def verdict(self) -> Verdict:
        found = {reason.verdict for reason in self.reasons}
        return "blocked" if "blocked" in found else "cannot_tell" if "cannot_tell" in found else "safe"

    @property
    def obstacle(self) -> Reason | None:
        return next((reason for reason in self.reasons if reason.verdict == "blocked"), None)

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "verdict": self.verdict}


def preflight(
    store: Store,
    reader: Reader,
    thread_id: str,
    answers: Mapping[str, Value] | None = None,
    own: Resume | None = None,
    due: list[str] | None = None,
) -> Preflight:
    """Judges a resume with these `answers` or, without them, any resume. `own` is the resume that is asking.

    `due` is what today's code would run, where the thread itself does not say.
    """
    case = interventions.case_of(store, reader, thread_id)
    recorded = operations.of_thread(store.config, thread_id)
    outdated = _questions_predate_repair(store, case)
    questions = [
        {
            "id": q.id,
            "node": task.name,
            **mask({"value": q.value, "schema": q.schema}),
            "line": question_line(mask(q.value)),
        }
        for task in case.head.tasks
        for q in (task.questions if task.planned and task.state == "waiting" and not outdated else ())
    ]
    will_run = [task.name for task in case.head.tasks if task.planned and task.state != "finished"]
    stands = crewai.Standing(case, due) if crewai.applies_to(reader) and case.status != "unreadable" else None
    if stands:
        will_run, questions = stands.will_run, []
    reasons = [*_stops(store, thread_id, own), *_ledger(recorded), *_thread(case, recorded, questions, answers)]
    if case.status not in ("done", "unreadable"):
        reasons += [*(stands.reasons() if stands else _history(case, recorded)), *([] if own else _code(case))]
    if outdated:
        text = "The question was asked before the repair. The node runs again, and asks anew if it still needs to."
        reasons.append(Reason("safe", "The old question is not answered", text))
    effects = [{"id": op.id, "tool": op.tool, "node": op.node, "state": op.status} for op in recorded or ()]
    return Preflight(case.head.id, will_run, questions, reasons, effects)


def must_be_clear(
    store: Store,
    reader: Reader,
    thread_id: str,
    answers: Mapping[str, Value],
    own: Resume | None = None,
    due: list[str] | None = None,
) -> Preflight:
    """Returns the preflight, or raises `Blocked` if it blocks the resume."""
    plan = preflight(store, reader, thread_id, answers, own, due)
    if plan.obstacle:
        raise Blocked(plan.obstacle)
    return plan


def _repaired(case: Case) -> list[Step]:
    """Returns those among the head and the heads of its running subgraphs that a repair wrote."""
    return [
        step for step in (case.head, *case.subgraphs.live(case.head)) if "agentdebug_repair" in step.header.metadata
    ]


def _questions_predate_repair(store: Store, case: Case) -> bool:
    """Tells whether the open questions were asked before a repair, and so may quote values that it changed."""
    if not case.head.open_questions or not (repaired := _repaired(case)):
        return False
    newest = Repair.objects.filter(checkpoint_id__in=[step.id for step in repaired]).order_by("pk").last()
    resumes = Resume.objects.filter(source=store.name, thread_id=case.thread_id, head_id=case.head.id)
    return not resumes.filter(
        state=ResumeState.INTERRUPTED, **({"created_at__gt": newest.created_at} if newest else {})
    ).exists()


def _code(case: Case) -> Iterator[Reason]:
    """Yields what the index last learnt about today's code. A resume that is proposed gets a fresh check."""
    if case.code is None or "refusal" in case.code:
        yield Reason(
            "safe", "Today's code is checked next", "Once proposed, the thread is loaded in the sandbox.", about="code"
        )
    else:
        yield from code_reasons(case)


def code_reasons(case: Case) -> Iterator[Reason]:
    # The pause is for a person's look. After an edit that routed here, the application never offered one.
    reached = next((step for step in reversed(case.lineage) if step.header.source != "update"), case.head)
    for node in sorted(set(case.head.next) & set((case.code or {}).get("pauses", {}).get("before", ()))):
        text = f"The graph pauses before `{node}`, and this resume goes past that pause."
        yield Reason("safe" if node in reached.next else "cannot_tell", "It passes a breakpoint", text, about="code")
    problems = [finding for finding in against_code(case) if finding.severity == "problem"]
    for finding in problems:
        verdict: Verdict = "blocked" if finding.check in ("missing-node", "code-misfit") else "cannot_tell"
        yield Reason(verdict, finding.title, f"{finding.message} {finding.advice}", about="code")
    if not problems:
        yield Reason(
            "safe", "Today's code fits", "The code has the nodes and classes, and accepts the state.", about="code"
        )


def _history(case: Case, recorded: list[Operation] | None) -> Iterator[Reason]:
    """Yields a doubt for each task that would run from its start again, where no ledger says what it has done."""
    # A repair forgets that a task had failed or asked. The step before it remembers.
    first = next((step for step in reversed(case.lineage) if step.header.source != "update"), case.head)
    earlier = {task.name: task for task in first.tasks if not task.edited}
    paused = any(finding.facts.get("at_breakpoint") for finding in stalls(case))
    calls = [call for messages in case.conversations.values() for call in calls_of(messages[-1])]
    holding = f" It holds the call {case.shown(calls[0], render=call_line)}." if calls else ""
    for name in dict.fromkeys(task.name for task in case.head.tasks if task.planned and task.state != "finished"):
        if name not in earlier or name == START or paused:
            continue
        state, node = earlier[name].state, case.innermost(first, earlier[name])[1]
        guarded = any(op.node == node.rpartition(" > ")[2] for op in recorded or ())
        if state == "due" and not guarded:
            text = f"`{node}` may have been cut off after a side effect, and no operation of it is on record.{holding}"
            yield Reason("cannot_tell", "It may have begun", text)
        elif recorded is None and state in _RAN:
            text = f"`{node}` {_RAN[state]}. Whatever it did up to there happens again.{holding}"
            yield Reason("cannot_tell", "A node runs again", text)


def _stops(store: Store, thread_id: str, own: Resume | None) -> Iterator[Reason]:
    """Yields what stands against any resume: a quarantine, another resume, a lost repair or a held call."""
    if (quarantine := quarantines.reason_for(store, thread_id)) is not None:
        yield Reason("blocked", "The thread is quarantined", mask(quarantine))
    place = {"store": source_writes.store_key(store), "thread_id": thread_id}
    others = Resume.objects.filter(
        **place, state__in=(ResumeState.APPROVED, ResumeState.RUNNING, ResumeState.CANCELLING)
    ).exclude(pk=own.pk if own else 0)
    for other in others[:1]:
        yield Reason("blocked", "It is being resumed", f"Resume {other.pk} is under way. Wait for it, or cancel it.")
    if (
        last := Repair.objects.filter(**place, state__in=(RepairState.APPLIED, RepairState.SUPERSEDED))
        .order_by("pk")
        .last()
    ):
        repairs.bring_up_to_date(last)
        if last.lost_to_a_writer:
            yield Reason("cannot_tell", f"Repair {last.pk} was superseded", last.message)
    for hold in operations.open_holds(store.config, thread_id):
        yield Reason("blocked", "A call is held", f"{mask(hold.reason)} Decide what it is first.", hold.id)


def _ledger(recorded: list[Operation] | None) -> Iterator[Reason]:
    unsettled = [operation for operation in recorded or () if not operation.settled]
    for operation in unsettled:
        if operation.status == "unknown":
            text = f"`{operation.tool}` was sent and no answer was recorded. Settle the operation first."
            yield Reason("blocked", "An operation's outcome is unknown", text, operation.id)
        else:
            text = f"`{operation.tool}` has been sent and may still answer. A run is probably active."
            yield Reason("blocked", "An operation is on its way", text, operation.id)
    if recorded is None:
        text = "Nothing records what the agent has already done. Any effect of a node that runs again happens again."
        yield Reason("cannot_tell", "There is no ledger", text)
    elif not unsettled:
        confirmed = sum(operation.state == "confirmed" for operation in recorded)
        text = f"{confirmed} confirmed, and never sent again. " if confirmed else ""
        yield Reason("safe", "No unknown operations", f"{text}Effects that bypass the ledger are not covered.")


def _thread(
    case: Case, recorded: list[Operation] | None, questions: list[dict[str, Any]], answers: Mapping[str, Value] | None
) -> Iterator[Reason]:
    if case.status in ("done", "unreadable"):
        text = "The thread has finished." if case.status == "done" else "The thread's head cannot be read."
        yield Reason("blocked", "Nothing is due", text)
        return
    for finding in diagnose(case):
        answered = finding.check == "stale-answer" and (answers is None or bool(answers))
        here = finding.check != "router-raised" or finding.at.id == case.head.id
        if finding.check in _BLOCKING and finding.severity == "problem" and here and not answered:
            yield Reason("blocked", finding.title, f"{finding.message} {finding.advice}")
        elif finding.check in ("step-not-saved", "shared-interrupt") and finding.at.id == case.head.id:
            yield Reason("cannot_tell", finding.title, finding.message)
    if "incomplete" in case.state.caveats.values():
        yield Reason("blocked", "Part of its history is gone", "The agent would go on from a state with parts missing.")
    if answers is not None:
        yield from _answers(case, questions, answers)
    stopped = Resume.objects.filter(
        thread_id=case.thread_id, pk=_number(case.head.header.metadata.get("agentdebug_resume"))
    )
    ours = _repaired(case) or stopped.exists()
    settled_by_hand = any(op.settled_by and op.checkpoint_id == case.head.id for op in recorded or ())
    if case.status == "pending" and case.idle_seconds < STALLED_AFTER_SECONDS and not (ours or settled_by_hand):
        text = "The last step is less than 15 minutes old, and nothing says that its run has ended."
        yield Reason("cannot_tell", "It may still be running", text)


def _number(value: Value) -> int:
    return value if type(value) is int and 0 < value < 2**62 else 0


def _answers(case: Case, questions: list[dict[str, Any]], answers: Mapping[str, Value]) -> Iterator[Reason]:
    for stranger in answers.keys() - {question["id"] for question in questions}:
        yield Reason(
            "blocked", "No such question", f"The thread has no question {stranger!r} that can be answered now."
        )
    for question in (question for question in case.head.open_questions if question.id in answers):
        if fault := answer_forms.fault_in(question, answers[question.id or ""]):
            yield Reason("blocked", "The answer does not fit", fault)
    others = any(task.planned and task.state in ("due", "failed") for task in case.head.tasks)
    if questions and not answers and not others:
        yield Reason(
            "blocked", "It waits for an answer", "Answer the question. Otherwise the node would only ask again."
        )
