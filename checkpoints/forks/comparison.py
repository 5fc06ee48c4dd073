"""Finds where a fork first departs from its source."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from checkpoints.forks.inputs.jobs import Copied
from checkpoints.forks.inputs.stored_rows import with_stand_ins
from checkpoints.history import lineage
from checkpoints.history.diffs import Change, diff
from checkpoints.history.due_tasks import UNNAMED
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import Value, same, without_message_ids, without_types
from checkpoints.sources.crewai.events import NO_END, OPEN
from checkpoints.threads.debugger.timeline import named, title_of
from checkpoints.threads.documents import label_of


class Comparison:
    """Holds the steps of a fork and of its source from the fork's start on, by the source's step numbers."""

    def __init__(self, ours: Reader, fork_id: str, theirs: Reader, thread_id: str, copied: Copied) -> None:
        self.ours, self.theirs, self._replaced = ours, theirs, copied["replaced"]
        ours.states.derived = theirs.states.derived = None  # those keys follow from the others
        self._fork_id, self._thread_id = fork_id, thread_id
        self.fork = self._own_steps("", copied["sequel"][0][1])
        refs = [Ref(thread_id, "", id_) for _, id_ in copied["sequel"]]
        self.source = {s.header.step or 0: s for s in theirs.steps(theirs.rows.headers(refs), 2**16, as_planned=True)}

    @property
    def rerouted(self) -> bool:
        """Tells whether the fork was routed again, so that its own step numbers are one ahead."""
        return any(step.header.step != number for number, step in self.fork.items())

    def _own_steps(self, ns: str, start: str) -> dict[int, Step]:
        ids = lineage.descent(self.ours.rows.links(self._fork_id, ns), start)
        own = self.ours.steps(
            self.ours.rows.headers([Ref(self._fork_id, ns, id_) for id_ in ids]), 2**16, as_planned=True
        )
        # Routing again adds a checkpoint, which stands for the start.
        rerouted = len(own) > 1 and own[1].header.source == "update"
        return {(step.header.step or 0) - rerouted: step for step in own[rerouted:]}

    def plain(self, value: Value) -> Value:
        value = without_message_ids(with_stand_ins(value, self._replaced))
        return value if self.theirs.rows.typed else without_types(value)

    def changes(self, number: int, theirs: int | None = None) -> Iterator[Change]:
        """Yields the changes from the source's state to the fork's. It ignores message ids, which each run makes up."""
        return self._between(self.source[number if theirs is None else theirs], self.fork[number])

    def _between(self, theirs: Step, ours: Step) -> Iterator[Change]:
        old, new = self.theirs.states.at(theirs.header.ref), self.ours.states.at(ours.header.ref)
        return diff(self.plain(old.channels), self.plain(new.channels))

    def _did_the_same(self, number: int) -> bool:
        """Tells whether both sides made the same changes in this step, which is cheaper than comparing their states."""
        if number - 1 not in self.fork.keys() & self.source.keys():
            return False
        ours, theirs = (
            [
                change.as_json()
                for change in reader.states.between(steps[number - 1].header.ref, steps[number].header.ref).changes
            ]
            for reader, steps in ((self.ours, self.fork), (self.theirs, self.source))
        )
        return same(self.plain(ours), self.plain(theirs))

    def acted_alike(self, number: int) -> bool:
        """Tells whether both sides asked, raised and changed the same in this step, and went on to the same nodes."""
        ours, theirs = (_stops(steps.get(number - 1)) for steps in (self.fork, self.source))
        if not same(self.plain(ours), self.plain(theirs)):
            return False
        if number not in self.fork.keys() & self.source.keys():  # one side is still waiting
            return True
        return self._did_the_same(number) and not _difference(self.fork[number], self.source[number], ())

    def divergence(self) -> dict[str, Any] | None:
        """Returns the first difference among the steps that both sides have, or None."""
        for number in sorted(self.fork.keys() & self.source.keys()):
            ours, theirs = self.fork[number], self.source[number]
            before = self.fork.get(number - 1)
            who = f"`{title_of(ours, before)}`" if before else "The edit"
            if what := _difference(ours, theirs, () if self._did_the_same(number) else self.changes(number)):
                return {"step": number, "node": title_of(ours, before) if before else None, "text": f"{who} {what}."}
        return None

    def edit_inside(self, ns: str, start: str) -> dict[str, Any] | None:
        """Returns the difference that an edit made to the subgraph's step at which the fork starts, or None."""
        headers = self.theirs.rows.headers([Ref(self._thread_id, ns, start)])
        for theirs in self.theirs.steps(headers, 2**16, as_planned=True):
            ours = self._own_steps(ns, start)[theirs.header.step or 0]
            if what := _difference(ours, theirs, self._between(theirs, ours)):
                return {"step": min(self.fork), "node": None, "text": f"The edit {what}, inside a subgraph."}
        return None

    def ends_alike(self, number: int, *, tried: bool) -> bool:
        """Tells whether the fork's head equals the source's step of this number.

        If the fork has `tried` the next step, and failed or asked a question in it, the source must have tried it too.
        """
        last = max(self.fork)
        return (
            last == number
            and number in self.source
            and not (tried and number == max(self.source) and all(t.state == "due" for t in self.source[last].tasks))
            and (self.fork[last].next == self.source[last].next or _is_unsettled(self.fork[last], self.source[last]))
            and not any(self.changes(last))
        )


def _difference(ours: Step, theirs: Step, changes: Iterable[Change]) -> str:
    """Says how the fork's step differs from the source's, or returns "" if it does not."""
    if first := list(islice(changes, 3)):
        return f"left another value in {', '.join(f'`{label_of(change.path)}`' for change in first)}"
    if _is_unsettled(ours, theirs):
        return ""
    if sorted(ours.next) != sorted(theirs.next) and ours.header.source != "input" and theirs.next != [UNNAMED]:
        return f"led to {_next(ours)}, where the source went to {_next(theirs)}"
    return ""


def _is_unsettled(ours: Step, theirs: Step) -> bool:
    """Tells whether a log stops at either step, and so lists all that was open there instead of what came next."""
    return any(
        step.header.metadata.get(OPEN) and (other.next or step.next == [NO_END])
        for step, other in ((ours, theirs), (theirs, ours))
    )


def _stops(step: Step | None) -> list[Value]:
    """Returns what the tasks of a step asked, and the errors that ended them."""
    tasks = sorted(step.tasks if step else (), key=lambda task: (task.name, task.send_index or 0))
    asked = [question.value for task in tasks for question in task.questions]
    return [asked, [task.error_text for task in tasks if task.state == "failed"]]


def _next(step: Step) -> str:
    return f"`{named(task for task in step.tasks if task.planned)}`" if step.next else "the end"
