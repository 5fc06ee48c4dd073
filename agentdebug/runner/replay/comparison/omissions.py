"""Finds what the base did and today's code leaves out. The states do not show that while the recording answers."""

from collections.abc import Iterator
from typing import Any

from ...graphs.structure import breakpoints, own_step_limit
from ...protocol.results import Finding
from ..attempts import Attempt
from ..learnt import Lesson
from ..recording import RecordedTask, Recording
from .findings import finding, where


def _omission(attempt: "Attempt | None", cause: str) -> Finding:
    """Builds a finding with a name, by which an exported test knows whether its fork had the finding already."""
    return {**finding("diverged", attempt, cause), "name": cause}


def dropped_calls(attempt: Attempt, lesson: Lesson) -> Iterator[Finding]:
    """Yields a finding for each call that a task leaves out, although it gave what the source did."""
    called = {name for kind, name, _ in lesson["calls"] if kind == "tool"}
    for name in sorted(called - {call.name for call in attempt.made}):
        yield _omission(attempt, f"{where(attempt)} no longer calls `{name}`")
    asked = sum(kind == "model" for kind, _, _ in lesson["calls"])
    if asked > sum(call.kind == "model" for call in attempt.made):
        yield _omission(attempt, f"{where(attempt)} leaves out a call to the model")


def dropped_question(attempt: Attempt, recorded: RecordedTask) -> Iterator[Finding]:
    """Yields a finding if a task ran to its end without a question that it asked in the source."""
    if recorded.finished and recorded.rounds > len(attempt.resumed_with):
        yield _omission(attempt, f"{where(attempt)} no longer stops to ask")


def moved_breakpoints(graph: Any, of_base: list[tuple[str, str]], recording: Recording) -> Iterator[Finding]:
    """Yields a finding for each changed breakpoint that the source reached. Checkpoints do not record such stops."""
    old, new = {(side, node) for side, node in of_base}, set(breakpoints(graph))
    for side, node in sorted(old ^ new):
        if steps := [position[0][0] for position in recording.tasks if position[-1][1] == node]:
            change = "now" if (side, node) in new else "no longer"
            yield {**_omission(None, f"the run {change} waits {side} `{node}`"), "step": min(steps)}


def lowered_limit(graph: Any, of_base: "int | None", recording: Recording) -> Iterator[Finding]:
    """Yields a finding if a run of the source took more steps than the graph now allows."""
    if not (limit := own_step_limit(graph)) or limit == of_base:
        return
    began, resumed = None, {position[0][0] for position, task in recording.tasks.items() if task.question}
    for (step, node, _), *_ in sorted(position for position in recording.tasks if len(position) == 1):
        began = step if began is None or node == "__start__" or step in resumed else began
        if step - began >= limit:
            yield {**_omission(None, f"the run now ends at the graph's recursion limit of {limit}"), "step": step}
            return
