"""Holds what the checks look at. Each part of a thread is read when a check first asks for it."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from checkpoints.history import lineage
from checkpoints.history.messages import as_message, messages_in
from checkpoints.history.queries.summaries import clipped, line, shortened
from checkpoints.history.reader import Reader
from checkpoints.history.states import State, is_state
from checkpoints.history.steps import Step, Task
from checkpoints.history.storage.rows import Extent, Ref
from checkpoints.history.subgraphs import Subgraphs, node_path
from checkpoints.history.values import Path, Value

STEPS_EXAMINED = 200
WRITE_BYTES = 64 * 1024
VALUE_BYTES = 2 * 2**20

Mask = Callable[[Value, Path], Value]


class Entry(NamedTuple):
    """An operation or a held call of the ledger, as far as the checks need it."""

    id: str
    tool: str
    state: str  # `unknown`, `held` or `confirmed`
    checkpoint_id: str | None
    node: str | None
    deadline: float = 0  # moves with each attempt


class Case:
    """One thread under examination: its newest steps, its state, its ledger entries and the runner's report."""

    def __init__(
        self,
        reader: Reader,
        thread_id: str,
        mask: Mask,
        operations: Sequence[Entry] = (),
        code: dict[str, Any] | None = None,
        whole: Sequence[Step] = (),
    ) -> None:
        """Reads the thread's newest steps, unless `whole` already has all of its steps, by descending id."""
        self.reader, self.thread_id, self.mask = reader, thread_id, mask
        self.operations = operations
        self.code = code  # the runner's report on this thread
        if whole and all((step.header.parent_id or "") < step.id for step in whole):
            self.extent = Extent(len(whole), whole[0].id, False)
        else:
            self.extent = reader.extent(thread_id)
            whole = reader.page(thread_id, limit=STEPS_EXAMINED, skewed=self.extent.skewed, max_bytes=WRITE_BYTES).steps
        self.steps = {step.id: step for step in whole}
        self.head = self.steps.get(self.extent.head_id) or reader.head(thread_id, "", WRITE_BYTES)
        self.steps[self.head.id] = self.head
        self.status, self.deciding = self.head.verdict()

    @cached_property
    def links(self) -> dict[str, str | None]:
        return {id_: step.header.parent_id for id_, step in self.steps.items()}

    @cached_property
    def lineage(self) -> list[Step]:
        """Returns the steps on the way to the head, oldest first."""
        return [self.steps[id_] for id_ in reversed(lineage.ancestry(self.links, self.head.id))]

    def moves(self) -> Iterator[tuple[Step, Step]]:
        """Yields each step on the way to the head together with the step after it."""
        return pairwise(self.lineage)

    @cached_property
    def children(self) -> dict[str, list[Step]]:
        found: dict[str, list[Step]] = {}
        for step in reversed(self.steps.values()):
            found.setdefault(step.header.parent_id or "", []).append(step)
        return found

    @cached_property
    def state(self) -> State:
        return self.reader.states.at(self.head.header.ref, max_bytes=VALUE_BYTES)

    @cached_property
    def conversations(self) -> dict[str, list[Value]]:
        """Returns the lists of messages in the head's state, by their keys."""
        lists = {name: value for name, value in self.state.channels.items() if type(value) is list and value}
        found = {name: messages_in(name, value) for name, value in lists.items() if as_message(value[0], loosely=False)}
        return {name: messages for name, messages in found.items() if messages}

    @cached_property
    def subgraphs(self) -> Subgraphs:
        return Subgraphs(self.reader, self.thread_id)

    @property
    def idle_seconds(self) -> float:
        return (datetime.now(UTC) - self.head.time).total_seconds() if self.head.time else 0

    def innermost(self, step: Step, task: Task) -> tuple[Ref, str]:
        """Returns the checkpoint at which a task's error or question arose, and the node as `outer > inner`."""
        inner_step, inner_task = self.subgraphs.innermost(step, task)
        return inner_step.header.ref, " > ".join([*node_path(inner_step.header.ref.ns), inner_task.name])

    def outputs(self, task: Task) -> dict[str, Value]:
        """Returns what a task wrote to the state, by key."""
        return {w.channel: self.reader.decoder.value(w.blob) for w in task.output if is_state(w.channel)}

    def where_written(self, text: str | None) -> Ref:
        """Returns the checkpoint after the first write that holds `text`, such as an id, or else the head."""
        for step, child in self.moves() if text else ():
            blobs = [self.reader.decoder.decrypted(w.blob) for task in step.tasks for w in task.output]
            if any(str(text).encode() in bytes(blob.data) for blob in [*blobs, *(w.blob for w in step.loose_writes)]):
                return child.header.ref
        return self.head.header.ref

    def shown(self, value: Value, path: Path = (), render: Callable[[Value], str] = line) -> str:
        """Returns a value as a short, masked line for a finding. `path` is where the value lies in the state."""
        return shortened(render(self.mask(clipped(value, 200), path)), 200).replace("`", "'")

    def said(self, text: str) -> str:
        """Returns text from the thread as a short, masked line for a finding."""
        return self.shown(text, render=str)


def named(names: Sequence[str]) -> str:
    """Returns the names in backticks, joined as in "`a`, `b` and `c`"."""
    quoted = [f"`{name}`" for name in dict.fromkeys(names)]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))
