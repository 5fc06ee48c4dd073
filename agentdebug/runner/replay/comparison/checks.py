"""Compares each task of the experiment with the source and the base, and notes what the states would not show."""

from ...common import failures
from ...errors import CannotLoad
from ...protocol.results import FindingKind
from ...stand_ins.listed_tools import catalogue
from ...stand_ins.tokens import ESTIMATED
from ..answers.calls import store_use
from ..attempts import Attempt, Steps
from ..learnt import Answer, Lesson, Outcome
from ..lessons import Lessons, handling_key, node_key
from ..passes import STORE, Pass
from ..recording import RecordedTask, digest
from ..values import equal, leaves
from . import omissions
from .changes import Changes
from .findings import changed_code, changed_error, finding, listed, where


class Checks:
    def __init__(self, owner: Pass, lessons: Lessons, changes: Changes) -> None:
        self._pass, self._lessons, self._changes, self._job = owner, lessons, changes, owner.job

    def _changed(self, attempt: Attempt) -> list[str]:
        """Returns the places in which the node's code differs from the base's."""
        return self._changes.certain(_code_key(attempt), self._pass.reach(attempt))

    def differs_by_chance(self, attempt: Attempt, lesson: Lesson, recorded: RecordedTask) -> Steps[bool]:
        outcome, expected = self._pass.outcome(attempt), self._pass.expected(attempt, recorded)
        if outcome is None or expected is None:
            return False
        unchanged = not (self._changed(attempt) or self._changes.possible(self._pass.reach(attempt)))
        if unchanged and digest(outcome) == lesson["outcome"]:
            # An error's text can hold a path or a host, which are others here.
            alike_errors = "error" in outcome and type(attempt.error).__name__ in expected.get("error", "")
            # A fork that is given a context is there to show what comes of it.
            return bool(
                lesson["reproduced"] or (alike_errors and (self._job["replay"] or not self._job.get("context")))
            )
        as_the_base = digest(outcome) == lesson["outcome"] and lesson["reproduced"]
        if as_the_base and self._lessons.from_base and "set" in self._pass.reach(attempt).names:
            return True
        return (yield from self._pass.matches(attempt, recorded, unchanged=unchanged))

    def is_skewed_by_sandbox(self, attempt: Attempt) -> bool:
        """Tells whether the sandbox may have caused the result. What did the source's result no harm does not count."""
        error, scope = attempt.own_error, attempt.scope
        unseen = [f"call the tool {name}, which it gets from outside" for name in self._absent_tools(attempt)]
        if isinstance(error, PermissionError) and error.errno and not scope.refusals:
            unseen.append(f"read {error.filename or 'something outside'}")
        scope.blocked += unseen
        scope.refusals += len(unseen)
        tried = {*scope.blocked, *[STORE] * (attempt.read_store and self._job["replay"])}
        if attempt.lesson and not attempt.lesson["reproduced"] and self._pass.handling(attempt).has_own_code:
            return error is None  # its middleware got the recorded message, which had been through that already
        if error and scope.refusals and tried - {ESTIMATED, STORE}:
            return True
        return bool(tried - set(self._lessons.learnt["harmless"].get(node_key(attempt), ())))

    def _absent_tools(self, attempt: Attempt) -> set[str]:
        """Returns the tools that the source called here and the base lacks too, such as those of an MCP server."""
        if (lesson := self._lessons.at(attempt)) is None or lesson["reproduced"]:
            return set()
        results = self._pass.recording.results
        return {result.name for result in results if result.position == attempt.position} - catalogue.built

    def not_run(self, attempt: Attempt, problem: str) -> None:
        """Adds a finding if the node's code has changed. For a tool node, the tools themselves were checked already."""
        if attempt.node in self._pass.tool_nodes:
            return self._check_handling(attempt, problem)
        self._changes.remember(_code_key(attempt), self._pass.reach(attempt))
        if labels := self._changed(attempt):
            attempt.findings.append(changed_code("unverified", attempt, where(attempt), labels, problem))
        elif unread := [file for file in self._changes.possible(self._pass.reach(attempt)) if _hidden(attempt, file)]:
            text = f"{where(attempt)} uses {listed(unread)}, which changed after the thread ran, and {problem}."
            attempt.findings.append(finding("unknown", attempt, f"{listed(unread)} changed", text))
        return None

    def _check_handling(self, attempt: Attempt, problem: str) -> None:
        """Adds a finding if the code has changed through which a tool node passes results and errors."""
        self._changes.remember(key := handling_key(attempt), reach := self._pass.handling(attempt))
        if labels := self._changes.certain(key, reach):
            attempt.findings.append(changed_code("unverified", attempt, where(attempt), labels, problem))

    def alike(self, attempt: Attempt, lesson: Lesson, recorded: RecordedTask) -> Steps[None]:
        """Checks a task that gave what the source did."""
        if self._lessons.from_base:
            self._check_base(attempt, lesson, recorded)
        attempt.findings += omissions.dropped_calls(attempt, lesson)
        if attempt.node in self._pass.tool_nodes and self._has_lost_results(attempt, lesson):
            self._check_handling(attempt, "the thread keeps only what the older code made of a tool's result or error")
        if (
            self._lessons.from_base
            and lesson["ran"]
            and self._changed(attempt)
            and store_use(attempt) != lesson["store"]
        ):
            attempt.findings.append(finding("diverged", attempt, f"{where(attempt)} makes other calls to the Store"))
        if reached := [action for action in attempt.scope.blocked if action != ESTIMATED]:
            self.not_run(attempt, f"it tries to {reached[0]}")
        elif not attempt.inferred and self._does_less(attempt, lesson) and self._changed(attempt):
            self.not_run(attempt, "the thread keeps only what the older code made of the model's reply")
        elif attempt.inferred and self._changed(attempt):
            # The real reply may have called a tool, on a path that the inferred one does not take.
            offers_tools = any(call.kind == "model" and call.tools and not call.forced_tool for call in attempt.made)
            if (
                offers_tools
                or self._does_less(attempt, lesson)
                or not (yield from self._copes_with(attempt, lesson["alternatives"], recorded))
            ):
                self.not_run(attempt, "its result depends on a part of a reply that the thread does not keep")

    def _does_less(self, attempt: Attempt, lesson: Lesson) -> bool:
        """Tells whether the base's code has words that today's lacks. It may have cut a part out of a reply."""
        return not self._pass.reach(attempt).words.issuperset(lesson["words"])

    def _has_lost_results(self, attempt: Attempt, lesson: Lesson) -> bool:
        """Tells whether a tool raised an error, or the base's middleware did more to its result than today's does."""
        results = (
            self._pass.recording.result_of(call.id, attempt.position) for call in attempt.made if call.kind == "tool"
        )
        failed = any(result and result.message.status == "error" for result in results)
        return failed or not self._pass.handling(attempt).words.issuperset(lesson["handling"])

    def _copes_with(
        self, attempt: Attempt, alternatives: list[list[tuple[str, Answer]]], recorded: RecordedTask
    ) -> Steps[bool]:
        """Tells whether the task gives the recorded result for every answer that the source may have got."""
        last, copes = attempt, True
        for given in [] if attempt.nested else alternatives:
            script = [(call, answer) for (call, _), (_, answer) in zip(attempt.given, given, strict=False)]
            yield (last := self._pass.again(last, script=script))
            copes = copes and self._pass.is_close(last, recorded)
        if last is not attempt:
            yield (last := self._pass.again(last, script=list(attempt.given)))
            attempt.remembered = last.remembered
        return copes

    def different(self, attempt: Attempt, lesson: Lesson, recorded: RecordedTask) -> None:
        """Checks a task that gave another result. The server compares root states, but not errors or subgraphs."""
        outcome, expected = self._pass.outcome(attempt), self._pass.expected(attempt, recorded)
        if outcome is None or attempt.error in attempt.inner_errors:
            return
        is_new = digest(outcome) != lesson["outcome"] or not (self._lessons.from_base or self._job["as_it_ran"])
        if "writes" in outcome and is_new:
            attempt.findings += omissions.dropped_question(attempt, recorded)
        if expected is None:  # the source never got to the end of it, so only the base can be the measure
            if "error" in outcome and lesson["error"] is None and self._lessons.from_base:
                attempt.findings.append(changed_error(attempt, "", outcome["error"]))
            return
        if "error" in outcome or "error" in expected:
            attempt.findings.append(changed_error(attempt, expected.get("error", ""), outcome.get("error", "")))
        elif attempt.outer and not recorded.route and (keys := differing_keys(outcome, expected)):
            cause = f"{where(attempt)} left another value in {listed(keys)}"
            attempt.findings.append(finding("diverged", attempt, cause))
        if self._lessons.from_base or self._job["as_it_ran"]:
            self._check_base(attempt, lesson, recorded)

    def _check_base(self, attempt: Attempt, lesson: Lesson, recorded: RecordedTask) -> None:
        """Adds a finding if the base ran the task to its end, and got another result than the source."""
        if lesson["ran"] and not lesson["reproduced"] and not recorded.route:
            as_the_base = digest(self._pass.outcome(attempt)) == lesson["outcome"]
            kind: FindingKind = "unreproduced" if as_the_base else "wrong_base"
            attempt.findings.append(finding(kind, attempt, f"the base does not reproduce {where(attempt)}"))

    def must_have_context(self, attempt: Attempt) -> None:
        """Refuses the job if the task failed for lack of a runtime context, since that error is not the agent's."""
        error, missing = attempt.own_error, self._pass.agent.missing_context
        if not (missing and isinstance(error, AttributeError | TypeError | KeyError)):
            return
        if any(word in str(error) for word in ("NoneType", *missing)):
            example = ", ".join(f'"{name}": …' for name in missing)
            raise CannotLoad(
                f"The graph needs a runtime context, which checkpoints do not hold. {where(attempt)} raised"
                f" {type(error).__name__}: {error}, at {failures.own_frame(error)}."
                f" Give it with --context '{{{example}}}'."
            )


def _hidden(attempt: Attempt, file: str) -> bool:
    """Tells whether the task tried to read that file, which the sandbox does not let it read."""
    return any(action.startswith("read ") and action.endswith(file) for action in attempt.scope.blocked)


def _code_key(attempt: Attempt) -> str:
    return repr(attempt.source_position)


def differing_keys(outcome: Outcome, expected: Outcome) -> list[str]:
    """Returns the state keys that both outcomes wrote, with different values."""
    ours, theirs = outcome.get("writes", {}), expected.get("writes", {})

    def differs(key: str) -> bool:
        left, right = leaves(ours[key]), leaves(theirs[key])
        return left.keys() != right.keys() or not all(equal(left[path], right[path]) for path in left)

    return [key for key in ours.keys() & theirs.keys() if not key.startswith(("branch:", "join:")) and differs(key)]
