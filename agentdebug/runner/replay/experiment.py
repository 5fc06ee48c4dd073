"""The second pass of a fork: the one that the operator sees."""

import dataclasses
from typing import Any

from langchain_core.runnables import RunnableLambda, RunnableSequence
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Command

from ..graphs.code import routes
from ..graphs.loader import Agent
from ..graphs.objects import revive
from ..protocol import Frame, Wire
from ..stand_ins.memory_store import SandboxStore
from ..stand_ins.tokens import ESTIMATED
from .answers.answerer import Answers, node_ask
from .answers.guesses import holds_placeholder
from .attempts import Attempt, Steps, Unanswered
from .comparison import findings
from .comparison.changes import Changes
from .comparison.checks import Checks
from .lessons import Lessons
from .passes import START, Pass, in_a_call
from .recording import RecordedTask, Recording, digest
from .values import plain

ONE_STEP = "*"
GOTO = "__goto__"  # in a written result: where a node that has no edges leads


class Experiment(Pass):
    def __init__(
        self, agent: Agent, recording: Recording, job: Frame, lessons: Lessons, wire: Wire, store: SandboxStore
    ) -> None:
        super().__init__(agent, recording, job)
        self._lessons, self._wire, self._store = lessons, wire, store
        self.changes = Changes(job, lessons)
        self._checks = Checks(self, lessons, self.changes)
        answers = Answers(self, lessons, self.changes, wire)
        self.model, self.tool, self.embedding, self._fake = answers.model, answers.tool, answers.embedding, answers.fake
        self.asks: dict[str, Frame] = {}
        self.findings: list[Frame] = []
        self.paused = False
        self.leaned = False  # something was taken from the record, and not worked out by today's code
        self._steps_run: set[Any] = set()
        # While nothing has departed from the source, a task has the input that the source's had in its place.
        self._on_track = not any(job[name] for name in ("edits", "as_node", "answers", "interrupt_answers", "rows"))
        for result in recording.results:
            result.used = False

    def fake(self, attempt: Attempt, name: str) -> Any:
        return self._fake(attempt, name)

    def task(self, task: Any) -> Steps[Attempt]:
        attempt = self.begin(task)
        if self._pauses_before(attempt):
            self.paused = True
            return self._stop(attempt)
        attempt.scope.hurried = self.job["replay"]
        if (key := _result_key(attempt)) in self.job["answers"]:
            return (yield from self._stand_in(attempt, self.job["answers"][key]))
        attempt.lesson = self._lessons.of(attempt, on_track=self._on_track)
        yield attempt
        if attempt.node == START:
            self.claim_run(attempt)
            attempt.lesson = self._lessons.of(attempt, on_track=self._on_track)
        if attempt.inferred and not attempt.nested and self._shows_a_guess(attempt):
            yield (attempt := self.again(attempt, guessing=False))
        return (yield from self._conclude(attempt))

    def _pauses_before(self, attempt: Attempt) -> bool:
        """A fork that goes on from a pause runs at least the step that it was paused before."""
        until, last = self.job["until"], self.job["last_step"]
        if last is not None and attempt.position[0][0] > last:
            return True
        moved = bool(self._steps_run) and attempt.step not in self._steps_run
        reached = attempt.node == until and (moved or self.job["rows"] is None)
        return (reached or (until == ONE_STEP and moved)) and attempt.node != START and not in_a_call(attempt.task)

    def _shows_a_guess(self, attempt: Attempt) -> bool:
        """Whether a part of a reply that the thread does not keep has reached the result, or a new request."""
        answered = {call.digest for call, _ in attempt.given}
        new = [call for call in attempt.made if call.digest not in answered]
        asked = [call.request if call.kind == "model" else plain(call.arguments) for call in new]
        only_compared = self.job["replay"] and not self.job["live"]
        return holds_placeholder([self.outcome(attempt), [] if only_compared else asked])

    def _conclude(self, attempt: Attempt) -> Steps[Attempt]:
        lesson = None if attempt.off_record else attempt.lesson
        recorded = lesson and self.recording.tasks.get(lesson["position"])
        if attempt.stopped:
            known = {*(entry[2] for entry in lesson["calls"]), *lesson["unanswered"]} if lesson else set()
            if recorded and not self.paused and known.issuperset(attempt.unanswered) and self._copy(attempt, recorded):
                return self._finish(attempt, "copied")
            return self._stop(attempt)
        # A source of values alone has no answer to follow, but it has what came of it.
        untold = isinstance(attempt.error, GraphInterrupt) and self.job["follow"] and recorded and recorded.route
        if untold and recorded and recorded.finished and self._copy(attempt, recorded):
            return self._finish(attempt, "copied")
        exactly = alike = self.is_equal(attempt, recorded)
        if lesson and recorded and not exactly:
            alike = yield from self._checks.differs_by_chance(attempt, lesson, recorded)
        if not alike and self._checks.is_spoilt(attempt):
            if recorded and self._copy(attempt, recorded):
                return self._finish(attempt, "copied")
            if attempt.scope.refusals:
                return self._ask_for_result(attempt)
        if lesson and recorded and alike:
            yield from self._checks.alike(attempt, lesson, recorded)
            self.leaned |= bool(set(attempt.scope.blocked) - {ESTIMATED})
            if not exactly:  # a fresh id or time would make every later request a new one
                self.repeat(attempt, recorded)
            return self._finish(attempt, "ran", steadied=not (exactly or attempt.inferred))
        self._checks.context(attempt)
        if lesson and recorded:
            self._checks.different(attempt, lesson, recorded)
            self._on_track &= self.outcome(attempt) is None or self.expected(attempt, recorded) is None
        return self._finish(attempt, "ran")

    def _copy(self, attempt: Attempt, recorded: RecordedTask) -> bool:
        """Ends the task as it ended in the source, if that is known and wanted."""
        failed = recorded.error and not recorded.finished
        if (failed and not self._goes_past_errors(attempt)) or not self.repeat(attempt, recorded):
            return False
        self.leaned = True
        attempt.findings = [found for found in attempt.findings if found["kind"] != "request"]
        self._checks.not_run(attempt, "it cannot run to its end in the sandbox")
        return True

    def _goes_past_errors(self, attempt: Attempt) -> bool:
        """A recorded error is repeated on the way to what followed it. At the end, the operator would rather answer."""
        later_turns = any(turn["after_step"] >= attempt.position[0][0] - 1 for turn in self.job["turns"])
        outer = self.recording.tasks.get(attempt.position[:-1])
        return bool(self.job["replay"] or (self.job["follow"] and later_turns) or (outer and outer.finished))

    def _ask_for_result(self, attempt: Attempt) -> Attempt:
        recorded = self.recording.tasks.get(attempt.position)
        hint = _as_answer(self.recording.writes(recorded), attempt.task) if recorded and recorded.finished else None
        attempt.asks.append(node_ask(attempt, _result_key(attempt), hint))
        attempt.unanswered += (attempt.lesson or {}).get("unanswered", [_result_key(attempt)])
        attempt.calls, attempt.remembered, attempt.error = [], [], None
        self._report(attempt, "stopped")
        return self._stop(attempt)

    def _stand_in(self, attempt: Attempt, answer: Any) -> Steps[Attempt]:
        """The operator's result takes the node's place, and its edges and routers run."""
        task, attempt.off_record = attempt.task, True
        if in_a_call(task):
            task.writes.append(("__return__", revive(answer)))
            return self._finish(attempt, "answered")
        update = revive({key: value for key, value in answer.items() if key != GOTO})
        result = Command(update=update, goto=answer[GOTO]) if GOTO in answer else update
        attempt.task = dataclasses.replace(task, proc=RunnableSequence(RunnableLambda(lambda _: result), *task.writers))
        yield attempt
        return self._stop(attempt) if attempt.stopped else self._finish(attempt, "answered")

    def _stop(self, attempt: Attempt) -> Attempt:
        """It will run again, and must then find the Store as it did now."""
        attempt.stopped, attempt.error = True, Unanswered("The fork has stopped to ask.")
        if self.job["replay"] and not self.was_attempted(attempt):
            attempt.asks, attempt.findings = [], []
        self._hand_up(attempt)
        if not attempt.outer:
            self.asks.update({ask["key"]: ask for ask in attempt.asks})
        return self.end(attempt)

    def _finish(self, attempt: Attempt, how: str, *, steadied: bool = False) -> Attempt:
        self.leaned |= any(call["answer"] in ("recording", "inferred") for call in attempt.calls)
        self._on_track &= not attempt.off_record
        self._hand_up(attempt)
        if attempt.remembered:
            rows = self._store.rows(attempt.remembered)
            self._wire.send("memory", rows=rows, step=attempt.position[0][0], node=attempt.node)
        if attempt.node != START and not isinstance(attempt.error, GraphInterrupt):
            self._steps_run.add(attempt.step)
            self._report(attempt, how, steadied)
        return self.end(attempt)

    def _hand_up(self, attempt: Attempt) -> None:
        (attempt.outer.findings if attempt.outer else self.findings).extend(attempt.findings)

    def _report(self, attempt: Attempt, how: str, steadied: bool = False) -> None:
        error = None if isinstance(attempt.error, GraphBubbleUp) else attempt.error
        step = {"node": attempt.node, "path": attempt.path, "step": attempt.position[0][0], "how": how}
        step |= {"calls": attempt.calls, "blocked": attempt.scope.blocked, "steadied": steadied}
        step["error"] = type(error).__name__ if error else ""
        detail = {} if self.job["replay"] else {
            "requests": [call.exact for call in attempt.made if call.kind == "model"],
            "traceback": findings.own_traceback(error) if error and attempt.own_error else "",
            "output": "".join(attempt.printed),
        }  # fmt: skip
        self._wire.send("step", step=step, detail=findings.shown(detail) if any(detail.values()) else None)


def _result_key(attempt: Attempt) -> str:
    return digest(["node", attempt.position])


def _as_answer(writes: list[tuple[str, Any]], task: Any) -> Any:
    """Recorded writes, as the operator would write them."""
    if in_a_call(task):
        return dict(writes).get("__return__")
    update = {key: value for key, value in writes if not key.startswith(("branch:", "join:", "__"))}
    targets = [key.removeprefix("branch:to:") for key, _ in writes if key.startswith("branch:to:")]
    return {**update, GOTO: targets} if targets and not any(routes(task.writers)) else update
