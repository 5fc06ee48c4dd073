"""Holds what the checks look at. Each part of a thread is read when a check first asks for it."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from agentdebug.core.lazy import cached_property
from checkpoints.history import lineage
from checkpoints.history.memo import Memo
from checkpoints.history.messages import as_message, messages_in
from checkpoints.history.queries.summaries import clipped, line, shortened
from checkpoints.history.reader import Reader
from checkpoints.history.states import State, is_state
from checkpoints.history.steps import Step, Task
from checkpoints.history.storage.rows import NOT_LOADED, Extent, Ref
from checkpoints.history.subgraphs import Subgraphs, enclosing, node_path, task_ids
from checkpoints.history.tracks import Track
from checkpoints.history.transcripts import Transcript, mark_passed_on
from checkpoints.history.values import Path, Value, form_of

# Larger writes and values are read only when they are needed.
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
    """One thread under examination: its steps, its state, its ledger entries and the runner's report."""

    def __init__(
        self,
        reader: Reader,
        thread_id: str,
        mask: Mask,
        operations: Sequence[Entry] = (),
        code: dict[str, Any] | None = None,
        whole: Sequence[Step] = (),
    ) -> None:
        """Reads the thread's head, unless `whole` already has all of the root's steps, by descending id."""
        self.reader, self.thread_id, self.mask = reader, thread_id, mask
        self.operations = operations
        self.code = code  # the runner's report on this thread
        self.memo: Memo | None = None
        if whole and all((step.header.parent_id or "") < step.id for step in whole):
            self.extent, self.head = Extent(len(whole), whole[0].id, False), whole[0]
            self.root = Track(reader, whole, self.head)
        else:
            self.extent, self.head = reader.extent(thread_id), reader.head(thread_id, "", WRITE_BYTES)
        self.status, self.deciding = self.head.verdict()

    def through(self, ref: Ref) -> "Case":
        """Returns the case whose lineage has this checkpoint. On an abandoned branch, its head is that branch's end."""
        outermost = next(iter(enclosing(self.reader.header(ref))), ref)
        if outermost.ns or any(step.id == outermost.id for step in self.lineage):
            return self
        branch = Case(self.reader, self.thread_id, self.mask)
        branch.head = self.steps[lineage.descent(self.root.links, outermost.id)[-1]]
        branch.status, branch.deciding = branch.head.verdict()
        return branch

    @cached_property
    def root(self) -> Track:
        """Returns the steps of the root graph."""
        count = self.extent.checkpoints
        if self.extent.skewed:
            steps = self.reader.page(self.thread_id, limit=count, skewed=True, max_bytes=WRITE_BYTES).steps
            return Track(self.reader, steps, self.head)
        return Track(self.reader, self._steps("", count), self.head, self.memo)

    def _steps(self, ns: str, count: int) -> list[Step]:
        if self.memo:
            return self.memo.steps(self.reader, self.thread_id, ns, count, WRITE_BYTES)
        return self.reader.steps(self.reader.rows.window(self.thread_id, ns, None, count), WRITE_BYTES)

    @property
    def steps(self) -> dict[str, Step]:
        return self.root.steps

    @property
    def lineage(self) -> list[Step]:
        return self.root.lineage

    def moves(self) -> Iterator[tuple[Step, Step]]:
        return self.root.moves()

    @cached_property
    def subgraphs(self) -> Subgraphs:
        return Subgraphs(self.reader, self.thread_id)

    @cached_property
    def tracks(self) -> list[Track]:
        """Returns the root's track, and then that of every run of a subgraph."""
        found = [self.root]
        for ns, size in sorted(self.subgraphs.sizes.items()):
            steps = self._steps(ns, size)
            found += [Track(self.reader, steps, steps[0], self.memo)] if steps else []
        return found

    @cached_property
    def all_transcripts(self) -> list[Transcript]:
        """Returns the transcript of each track, beginning with the root's."""
        found = [Transcript(self.root, self.state.known), *map(Transcript, self.tracks[1:])]
        if len(found) > 1:
            mark_passed_on(found)
        return found

    @cached_property
    def transcripts(self) -> list[Transcript]:
        """Returns the transcripts, without those of subgraphs that ran on an abandoned branch."""
        if len(self.all_transcripts) == 1:
            return self.all_transcripts
        on_the_way = {step.id for step in self.lineage}
        abandoned = {task.id for step in self.steps.values() if step.id not in on_the_way for task in step.tasks}
        return [t for t in self.all_transcripts if abandoned.isdisjoint(task_ids(t.track.ns))]

    @cached_property
    def small_state(self) -> State:
        """Returns the head's state, in which the values over `VALUE_BYTES` are not loaded."""
        return self.reader.states.at(self.head.header.ref, max_bytes=VALUE_BYTES)

    @property
    def large_keys(self) -> list[str]:
        values = self.small_state.channels.items()
        return [key for key, value in values if form_of(value) == "$opaque" and value["$opaque"] == NOT_LOADED]

    @cached_property
    def state(self) -> State:
        return self.reader.states.at(self.head.header.ref) if self.large_keys else self.small_state

    @cached_property
    def conversations(self) -> dict[str, list[Value]]:
        """Returns the lists of messages in the head's state, by their keys."""
        lists = {name: value for name, value in self.state.channels.items() if type(value) is list and value}
        found = {name: messages_in(name, value) for name, value in lists.items() if as_message(value[0], loosely=False)}
        return {name: messages for name, messages in found.items() if messages}

    @property
    def idle_seconds(self) -> float:
        return (datetime.now(UTC) - self.head.time).total_seconds() if self.head.time else 0

    def step_at(self, ref: Ref) -> Step | None:
        track = next((track for track in self.tracks if track.ns == ref.ns), None) if ref.ns else self.root
        return track.steps.get(ref.id) if track else None

    def innermost(self, step: Step, task: Task) -> tuple[Ref, str]:
        """Returns the checkpoint at which a task's error or question arose, and the node as `outer > inner`."""
        inner_step, inner_task = self.subgraphs.innermost(step, task)
        return inner_step.header.ref, " > ".join([*node_path(inner_step.header.ref.ns), inner_task.name])

    def outputs(self, task: Task) -> dict[str, Value]:
        """Returns what a task wrote to the state, by key."""
        return {w.channel: self.reader.decoder.value(w.blob) for w in task.output if is_state(w.channel)}

    def where_said(self, message: Value) -> Ref:
        """Returns the first checkpoint that holds a message of the head's state."""
        arrival = self.transcripts[0].find(message)
        return (arrival.step if arrival else self.head).header.ref

    def where_written(self, text: str) -> Ref:
        """Returns the checkpoint after the first write that holds `text`, such as a class's name, or else the head."""
        for step, child in self.moves():
            blobs = (self.reader.decoder.decrypted(write.blob) for _, write in self.root.writes(step))
            if any(text.encode(errors="replace") in bytes(blob.data) for blob in blobs):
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
