"""Lists all that happened in a thread and its subgraphs, in one order: words, calls, results, writes and answers."""

from collections.abc import Hashable, Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from checkpoints.doctor import texts
from checkpoints.doctor.answers import is_rejection
from checkpoints.doctor.case import Case
from checkpoints.history.due_tasks import START
from checkpoints.history.messages import as_message, messages_within, text_of
from checkpoints.history.steps import RESUME, Step, Task
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.history.storage.rows import Ref
from checkpoints.history.subgraphs import enclosing
from checkpoints.history.tracks import RETURNED
from checkpoints.history.transcripts import Arrival, Exchange, Transcript, identity
from checkpoints.history.values import Path, Value, children, same

Kind: TypeAlias = Literal["user", "system", "note", "reply", "call", "result", "write", "question", "answer", "error"]
"""A `note` is a message that a node wrote in the user's role, such as a summary or the task for a subagent."""

Moment: TypeAlias = tuple[int, ...]
"""A step's place among the root's steps. For each subgraph that it is inside, the run's number and its place follow."""

_KINDS: dict[str, Kind] = {"system": "system", "ai": "reply", "tool": "result"}
_BEFORE_ITS_SUBGRAPHS, _AFTER_ITS_SUBGRAPHS = -1, 2**62
_LONGEST_VECTOR = 200


class Event(Struct, eq=False, gc=False):
    """One thing that happened. Nothing in it is masked."""

    kind: Kind
    moment: Moment
    step: Step  # the first one whose state holds it; for a question, an answer or an error, the one that it ran from
    node: str  # with the subgraphs around it
    value: Value  # a message's text, a call's arguments, or what was written, asked, answered or raised
    path: Path = ()  # in a message, from the message on; in a write, from the state on
    arrival: Arrival | None = None
    exchange: Exchange | None = None  # of a call or a result
    number: int = 0  # its place among the thread's events

    @property
    def ref(self) -> Ref:
        return self.step.header.ref

    @property
    def tool(self) -> str:
        if self.exchange:
            return str(self.exchange.call["name"])
        return str(self.arrival.message.get("name") or "") if self.arrival and self.kind == "result" else ""


