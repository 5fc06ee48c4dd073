"""Makes the second pass of a fork, which is the one that the operator sees."""

import dataclasses
from typing import Any

from langchain_core.runnables import RunnableLambda, RunnableSequence
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Command

from ..common.tracebacks import own_traceback
from ..graphs.code import routes
from ..graphs.loader import Agent
from ..graphs.objects import revive
from ..protocol import received
from ..protocol.messages import StepEnding, StepReport
from ..protocol.results import Ask, Finding
from ..stand_ins.memory_store import SandboxStore
from ..stand_ins.tokens import ESTIMATED
from ..wire import Wire
from .answers.answerer import Answers, node_ask
from .answers.guesses import holds_placeholder
from .attempts import Attempt, Steps, Unanswered
from .comparison import findings
from .comparison.changes import Changes
from .comparison.checks import Checks
from .comparison.departures import Departures
from .lessons import Lessons
from .passes import START, Pass, in_a_call
from .recording import RecordedTask, Recording, digest
from .values import plain

ONE_STEP = "*"
GOTO = "__goto__"  # in a written result: where a node that has no edges leads


class Experiment(Pass):
    def __init__(
        self, agent: Agent, recording: Recording, job: received.Fork, lessons: Lessons, wire: Wire, store: SandboxStore
    ) -> None:
        super().__init__(agent, recording, job)
        self._lessons, self._wire, self._store = lessons, wire, store
        self.changes = Changes(job, lessons)
        self._checks = Checks(self, lessons, self.changes)
        self._departures = Departures(self, lessons)
        answers = Answers(self, lessons, self.changes, wire)
        self.model, self.tool, self.embedding, self._fake = answers.model, answers.tool, answers.embedding, answers.fake
        self.asks: dict[str, Ask] = {}
        self.findings: list[Finding] = []
        self.paused = False
        self.used_recording = False  # something was taken from the record, and not worked out by today's code
        self._steps_run: set[Any] = set()
        # While nothing has departed from the source, a task has the input that the source's had in its place.
        self._on_track = not any((job["edits"], job["as_node"], job["answers"], job["interrupt_answers"], job["rows"]))
        for result in recording.results:
            result.used = False

    def fake(self, attempt: Attempt, name: str) -> Any:
        return self._fake(attempt, name)

    def task(self, task: Any) -> Steps[Attempt]:
        attempt = self.begin(task)
        if self._pauses_before(attempt):
            self.paused = True
            return self._stop(attempt)
        attempt.scope.skips_sleep = self.job["replay"]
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
        """Tells whether to pause here. A fork that goes on from a pause runs at least the step that was next."""
        until, last = self.job["until"], self.job["last_step"]
        if last is not None and attempt.position[0][0] > last:
            return True
        moved = bool(self._steps_run) and attempt.step not in self._steps_run
        reached = attempt.node == until and (moved or self.job["rows"] is None)
        return (reached or (until == ONE_STEP and moved)) and attempt.node != START and not in_a_call(attempt.task)

    def _shows_a_guess(self, attempt: Attempt) -> bool:
        """Tells whether a part of a reply that the thread does not keep has reached the result, or a new request."""
        answered = {call.digest for call, _ in attempt.given}
        new = [call for call in attempt.made if call.digest not in answered]
        asked = [call.request if call.kind == "model" else plain(call.arguments) for call in new]
        only_compared = self.job["replay"] and not self.job["live"]
        return holds_placeholder([self.outcome(attempt), [] if only_compared else asked])

    def _conclude(self, attempt: Attempt) -> Steps[Attempt]:
        lesson = None if attempt.off_record else attempt.lesson
        recorded = self.recording.tasks.get(lesson["position"]) if lesson else None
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
        if not alike and self._checks.is_skewed_by_sandbox(attempt):
            if recorded and self._copy(attempt, recorded):
                return self._finish(attempt, "copied")
            if attempt.scope.refusals:
                return self._ask_for_result(attempt)
        if lesson and recorded and alike:
            yield from self._checks.alike(attempt, lesson, recorded)
            self.used_recording |= bool(set(attempt.scope.blocked) - {ESTIMATED})
            if not exactly:  # a fresh id or time would make every later request a new one
                self.repeat(attempt, recorded)
            return self._finish(attempt, "ran", steadied=not (exactly or attempt.inferred))
        self._checks.must_have_context(attempt)
        if lesson and recorded:
            self._checks.different(attempt, lesson, recorded)
            self._on_track &= self.outcome(attempt) is None or self.expected(attempt, recorded) is None
        self._departures.check(attempt)
        return self._finish(attempt, "ran")

    def _copy(self, attempt: Attempt, recorded: RecordedTask) -> bool:
        """Ends the task as it ended in the source, if that is known and wanted."""
        failed = recorded.error and not recorded.finished
        if (failed and not self._goes_past_errors(attempt)) or not self.repeat(attempt, recorded):
            return False
        self.used_recording = True
        attempt.findings = [found for found in attempt.findings if found["kind"] != "request"]
        self._checks.not_run(attempt, "it cannot run to its end in the sandbox")
        return True

    def _goes_past_errors(self, attempt: Attempt) -> bool:
        """Tells whether to repeat a recorded error to reach what followed. At the end, the operator answers instead."""
        later_turns = any((turn["after_step"] or 0) >= attempt.position[0][0] - 1 for turn in self.job["turns"])
        outer = self.recording.tasks.get(attempt.position[:-1])
        return bool(self.job["replay"] or (self.job["follow"] and later_turns) or (outer and outer.finished))

    def _ask_for_result(self, attempt: Attempt) -> Attempt:
        recorded = self.recording.tasks.get(attempt.position)
        hint = _as_answer(self.recording.writes(recorded), attempt.task) if recorded and recorded.finished else None
        attempt.asks.append(node_ask(attempt, _result_key(attempt), hint))
        attempt.unanswered += attempt.lesson["unanswered"] if attempt.lesson else [_result_key(attempt)]
        attempt.calls, attempt.remembered, attempt.error = [], [], None
        self._report(attempt, "stopped")
        return self._stop(attempt)

    def _stand_in(self, attempt: Attempt, answer: Any) -> Steps[Attempt]:
        """Puts the operator's result in the node's place, and runs the node's edges and routers."""
        task, attempt.off_record = attempt.task, True
        if in_a_call(task):
            task.writes.append(("__return__", revive(answer)))
        else:
            update = revive({key: value for key, value in answer.items() if key != GOTO})
            result = Command(update=update, goto=answer[GOTO]) if GOTO in answer else update
            proc: Any = RunnableSequence(RunnableLambda(lambda _: result), *task.writers)
            attempt.task = dataclasses.replace(task, proc=proc)
            yield attempt
        if attempt.stopped:
            return self._stop(attempt)
        self._departures.check(attempt)
        return self._finish(attempt, "answered")

    def _stop(self, attempt: Attempt) -> Attempt:
        """Ends an attempt at a task that cannot go on until the operator has answered or continued the fork."""
        attempt.stopped, attempt.error = True, Unanswered("The fork has stopped to ask.")
        if self.job["replay"] and not self.was_attempted(attempt):
            attempt.asks, attempt.findings = [], []
        self._hand_up(attempt)
        if not attempt.outer:
            self.asks.update({ask["key"]: ask for ask in attempt.asks})
        return self.end(attempt)

    def _finish(self, attempt: Attempt, how: StepEnding, *, steadied: bool = False) -> Attempt:
        self.used_recording |= any(call["answer"] in ("recording", "inferred") for call in attempt.calls)
        self._on_track &= not attempt.off_record
        self._hand_up(attempt)
        if attempt.remembered:
            rows = self._store.rows(attempt.remembered)
            self._wire.send({"type": "memory", "rows": rows, "step": attempt.position[0][0], "node": attempt.node})
        if attempt.node != START and not isinstance(attempt.error, GraphInterrupt):
            self._steps_run.add(attempt.step)
            self._report(attempt, how, steadied)
        return self.end(attempt)

    def _hand_up(self, attempt: Attempt) -> None:
        (attempt.outer.findings if attempt.outer else self.findings).extend(attempt.findings)

    def _report(self, attempt: Attempt, how: StepEnding, steadied: bool = False) -> None:
        error = None if isinstance(attempt.error, GraphBubbleUp) else attempt.error
        step: StepReport = {
            "node": attempt.node,
            "path": attempt.path,
            "step": attempt.position[0][0],
            "how": how,
            "calls": attempt.calls,
            "blocked": attempt.scope.blocked,
            "steadied": steadied,
            "error": type(error).__name__ if error else "",
        }
        detail = {} if self.job["replay"] else {
            "requests": [call.exact for call in attempt.made if call.kind == "model"],
            "traceback": own_traceback(error) if error and attempt.own_error else "",
            "output": "".join(attempt.printed),
        }  # fmt: skip
        content = findings.for_server(detail) if any(detail.values()) else None
        self._wire.send({"type": "step", "step": step, "detail": content})


def _result_key(attempt: Attempt) -> str:
    return digest(["node", attempt.position])


def _as_answer(writes: list[tuple[str, Any]], task: Any) -> Any:
    """Converts recorded writes into the result that the operator would write."""
    if in_a_call(task):
        return dict(writes).get("__return__")
    update = {key: value for key, value in writes if not key.startswith(("branch:", "join:", "__"))}
    targets = [key.removeprefix("branch:to:") for key, _ in writes if key.startswith("branch:to:")]
    return {**update, GOTO: targets} if targets and not any(routes(task.writers)) else update
