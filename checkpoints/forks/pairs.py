"""Lays a fork's steps beside its source's, and marks where they first differ."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from agentdebug.config import SANDBOX_SOURCE
from agentdebug.web.shortcuts import link
from checkpoints.doctor.case import WRITE_BYTES
from checkpoints.forks.comparison import Comparison
from checkpoints.forks.models import Fork
from checkpoints.forks.states import WORKING
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.threads.debugger.timeline import Row, Timeline

_AHEAD = 3  # steps of the source that are shown beyond the fork's last


@dataclass
class Pair:
    number: int
    source: dict[str, Any] | None = None
    fork: dict[str, Any] | None = None
    tasks: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # from `Fork.steps`, each with its place
    mark: str = ""


@dataclass
class Table:
    pairs: list[Pair]
    divergence: dict[str, Any] | None = None
    shows_in_state: bool = False
    further: int = 0  # steps of the source that are left out


def table(fork: Fork, comparison: Comparison, *, around_the_fork: bool = False) -> Table:
    in_state = comparison.divergence()
    # The fork's own record knows of errors and questions too, which the states do not show.
    found = min(filter(None, [in_state, fork.divergence]), key=itemgetter("step"), default=None)
    ours = _cells(comparison.ours, comparison.fork, SANDBOX_SOURCE, tried=fork.state not in WORKING)
    last = max(ours, default=0) + _AHEAD if around_the_fork else max(comparison.source, default=0)
    near = {number: step for number, step in comparison.source.items() if number <= last}
    theirs = _cells(comparison.theirs, near, fork.copied_from[0], tried=len(near) == len(comparison.source))
    pairs = {number: Pair(number, theirs.get(number), ours.get(number)) for number in ours.keys() | theirs.keys()}
    _add_tasks(fork, pairs, comparison.rerouted)
    if found and found["step"] in pairs:
        pairs[found["step"]].mark = "first difference"
        if found["node"] is None and (number := _first_effect(comparison, pairs.values(), found["step"])) is not None:
            pairs[number].mark = "first to act on it"
    further = len(comparison.source) - len(near)
    return Table([pairs[number] for number in sorted(pairs)], found, found is in_state, further)


def alone(fork: Fork) -> Table:
    """Returns the tasks of a fork whose source cannot be read."""
    _add_tasks(fork, pairs := dict[int, Pair](), 0)
    return Table([pairs[number] for number in sorted(pairs)])


def _add_tasks(fork: Fork, pairs: dict[int, Pair], shift: int) -> None:
    for place, task in enumerate(fork.steps):
        number = task["step"] - shift if type(task["step"]) is int else max(pairs, default=0)  # it may be masked
        pairs.setdefault(number, Pair(number)).tasks.append((place, task))


def _first_effect(comparison: Comparison, pairs: Iterable[Pair], edited: int) -> int | None:
    """Returns the first step after an edit in which the fork did, asked or raised something else."""
    both = sorted(pair.number for pair in pairs if pair.number > edited and pair.fork and pair.source)
    return next((number for number in both if not comparison.acted_alike(number)), None)


def _cells(reader: Reader, steps: dict[int, Step], source: str, *, tried: bool) -> dict[int, dict[str, Any]]:
    """Returns one side's cells by step number. With `tried`, a last step that failed or asked is among them."""
    if not steps:
        return {}
    first, last = steps[min(steps)].header, steps[max(steps)]
    timeline = Timeline(reader, Subgraphs(reader, first.ref.thread_id), ())
    above = reader.steps(reader.rows.headers([first.ref._replace(id=first.parent_id or "")]), WRITE_BYTES)
    known = {step.id: step for step in (*above, *steps.values())}
    rows: dict[int, Row] = {
        number: timeline.made(step, known.get(step.header.parent_id or "")) for number, step in steps.items()
    }
    if tried and last.status in ("failed", "interrupted"):
        rows[max(steps) + 1] = timeline.due(last)
    return {
        number: {"row": row, "url": link("thread", source, id=first.ref.thread_id, at=row.step.id, due=row.due and 1)}
        for number, row in rows.items()
    }
