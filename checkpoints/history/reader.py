"""Reads the steps of threads out of a source's rows."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from msgspec import Struct

from agentdebug.core.errors import NotFound
from checkpoints.history import due_tasks, lineage
from checkpoints.history.due_tasks import SENDS, START
from checkpoints.history.states import State, States
from checkpoints.history.steps import Step, assemble, names_itself
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES, Decoder
from checkpoints.history.storage.rows import NOT_LOADED, Blob, Body, Extent, Header, Ref, Rows

T = TypeVar("T")

_OLD_FORMAT_LOOKAROUND = 200
_STATES_AT_ONCE = 4


def batched(items: Sequence[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class Page(Struct):
    """One page of a thread's timeline."""

    steps: list[Step]  # newest first
    parents: dict[str, Step]  # those of the steps' parents that are not on this page
    older: str | None  # where the next page starts


class Reader:
    """Reads steps and states from one consistent view of a source. A source's `read()` gives one."""

    def __init__(self, rows: Rows, decoder: Decoder) -> None:
        self.rows = rows
        self.decoder = decoder
        self.states = States(rows, decoder)
        self.stored_states = States(rows, decoder)  # for a look at what was written: it never runs the agent's code

    def extent(self, thread_id: str, ns: str = "") -> Extent:
        """Returns the size and the head of a thread's namespace. Raises NotFound if there is none."""
        if extent := self.rows.extent(thread_id, ns):
            return extent
        if ns and self.rows.extent(thread_id, ""):
            raise NotFound(f"Thread {thread_id!r} has no namespace {ns!r}.")
        raise NotFound(f"There is no thread {thread_id!r} in this source.")

    def header(self, ref: Ref) -> Header:
        for header in self.rows.headers([ref]):
            return header
        self.extent(ref.thread_id, ref.ns)
        raise NotFound(f"Thread {ref.thread_id!r} has no checkpoint {ref.id!r}.")

    def locate(self, thread_id: str, checkpoint_id: str, ns: str = "") -> Ref:
        """Finds a checkpoint by its id, in whichever namespace holds it, or by its step's number.

        A number names the head of the namespace `ns`, or one of that head's ancestors. The step that has not completed
        has no checkpoint, so its number names the head, from which it runs.
        """
        namespaces = [ns] if ns else ["", *self.rows.subgraphs(thread_id)]
        for header in self.rows.headers([Ref(thread_id, each, checkpoint_id) for each in namespaces]):
            return header.ref
        if re.fullmatch(r"-?[0-9]{1,9}", checkpoint_id):
            head = self.head(thread_id, ns)
            if head.tasks and head.header.step == int(checkpoint_id) - 1:
                return head.header.ref
            ids = lineage.ancestry(self.rows.links(thread_id, ns), head.id)
            for batch in batched([Ref(thread_id, ns, id_) for id_ in ids], 500):
                for header in (header for header in self.rows.headers(batch) if header.step == int(checkpoint_id)):
                    return header.ref
            raise NotFound(f"This thread has no step {checkpoint_id}.")
        return self.header(Ref(thread_id, ns, checkpoint_id)).ref

    def step(self, ref: Ref, max_bytes: int = 0) -> Step:
        return self.steps([self.header(ref)], max_bytes)[0]

    def head(self, thread_id: str, ns: str = "", max_bytes: int = 0) -> Step:
        """Returns the step that LangGraph would resume from, which is the one with the greatest id."""
        headers = self.rows.window(thread_id, ns, None, 1)
        if not headers:
            self.extent(thread_id, ns)
        return self.steps(headers, max_bytes)[0]

    def ordered(self, thread_id: str, ns: str, start: str | None, limit: int, *, skewed: bool) -> list[Header]:
        """Returns headers from `start` backwards, children before their parents.

        That is the order of their ids, unless the extent is `skewed`.
        """
        if not skewed:
            return self.rows.window(thread_id, ns, start, limit)
        order = lineage.newest_first(self.rows.links(thread_id, ns))
        first = order.index(start) if start in order else 0
        return self.rows.headers([Ref(thread_id, ns, id_) for id_ in order[first : first + limit]])

    def page(
        self,
        thread_id: str,
        ns: str = "",
        *,
        start: str | None = None,
        limit: int = 50,
        skewed: bool = False,
        max_bytes: int = 0,
    ) -> Page:
        """Returns `limit` steps of the timeline, from `start` or from the newest."""
        headers = self.ordered(thread_id, ns, start, limit + 1, skewed=skewed)
        shown = min(limit, len(headers))
        older = headers[limit].ref.id if len(headers) > limit else None
        elsewhere = {header.parent_id for header in headers[:shown]} - {header.ref.id for header in headers}
        if refs := [Ref(thread_id, ns, id_) for id_ in elsewhere if id_]:
            headers += self.rows.headers(refs)
        steps = self.steps(headers, max_bytes)
        return Page(steps[:shown], {step.id: step for step in steps[shown:]}, older)

    def newer(self, ref: Ref, distance: int, *, skewed: bool) -> str | None:
        """Returns the id that is `distance` places above `ref` in the timeline, or None at the top or beyond."""
        if skewed:
            order = lineage.newest_first(self.rows.links(ref.thread_id, ref.ns))
            place = order.index(ref.id) - distance if ref.id in order else 0
            return order[place] if place > 0 else None
        above = self.rows.ids_after(ref, distance + 1)
        return above[distance - 1] if len(above) > distance else None

    def timeline(self, thread_id: str, ns: str = "", max_bytes: int = 0) -> list[Step]:
        """Returns every step of a namespace, newest first."""
        extent = self.extent(thread_id, ns)
        return self.page(thread_id, ns, limit=extent.checkpoints, skewed=extent.skewed, max_bytes=max_bytes).steps

    def with_states(
        self, steps: Sequence[Step], only: Collection[str] | None, max_bytes: int = MAX_VALUE_BYTES
    ) -> Iterator[tuple[Step, State]]:
        """Yields each step with its state, or `only` some channels of it.

        States are read a few at a time, as each can be large.
        """
        for batch in batched(steps, _STATES_AT_ONCE if only is None else 25 * _STATES_AT_ONCE):
            bodies = [self._trimmed(body, only) for body in self.rows.bodies([s.header.ref for s in batch])]
            yield from zip(batch, self.states.of(bodies, only, max_bytes), strict=True)

    def steps(
        self,
        headers: Sequence[Header],
        max_bytes: int = 0,
        *,
        as_planned: bool = False,
        known: Mapping[Ref, Step] | None = None,
    ) -> list[Step]:
        """Returns the step of each header. Those that are `known` are not read again.

        Written values larger than `max_bytes` may be left unloaded. A checkpoint is opened only where its writes do not
        name every task that ran, or if `as_planned` is set.
        """
        unread = [header for header in headers if header.ref not in known] if known else headers
        writes = self.rows.writes([header.ref for header in unread], max_bytes)
        completed = {header.parent_id for header in headers if header.metadata.get("source") == "loop"}
        unclear = [
            header.ref
            for header in unread
            if header.tasks is None
            if as_planned
            or header.ref.id not in completed
            or header.ref not in writes
            or not all(map(names_itself, writes[header.ref]))
        ]
        outlines = self.outlines(unclear)
        triggers = self._triggers(outlines)
        edited = {header.parent_id for header in headers if header.metadata.get("source") == "update"}
        steps = []
        for header in headers:
            if known and header.ref in known:
                steps.append(known[header.ref])
                continue
            body = outlines.get(header.ref)
            planned = (
                due_tasks.plan(header, body, triggers[header.ref[:2]], self.decoder) if body else _declared(header)
            )
            step = assemble(header, writes.get(header.ref, ()), planned, self.decoder)
            step.unreadable = body.unreadable if body else None
            if step.id in edited and step.id not in completed:
                _mark_edits(step)
            steps.append(step)
        return steps

    def outlines(self, refs: Sequence[Ref]) -> dict[Ref, Body]:
        """Returns the bodies of these checkpoints, with only the channels that say which tasks are due."""
        bodies = [self._trimmed(body, ()) for body in self.rows.outlines(refs)]
        steering = [(body, channel) for body in bodies for channel in body.versions if due_tasks.steers(body, channel)]
        # Only the presence of the input matters, and it can be huge.
        self.rows.fill([pair for pair in steering if pair[1] != SENDS], 64 * 1024)
        self.rows.fill([pair for pair in steering if pair[1] == SENDS], MAX_VALUE_BYTES)
        return {body.ref: body for body in bodies}

    def _trimmed(self, body: Body, keep: Collection[str] | None) -> Body:
        """Drops all cells but those to `keep` and those that schedule tasks.

        With None, all are kept. What is kept is copied, so that the rest of a large checkpoint can be freed.
        """
        if keep is not None:
            body.cells = {
                channel: Blob(NOT_LOADED, withheld=blob.size) if channel == START else Blob(blob.type, bytes(blob.data))
                for channel, blob in body.cells.items()
                if channel in keep or due_tasks.steers(body, channel)
            }
        return body

    def _triggers(self, outlines: dict[Ref, Body]) -> dict[tuple[str, str], due_tasks.Triggers]:
        by_namespace: dict[tuple[str, str], list[Body]] = {}
        for ref, body in outlines.items():
            by_namespace.setdefault(ref[:2], []).append(body)
        for (thread_id, ns), bodies in by_namespace.items():
            # Old formats name an edge after its source, and an entrypoint is named once it has run.
            old = any(0 < body.format < 3 for body in bodies)
            if old or any(START in body.cells for body in bodies):
                others = self.rows.window(thread_id, ns, None, _OLD_FORMAT_LOOKAROUND if old else 1)
                refs = [header.ref for header in others if header.ref not in outlines]
                bodies += [self._trimmed(body, ()) for body in self.rows.outlines(refs)]
        return {namespace: due_tasks.known_triggers(bodies) for namespace, bodies in by_namespace.items()}


def _declared(header: Header) -> list[due_tasks.PlannedTask]:
    return [due_tasks.PlannedTask(task.name, task.send_index, [task.id]) for task in header.tasks or ()]


def _mark_edits(step: Step) -> None:
    """Marks the task that an edit stood in for, in a source that stores no task paths.

    There, an edit's writes look like the output of that task.
    """
    finished = [task for task in step.tasks if task.output]
    pathless = [task for task in finished if not task.output[0].task_path]
    if len(pathless) == 1:
        pathless[0].edited = True