class Events:
    """Holds the events on the way to a case's head."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._moments: dict[Ref, Moment] = {}
        runs = sorted(case.transcripts, key=lambda each: (each.track.depth, each.track.lineage[0].id))
        for number, transcript in enumerate(runs):
            self._place(transcript, number)
        self._given = list(self._of_entrypoint())
        # The messages of a subgraph reach the outer state only at its end, and so after what it made of them.
        self._made_inside: dict[Hashable, Moment] = {
            identity(arrival.message): self._moments[arrival.step.header.ref]
            for transcript in case.transcripts[1:]
            for arrival in transcript.arrivals
            if arrival.passed_on and not arrival.given
        }
        found = [event for each in case.transcripts for event in (*self._messages(each), *self._beside(each))]
        found[:0] = self._given
        self.all = list(_without_repeats(sorted(found, key=lambda event: event.moment)))
        for number, event in enumerate(self.all):
            event.number = number
        self.calls = [event for event in self.all if event.kind == "call"]

    def moment_of(self, ref: Ref) -> Moment | None:
        return self._moments.get(ref)

    def outer_step(self, event: Event) -> Step:
        """Returns the step of the root graph that an event is a part of."""
        lineage = self.case.lineage
        return lineage[min(event.moment[0] + 1, len(lineage) - 1)] if event.ref.ns else event.step

    def at(self, ref: Ref) -> list[Event]:
        """Returns the events of a step, with those of the subgraphs that made it."""
        return [event for event in self.all if ref in (event.ref, self.outer_step(event).header.ref)]

    def _place(self, transcript: Transcript, run: int) -> None:
        outer: Moment = (len(self.case.lineage) - 1,) if transcript.track.ns else ()
        for position, step in enumerate(transcript.track.lineage):
            callers = [self._moments[ref] for ref in enclosing(step.header) if ref in self._moments]
            outer = callers[-1] if callers else outer
            self._moments[step.header.ref] = (*outer, run, position) if outer else (position,)

    def _of_entrypoint(self) -> Iterator[Event]:
        """Yields the input of the functional API, which no node writes into the state."""
        reader = self.case.reader
        inputs = (s for s in self.case.lineage if s.header.source == "input" and s.next not in ([], [START]))
        for step in inputs:
            bodies = list(reader.rows.bodies([step.header.ref]))
            reader.rows.fill([(body, START) for body in bodies], MAX_VALUE_BYTES)
            for value in (reader.decoder.value(body.cells[START]) for body in bodies if START in body.cells):
                where = self._moments[step.header.ref], step, START
                said = [message for message in messages_within("messages", value) if message["$message"] == "human"]
                yield from (Event("user", *where, text_of(message)) for message in said)
                yield from [] if said and _is_all_messages(value) else [Event("write", *where, value)]

    def _messages(self, transcript: Transcript) -> Iterator[Event]:
        made: dict[Arrival, list[Exchange]] = {}
        for exchange in transcript.exchanges:
            made.setdefault(exchange.asked, []).append(exchange)
        answered = {result: exchange for exchange in transcript.exchanges for result in exchange.results}
        for arrival in (arrival for arrival in transcript.arrivals if not arrival.passed_on):
            if arrival.role == "human" and any(text_of(arrival.message) == event.value for event in self._given):
                continue
            moment = self._moments[arrival.step.header.ref]
            if self._made_inside and not arrival.given:
                moment = min(moment, self._made_inside.get(identity(arrival.message), moment))
            is_users = arrival.from_user and not (transcript.track.ns and arrival.given)
            kind = _KINDS.get(arrival.role, "user" if is_users else "note")
            where = moment, arrival.step, transcript.track.name_of(arrival.node)
            if (text := text_of(arrival.message)) or arrival not in made:
                yield Event(kind, *where, text, ("content",), arrival, answered.get(arrival))
            for n, exchange in enumerate(made.get(arrival, ())):
                yield Event("call", *where, exchange.call["args"], ("tool_calls", n, "args"), arrival, exchange)

    def _beside(self, transcript: Transcript) -> Iterator[Event]:
        """Yields the events that are no messages."""
        track, parent = transcript.track, None
        for step in track.lineage:
            moment = self._moments[step.header.ref]
            for task, path, value in self._written(transcript, parent, step):
                yield Event("write", moment, step, track.name_of(task.name if task else ""), value, path)
            yield from self._of_tasks(transcript, step)
            parent = step

    def _written(
        self, transcript: Transcript, parent: Step | None, step: Step
    ) -> Iterator[tuple[Task | None, Path, Value]]:
        reader, skipped = self.case.reader, {"messages", *self.case.conversations}
        found: list[tuple[Task | None, Path, Value]] = []
        if not transcript.is_explained(parent, step):
            changes = reader.states.between(parent.header.ref if parent else None, step.header.ref).changes
            found = [(None, change.path, change.new) for change in changes if change.kind != "removed" and change.path]
        elif parent and step.header.source == "loop":
            writes = transcript.track.writes(parent, skipped)
            found = [(task, (write.channel,), reader.decoder.value(write.blob)) for task, write in writes]
        for task, path, value in found:
            if path[0] not in skipped and not _is_all_messages(value):
                yield task, () if path in ((RETURNED,), ("__end__",)) else path, value

    def _of_tasks(self, transcript: Transcript, step: Step) -> Iterator[Event]:
        """Yields what the step's tasks asked, were answered and raised. A caller's repeat of it is left out."""
        moment = self._moments[step.header.ref]
        loose = [self.case.reader.decoder.value(w.blob) for w in step.loose_writes if w.channel == RESUME]
        for task in step.tasks:
            if not (task.questions or task.answers or task.error is not None):
                continue
            if self.case.subgraphs.of(step, task) and self._is_repeated(step, task):
                continue
            where = (*moment, _BEFORE_ITS_SUBGRAPHS), step, transcript.track.name_of(task.name)
            last = task.answers[len(task.earlier_answers) :] if task.answers else loose * bool(task.questions)
            yield from (Event("answer", *where, answer) for answer in task.earlier_answers)
            yield from (Event("question", *where, question.value) for question in task.questions)
            yield from (Event("answer", *where, answer) for answer in last)
            if task.error is not None:
                yield Event("error", (*moment, _AFTER_ITS_SUBGRAPHS), *where[1:], task.error_text)

    def _is_repeated(self, step: Step, task: Task) -> bool:
        namespaces = self.case.subgraphs.of(step, task)
        inner = (
            each for track in self.case.tracks if track.ns in namespaces for it in track.lineage for each in it.tasks
        )
        return any(each.questions or each.error is not None for each in inner)


def parts_beside_messages(value: Value) -> Iterator[tuple[Path, Value]]:
    """Yields the leaves of a written value. Messages are events of their own, and a vector has nothing to trace."""
    stack: list[tuple[Path, Value]] = [((), value)]
    while stack:
        path, item = stack.pop()
        is_vector = type(item) is list and len(item) > _LONGEST_VECTOR and type(item[0]) is float
        if is_vector or as_message(item, loosely=False):
            continue
        if (parts := children(item)) is None:
            yield path, item
        stack += [((*path, key), part) for key, part in reversed(parts or ())]


def _is_all_messages(value: Value) -> bool:
    return bool(messages_within("", value)) and not any(parts_beside_messages(value))


def are_side_by_side(left: Event, right: Event) -> bool:
    """Tells whether two events lie in different runs of one step, which know nothing of each other."""
    for depth, (ours, theirs) in enumerate(zip(left.moment, right.moment, strict=False)):
        if ours != theirs:
            return depth % 2 == 1 and not {ours, theirs} & {_BEFORE_ITS_SUBGRAPHS, _AFTER_ITS_SUBGRAPHS}
    return False


def _without_repeats(events: list[Event]) -> Iterator[Event]:
    """Leaves out each write of a value as it was, and the copy that a subgraph gets of its caller's values."""
    last: dict[tuple[str, Path], Value] = {}
    for event in events:
        if event.kind == "write" and event.path:
            graphs = ["", event.ref.ns.rpartition("|")[0]] if event.node.endswith(START) else []
            known = (last[ns, event.path] for ns in (event.ref.ns, *graphs) if (ns, event.path) in last)
            is_new = not any(same(value, event.value) for value in known)
            last[event.ref.ns, event.path] = event.value
            if not is_new:
                continue
        yield event


def is_input(event: Event) -> bool:
    """Tells whether the caller gave this, and no node made it."""
    return event.node == START


def has_failed(event: Event) -> bool:
    """Tells whether the call that an event makes or answers ended in an error, or was turned down."""
    results = event.exchange.results if event.exchange else []
    return bool(results) and (texts.has_failed(results[-1].message) or is_rejection(results[-1]))
