"""Finds the first task that ends otherwise than the source's task in its place, whatever it was given.

The server compares the root graph's states. They show neither errors nor questions, nothing inside a subgraph, and no
result of a step that did not complete.
"""

from langgraph.errors import GraphInterrupt

from ...protocol.results import Finding
from ...sandbox.origins import without_roots
from ..attempts import Attempt
from ..learnt import Outcome
from ..lessons import Lessons
from ..passes import Pass
from ..recording import RecordedTask, digest
from .checks import differing_keys
from .findings import changed_error, finding, listed, where


class Departures:
    def __init__(self, owner: Pass, lessons: Lessons) -> None:
        self._pass, self._lessons, self._found = owner, lessons, False

    def check(self, attempt: Attempt) -> None:
        """Adds a finding if the task is the first to depart, and no other check has said so."""
        replay, recorded = self._pass.job["replay"], self._pass.recording.tasks.get(attempt.source_position)
        self._found |= any(found["kind"] == "diverged" for found in attempt.findings)
        if self._found or recorded is None or _passes_on(attempt):
            return
        # A replay's verdict compares questions itself, and only a live reply gives it errors that nothing has checked.
        if replay and not (self._pass.job["live"] and attempt.own_error):
            return
        outcome, expected = self._pass.outcome(attempt), self._pass.expected(attempt, recorded)
        if outcome is None or self._is_alike(attempt, recorded, outcome, expected):
            return
        if found := _described(attempt, recorded, outcome, expected or {}):
            self._found = True
            attempt.findings.append(found if replay else {**found, "kind": "departed", "name": attempt.path[0]})

    def _is_alike(self, attempt: Attempt, recorded: RecordedTask, outcome: Outcome, expected: Outcome | None) -> bool:
        """Tells whether the task ended as in the source, as far as that is known, except for ids, times and paths."""
        lesson = attempt.lesson or self._lessons.at(attempt)
        of_base = lesson["outcome"] if lesson else None
        if "question" in outcome and _question_is_lost(attempt, recorded):  # so only the base can be the measure
            rerun = attempt.lesson and not (attempt.off_record or self._lessons.from_base)
            return bool(rerun) or of_base in (None, digest(outcome))
        if expected is None:  # the source stopped short, which is no departure unless the operator took the task on
            return not (attempt.off_record or len(attempt.resumed_with) > len(recorded.answers))
        if "error" in expected and digest(outcome) == of_base and type(attempt.error).__name__ in expected["error"]:
            return True
        if outcome in (expected, {"error": without_roots(expected.get("error", ""))}):
            return True
        return self._pass.is_close(attempt, recorded)


def _question_is_lost(attempt: Attempt, recorded: RecordedTask) -> bool:
    """Tells whether the source may have asked a question here that it does not keep.

    A thread keeps only a task's last question. Some sources keep no answers, or no question once it is answered.
    """
    untold = recorded.finished and (recorded.route or (recorded.question and not recorded.answers))
    return bool(untold) or len(attempt.resumed_with) < recorded.rounds - 1


def _passes_on(attempt: Attempt) -> bool:
    """Tells whether the task only passes on the error or the questions of the tasks inside it."""
    if isinstance(attempt.error, GraphInterrupt):
        return any(isinstance(error, GraphInterrupt) for error in attempt.inner_errors)
    return attempt.error in attempt.inner_errors


def _described(attempt: Attempt, recorded: RecordedTask, outcome: Outcome, expected: Outcome) -> Finding | None:
    """Puts the difference into words. Returns None if the two differ only in what does not count."""
    if "error" in outcome or "error" in expected:
        return changed_error(attempt, expected.get("error", ""), outcome.get("error", ""))
    asked = recorded.rounds > len(attempt.resumed_with)
    if "question" in outcome:
        what = "asks another question" if asked else "asks a question that it did not ask in the source"
    elif "writes" not in expected:
        what = "no longer stops to ask" if asked else "ran to its end, which it did not do in the source"
    elif recorded.route:  # a source of values alone has no exact writes
        return None
    elif keys := differing_keys(outcome, expected):
        what = f"left another value in {listed(keys)}"
    elif attempt.off_record or attempt.lesson is None:
        what = "gave another result"
    else:  # changed code may write a value that the state has already, or leave such a write out
        return None
    return finding("diverged", attempt, f"{where(attempt)} {what}")
