"""A track is all the steps of one namespace: those of the root graph, or those of one run of a subgraph."""

from collections.abc import Container, Iterator, Sequence
from itertools import pairwise

from agentdebug.core.lazy import cached_property
from checkpoints.history import lineage
from checkpoints.history.memo import Memo
from checkpoints.history.reader import Reader
from checkpoints.history.states import is_state
from checkpoints.history.steps import Step, Task
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.history.storage.rows import NOT_LOADED, Write
from checkpoints.history.subgraphs import node_path

RETURNED = "__return__"  # the channel that holds the result of a `@task`


class Track:
    """Holds the steps of one namespace, and knows which of them lead to its head."""

    def __init__(self, reader: Reader, steps: Sequence[Step], head: Step, memo: Memo | None = None) -> None:
        """Takes the steps newest first. Their large writes need not be loaded."""
        self.reader, self.head, self.ns = reader, head, head.header.ref.ns
        self.depth, self.memo = len(node_path(self.ns)), memo
        self.steps = {step.id: step for step in steps} | {head.id: head}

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
        """Returns the steps that follow each step, oldest first. Those without a parent are listed under ""."""
        found: dict[str, list[Step]] = {}
        for step in reversed(self.steps.values()):
            found.setdefault(step.header.parent_id or "", []).append(step)
        return found

    def writes(self, step: Step, skipped: Container[str] = ()) -> list[tuple[Task | None, Write]]:
        """Returns the values that a step wrote, each with its task. Large ones are loaded now, and are not kept."""
        found: list[tuple[Task | None, Write]] = [(task, write) for task in step.tasks for write in task.output]
        found += [(None, write) for write in step.loose_writes]
        found = [pair for pair in found if is_state(pair[1].channel) or pair[1].channel == RETURNED]
        found = [pair for pair in found if pair[1].channel not in skipped] if skipped else found
        if any(write.blob.type == NOT_LOADED for _, write in found):
            stored = self.reader.rows.writes([step.header.ref], MAX_VALUE_BYTES).get(step.header.ref, ())
            whole = {(write.task_id, write.idx): write for write in stored}
            found = [(task, whole.get((write.task_id, write.idx), write)) for task, write in found]
        return found

    def name_of(self, node: str) -> str:
        """Returns a node's name with the subgraphs around it, as in `policy > decide`."""
        return " > ".join(filter(None, [*node_path(self.ns), node])) if self.ns else node
