"""Makes the first pass of a fork, which runs the source unedited under the code that it ran under."""

from collections import Counter
from typing import Any

from langgraph.errors import GraphBubbleUp, GraphInterrupt

from ..common.failures import ask_for_secrets
from ..graphs.code import Fingerprints
from ..graphs.loader import Agent
from ..protocol import received
from ..protocol.messages import ModelRequest, ModelResponse
from .answers import recorded_answers, tool_code
from .answers.calls import ModelCall, ToolCall, store_use
from .answers.inference import Search, is_genuine
from .attempts import Attempt, Steps, Unanswered
from .learnt import Answer, Outcome, RequestAspects, nothing_learnt
from .lessons import handling_key, node_key, trial_key
from .passes import STORE, Pass, in_a_call
from .recording import RecordedTask, Recording, digest, messages_in

_misses: Counter[str] = Counter()  # searches in a row that found nothing, by node, among this process's threads


class Baseline(Pass):
    def __init__(self, agent: Agent, recording: Recording, job: received.Fork) -> None:
        super().__init__(agent, recording, job)
        self.learnt = nothing_learnt()
        self.code = Fingerprints(self.learnt["code"])
        self.requests: dict[str, RequestAspects] = {}  # by digest
        self._is_base = job.get("is_base", False)

    def task(self, task: Any) -> Steps[Attempt]:
        """Runs a task, and ends it as it ended in the source, so that the next task starts from the source's state."""
        attempt = first = self.begin(task)
        recorded = self.recording.tasks.get(attempt.position)
        expected = self.expected(attempt, recorded)
        if recorded and expected and "error" not in expected:
            attempt.search = Search(self, attempt, recorded, expected)
        attempt.scope.skips_sleep = True
        yield attempt
        self.claim_run(attempt)
        recorded = self.recording.tasks.get(attempt.position)
        outcome, others = self.outcome(attempt), []
        if "error" in (outcome or {}) and attempt.error and not (recorded and recorded.error):
            ask_for_secrets(self.job, attempt.error)
        exactly = reproduced = self.is_equal(attempt, recorded)
        if recorded and not exactly and attempt.search and attempt.given:
            attempt, reproduced = yield from self._infer(attempt)
        elif recorded and not exactly and expected:
            reproduced = yield from self.matches(attempt, recorded, unchanged=True)
        if reproduced and attempt.inferred and self._may_have_changed(attempt):
            others = yield from first.search.alternatives()
            attempt = first.search.last
        # Replies that the thread does hold still count if the node made something else of them.
        learnt_from = attempt if reproduced else first
        self._learn(learnt_from, self.outcome(attempt) if reproduced else outcome, reproduced, others)
        return self.end(self._as_the_source(attempt, recorded, keep=reproduced and self.is_equal(attempt, recorded)))

    def _infer(self, attempt: Attempt) -> Steps[tuple[Attempt, bool]]:
        key = node_key(attempt)
        last, found = yield from attempt.search.run(attempt, patience=1 if _misses[key] < 3 else 0.1)
        _misses[key] = 0 if found else _misses[key] + 1
        return last, found

    def _may_have_changed(self, attempt: Attempt) -> bool:
        return bool(self._is_base and self.reach(attempt).files & set(self.job["base"]["changed"]))

    def _as_the_source(self, attempt: Attempt, recorded: "RecordedTask | None", *, keep: bool) -> Attempt:
        error = None if attempt.stopped else attempt.error
        # A source of values alone has no answers to its questions, but it has what came of them.
        untold = isinstance(error, GraphInterrupt) and recorded and recorded.route and recorded.finished
        unrecorded = isinstance(error, GraphBubbleUp) and self.expected(attempt, recorded) is None
        if (keep or unrecorded) and not untold:
            return attempt
        if not (recorded and self.repeat(attempt, recorded)) and (attempt.stopped or not in_a_call(attempt.task)):
            attempt.stopped, attempt.error = True, Unanswered("The source went no further.")
        return attempt

    def _learn(self, attempt: Attempt, outcome: Outcome | None, reproduced: bool, others: list[Attempt]) -> None:
        models = [call for call in attempt.made if call.kind == "model"]
        given = attempt.given if reproduced or self._got_its_own_replies(attempt) else []
        # After a wrong guess, what the node went on to ask says nothing of the source.
        guessed = next((n for n, (_, answer) in enumerate(attempt.given) if not given and "value" in answer), None)
        made = attempt.made if guessed is None else attempt.made[: attempt.made.index(attempt.given[guessed][0]) + 1]
        self.requests |= {call.digest: call.request for call in models}
        tried = [*attempt.scope.blocked, *[STORE] * attempt.read_store]
        if reproduced and attempt.error is None:
            self.learnt["harmless"].setdefault(node_key(attempt), []).extend(tried)
        if self._is_base:
            self.code.add(repr(attempt.position), self.reach(attempt))
            self.code.add(handling_key(attempt), self.handling(attempt))
        rewrites = self._is_base and _rewrites_replies(attempt)
        answered = not attempt.stopped and len(given) == len(attempt.given)
        self.learnt["tasks"].append({
            "position": attempt.position,
            "round": len(attempt.resumed_with),
            "input": attempt.input,
            "calls": [(call.kind, call.name, call.digest) for call in made],
            "unanswered": attempt.unanswered,
            "store": store_use(attempt),
            "words": sorted(self.reach(attempt).words) if self._is_base and (attempt.inferred or rewrites) else [],
            "handling": sorted(self.handling(attempt).words) if self._is_base else [],
            "given": _listed(given),
            "alternatives": [_listed(other.given) for other in others],
            "reproduced": reproduced,
            "ran": answered and not (tried and not reproduced),
            "outcome": digest(outcome) if answered else None,
            "error": outcome.get("error") if outcome and answered else None,
        })  # fmt: skip

    def _got_its_own_replies(self, attempt: Attempt) -> bool:
        """Tells whether each call got its own reply. If some reply was never stored, the rest may be misplaced."""
        replies = self.recording.replies_at(attempt.position)
        stored = [answer for _, answer in attempt.given if "reply" in answer]
        genuine = attempt.search is None or all(map(is_genuine, replies))
        return len(stored) == len(replies) and genuine and not attempt.inferred

    def model(self, attempt: Attempt, call: ModelCall) -> Any:
        attempt.made.append(call)
        if attempt.script is not None or attempt.trial:
            return recorded_answers.give_again(self, attempt, call)
        answer, nth = attempt.search and attempt.search.answer(attempt, call), len(attempt.given)
        if not attempt.search and nth < len(self.recording.replies_at(attempt.position)):
            answer = {"reply": nth, "position": attempt.position}
        if not answer:
            raise attempt.stop(call.digest)
        reply = recorded_answers.give(self, attempt, call, answer)
        if self._is_base and not call.http:
            reply.model_fields_set.discard("content")  # pydantic adds it again if the node sets the content
        return reply

    def embedding(self, attempt: Attempt, request: ModelRequest) -> ModelResponse | None:
        return None

    def tool(self, attempt: Attempt, call: ToolCall) -> Steps[Any]:
        if attempt.trial:  # one tool that is being tried calls another
            return tool_code.result_of((yield from tool_code.within(attempt, attempt.scope)))
        attempt.made.append(call)
        if self._is_base:
            self.code.add(f"tool {call.name}", call.reach)
            key = trial_key(attempt.position, call)
            if self.contained and call.reach.has_own_code and not call.is_subagent and key not in self.learnt["trials"]:
                self.learnt["trials"][key] = yield from tool_code.steady_result(attempt)
        contexts = self.learnt["contexts"].setdefault(call.digest, [])
        if self.contained and attempt.position in self.recording.runs and call.is_subagent:
            contexts.append(call.context)
            if run := (yield from tool_code.entered(attempt)):
                return tool_code.result_of(run)
        if call.id is None and attempt.script is not None:
            return recorded_answers.give_again(self, attempt, call)
        if call.id is None and (answer := attempt.search and attempt.search.answer(attempt, call)):
            contexts.append(call.context)
            return recorded_answers.give(self, attempt, call, answer)
        recorded = self.recording.tasks.get(attempt.position)
        asks_first = recorded is not None and recorded.rounds > len(attempt.resumed_with)
        if call.id is None or asks_first or not (result := recorded_answers.tool_result(self, attempt, call)):
            raise attempt.stop(call.digest)
        contexts.append(call.context)
        answer = next((answer for other, answer in attempt.script or () if other.digest == call.digest), None)
        if attempt.search and self.handling(attempt).has_own_code:
            answer = attempt.search.answer(attempt, call)
        return recorded_answers.give_result(self, attempt, call, result, answer)


def _rewrites_replies(attempt: Attempt) -> bool:
    """Tells whether the node changes a model's message, so that the stored one is not what the model gave."""
    written = messages_in([value for _, value in attempt.task.writes])
    has_reply = any("reply" in answer and not call.http for call, answer in attempt.given)
    return has_reply and all("content" in message.model_fields_set for message in written)


def _listed(given: list[tuple[Any, Answer]]) -> list[tuple[str, Answer]]:
    return [(call.digest, answer) for call, answer in given]
