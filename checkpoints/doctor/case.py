"""What the checks look at. Each part is read when a check first asks for it."""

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
    """A call in the ledger."""

    id: str
    tool: str
    state: str  # `unknown`, `held` or `confirmed`
    checkpoint_id: str | None
    node: str | None
    deadline: float = 0  # moves with each attempt


class Case:
    def __init__(
        self,
        reader: Reader,
        thread_id: str,
        mask: Mask,
        operations: Sequence[Entry] = (),
        code: dict[str, Any] | None = None,
        whole: Sequence[Step] = (),
    ) -> None:
        """`whole` is every step of the thread, by descending id, if those have been read already."""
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
        """The way to the head, oldest first."""
        return [self.steps[id_] for id_ in reversed(lineage.ancestry(self.links, self.head.id))]

    def moves(self) -> Iterator[tuple[Step, Step]]:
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
        inner_step, inner_task = self.subgraphs.innermost(step, task)
        return inner_step.header.ref, " > ".join([*node_path(inner_step.header.ref.ns), inner_task.name])

    def outputs(self, task: Task) -> dict[str, Value]:
        return {w.channel: self.reader.decoder.value(w.blob) for w in task.output if is_state(w.channel)}

    def where_written(self, text: str | None) -> Ref:
        """The step after the first write that holds `text`, such as a message's id."""
        for step, child in self.moves() if text else ():
            blobs = [self.reader.decoder.decrypted(w.blob) for task in step.tasks for w in task.output]
            if any(str(text).encode() in bytes(blob.data) for blob in [*blobs, *(w.blob for w in step.loose_writes)]):
                return child.header.ref
        return self.head.header.ref

    def shown(self, value: Value, path: Path = (), render: Callable[[Value], str] = line) -> str:
        return shortened(render(self.mask(clipped(value, 200), path)), 200).replace("`", "'")

    def said(self, text: str) -> str:
        return self.shown(text, render=str)


def named(names: Sequence[str]) -> str:
    quoted = [f"`{name}`" for name in dict.fromkeys(names)]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))
