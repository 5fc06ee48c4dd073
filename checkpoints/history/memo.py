"""Lets a second reading of a thread's history read and decode only what has been written since the first."""

from collections.abc import Callable
from typing import NamedTuple

from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step, Task
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import Value

_STEP_BYTES = 2000  # of memory, without its metadata and what it wrote
DECODED_BYTES = 4  # of memory, for each byte that is decoded


class Found(NamedTuple):
    """The messages in one stored value."""

    task: Task | None
    key: str
    messages: list[Value]
    unread: Value = None  # an `$opaque` form, if the value could not be read
    size: int = 0  # an estimate of the memory that decoding it has taken up


class Memo:
    """Holds the steps of one reading, and the messages that were found in them, within `room` bytes or so.

    Pass an `earlier` memo only if no row of a checkpoint before its `head_id` has changed since.
    """

    def __init__(self, head_id: str, room: int, earlier: "Memo | None" = None) -> None:
        self.head_id, self._room = head_id, room
        self.builds_on_another = earlier is not None
        self.size: int = earlier.size if earlier else 0
        self._settled_before: str = earlier.head_id if earlier else ""
        self._earlier: dict[str, list[Step]] = dict(earlier._steps) if earlier else {}
        self._steps: dict[str, list[Step]] = {}
        self._found: dict[tuple[Ref, str], tuple[Step, list[Found]]] = dict(earlier._found) if earlier else {}

    def steps(self, reader: Reader, thread_id: str, ns: str, count: int, max_bytes: int) -> list[Step]:
        """Returns the `count` steps of a namespace, by descending id."""
        earlier = self._earlier.pop(ns, [])
        settled = [step for step in earlier if step.id < self._settled_before]
        if len(earlier) == len(settled) == count:
            return self._steps.setdefault(ns, earlier)
        new = reader.rows.window(thread_id, ns, None, count - len(settled))
        # What follows a step decides how it is read, so one whose children may have changed is read again.
        reopened = {header.parent_id for header in (*new, *(s.header for s in earlier[: len(earlier) - len(settled)]))}
        known = {step.header.ref: step for step in settled if step.id not in reopened}
        steps = self._steps[ns] = reader.steps([*new, *(step.header for step in settled)], max_bytes, known=known)
        self.size += sum(_size_of(step) for step in steps if step.header.ref not in known)
        return steps

    def found(self, step: Step, part: str, find: Callable[[Step], list[Found]]) -> list[Found]:
        """Returns what `find` makes of a step. `part` names what it looks at."""
        if (known := self._found.get((step.header.ref, part))) and known[0] is step:
            return known[1]
        found = find(step)
        if (size := self.size + sum(each.size for each in found)) <= self._room:
            self._found[step.header.ref, part], self.size = (step, found), size
        return found


def _size_of(step: Step) -> int:
    size = _STEP_BYTES + len(repr(step.header.metadata)) + sum(len(write.blob.data) for write in step.loose_writes)
    for task in step.tasks:
        size += sum(len(write.blob.data) for write in task.output)
        if task.error or task.questions or task.answers:
            size += DECODED_BYTES * len(repr((task.error, task.questions, task.answers)))
    return size
