"""Whether a thread can be resumed without repeating a side effect, from its rows and its ledger."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from agentdebug.access.masking import mask
from agentdebug.sdk.tables import Operation
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.stalls import STALLED_AFTER_SECONDS
from checkpoints.history.reader import Reader
from checkpoints.history.summaries import question_line
from checkpoints.history.values import Value
from checkpoints.repairs.models import Resume
from checkpoints.sources.stores import Store
from ledger import fencing, operations

Verdict = Literal["safe", "cannot_tell", "blocked"]

# Findings that a resume would make worse, or silently pass over.
_BLOCKING = ("router-raised", "write-conflict", "clock-skew", "stale-answer")


@dataclass(frozen=True)
class Reason:
    verdict: Verdict
    title: str
    text: str
    operation_id: str | None = None


@dataclass(frozen=True)
class Preflight:
    head_id: str
    will_run: list[str]
    questions: list[dict[str, Any]]  # those that can be answered
    reasons: list[Reason]

    @property
    def verdict(self) -> Verdict:
        found = {reason.verdict for reason in self.reasons}
        return "blocked" if "blocked" in found else "cannot_tell" if "cannot_tell" in found else "safe"

    @property
    def obstacle(self) -> Reason | None:
        return next((reason for reason in self.reasons if reason.verdict == "blocked"), None)

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "verdict": self.verdict}


def preflight(store: Store, reader: Reader, thread_id: str, answers: Mapping[str, Value] | None = None) -> Preflight:
    """Without `answers`, it judges whether any resume could be proposed."""
    case = Case(reader, thread_id, mask)
    recorded = operations.of_thread(store.config, thread_id)
    outdated = _questions_predate_repair(store, case)
    questions = [
        {"id": q.id, "node": task.name, "value": mask(q.value), "line": question_line(mask(q.value))}
        for task in case.head.tasks
        for q in (task.questions if task.planned and task.state == "waiting" and not outdated else ())
    ]
    will_run = [task.name for task in case.head.tasks if task.planned and task.state != "finished"]
    reasons = [*_stops(store, thread_id), *_ledger(recorded), *_thread(case, recorded, questions, answers)]
    if outdated:
        text = "Its question was asked before the repair. The node runs again, and asks anew if it still needs to."
        reasons.append(Reason("safe", "The old question is not answered", text))
    return Preflight(case.head.id, will_run, questions, reasons)


def _questions_predate_repair(store: Store, case: Case) -> bool:
    if not case.head.open_questions or "agentdebug_repair" not in case.head.header.metadata:
        return False
    resumes = Resume.objects.filter(source=store.name, thread_id=case.thread_id, head_id=case.head.id)
    return not resumes.filter(state="interrupted").exists()


def _stops(store: Store, thread_id: str) -> Iterator[Reason]:
    if (quarantine := fencing.quarantine_of(store.config, thread_id)) is not None:
        yield Reason("blocked", "The thread is quarantined", mask(quarantine))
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
        text = "The thread has finished." if case.status == "done" else "Its head cannot be read."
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
    ours = "agentdebug_repair" in case.head.header.metadata
    settled_by_hand = any(op.settled_by and op.checkpoint_id == case.head.id for op in recorded or ())
    if case.status == "pending" and case.idle_seconds < STALLED_AFTER_SECONDS and not (ours or settled_by_hand):
        text = "Its last step is less than 15 minutes old and nothing says that its run has ended."
        yield Reason("cannot_tell", "It may still be running", text)


def _answers(case: Case, questions: list[dict[str, Any]], answers: Mapping[str, Value]) -> Iterator[Reason]:
    for stranger in answers.keys() - {question["id"] for question in questions}:
        yield Reason(
            "blocked", "No such question", f"The thread has no question {stranger!r} that can be answered now."
        )
    others = any(task.planned and task.state in ("due", "failed") for task in case.head.tasks)
    if questions and not answers and not others:
        yield Reason("blocked", "It waits for an answer", "Answer its question. Otherwise it would only ask again.")
