"""Lists every message that a track has ever held, once, with the step at which it came.

The latest state is not enough for that. Agents trim and summarise their messages, and a subagent's messages never reach
the root's state.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct

from agentdebug.core.lazy import cached_property
from checkpoints.history.due_tasks import START
from checkpoints.history.messages import calls_of, messages_within, text_of
from checkpoints.history.steps import Step, Task
from checkpoints.history.stored_messages import StoredMessages
from checkpoints.history.tracks import Track
from checkpoints.history.values import Value, fields_of


class Arrival(Struct, eq=False, gc=False):
    """One message, and where it came from."""

    message: Value  # as it was last written
    original: Value  # as it was first written
    key: str
    step: Step  # the first one whose state holds it
    task: Task | None  # None if no task wrote it, or if the source has no writes for that step
    turn: int
    from_user: bool
    held: bool = False  # the head's state still has it
    passed_on: bool = False  # a graph further out has it too

    @property
    def role(self) -> str:
        role: str = self.message["$message"]
        return role

    @property
    def node(self) -> str:
        return self.task.name if self.task else ""

    @property
    def given(self) -> bool:
        """Tells whether the message was part of the input, and so was not made here."""
        return self.node == START


class Exchange(Struct, eq=False, gc=False):
    """One tool call, the message that made it, and its results. A healthy call has one result."""

    call: Value
    asked: Arrival
    results: list[Arrival]


def likeness(message: Value) -> Hashable:
    """Returns what tells a message from another when it has no id."""
    call_ids = tuple(str(call["id"]) for call in calls_of(message))
    return message["$message"], text_of(message), str(message.get("tool_call_id")), call_ids


class Transcript:
    """The messages of one track.

    `arrivals` are those on the way to the head, in order. `others` are those of abandoned branches, of steps that were
    never completed, and those that an edit took out.
    """

    def __init__(self, track: Track, head_values: Mapping[str, Value] | None = None) -> None:
        """Reads the messages from the writes. Pass the head's state if it has been read already."""
        self.track, self._stored = track, StoredMessages(track)
        self.arrivals: list[Arrival] = []
        self.others: list[Arrival] = []
        self.unread: list[tuple[Step, str, Value]] = []  # each value that could not be read, as its `$opaque` form
        self._by_id: dict[str, Arrival] = {}
        self._without_id: dict[Hashable, list[Arrival]] = {}
        self._turn, self._answered, self._into = 0, False, self.arrivals
        self._read_lineage(head_values)
        self._into = self.others
        self._read_the_rest()
        del self._stored  # with every message's bytes

    @cached_property
    def turns(self) -> list[list[Arrival]]:
        """Returns the arrivals in groups. A turn begins with each input, and whenever the user speaks again."""
        turns: dict[int, list[Arrival]] = {}
        for arrival in self.arrivals:
            turns.setdefault(arrival.turn, []).append(arrival)
        return list(turns.values())

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """Returns the tool calls. A result belongs to the latest call with its id, as some providers reuse ids."""
        found: list[Exchange] = []
        latest: dict[str, list[Exchange]] = {}
        for arrival in self.arrivals:
            if "tool_calls" in arrival.message:
                made = [Exchange(call, arrival, []) for call in calls_of(arrival.message)]
                found += made
                latest |= {str(exchange.call["id"]): [] for exchange in made}
                for exchange in made:
                    latest[str(exchange.call["id"])].append(exchange)
            elif arrival.role == "tool" and (calls := latest.get(str(arrival.message.get("tool_call_id")))):
                next((call for call in calls if not call.results), calls[-1]).results.append(arrival)
        return found

    def is_last(self, turn: Sequence[Arrival]) -> bool:
        """Tells whether no input has come since this turn."""
        return turn[0].turn == self._last_turn

    def find(self, message: Value) -> Arrival | None:
        """Returns the arrival of a message of the head's state."""
        if type(message["id"]) is str:
            return self._by_id.get(message["id"])
        return next(iter(self._without_id.get(likeness(message), ())), None)

    def _read_lineage(self, head_values: Mapping[str, Value] | None) -> None:
        track, parent, before_last_edit = self.track, None, 0
        for step in track.lineage:
            before_last_edit = len(self.arrivals) if step.header.source == "update" else before_last_edit
            completes = parent is not None and self._completes(parent, step)
            if parent and (completes or step.header.source == "update"):
                self._read_writes(parent, step, only_edits=not completes)
            if step.header.source == "input":
                self._turn, self._answered = self._turn + 1, False
            explained = self.is_explained(parent, step)
            if step is track.head and head_values is not None:
                for key, value in sorted(head_values.items(), key=lambda item: item[0] != "messages"):
                    found = messages_within(key, value, 0 if explained else 3)
                    self._take(found, key, step, None, whole=True, held=True)
            elif not explained:
                self._read_state(step)
            parent = step
        self._last_turn = self._turn
        if head_values is not None and before_last_edit:
            self.others += [arrival for arrival in self.arrivals[:before_last_edit] if not arrival.held]
            self.arrivals[:before_last_edit] = [a for a in self.arrivals[:before_last_edit] if a.held]

    def _read_the_rest(self) -> None:
        track = self.track
        on_the_way = {step.id for step in track.lineage}
        read = {step.id for step, child in track.moves() if self._completes(step, child)}
        for step in reversed(track.steps.values()):
            if step.id not in read:
                after = (child for child in track.children.get(step.id, ()) if child.header.source == "loop")
                self._read_writes(step, next(after, step))
            if step.id not in on_the_way and not self.is_explained(track.steps.get(step.header.parent_id or ""), step):
                self._read_state(step)

    def _completes(self, parent: Step, step: Step) -> bool:
        """Tells whether a step was made from its parent's stored writes. A second run's writes are not stored."""
        children = self.track.children[parent.id]
        return step.header.source == "loop" and (
            len(children) == 1 or step is next(child for child in children if child.header.source == "loop")
        )

    def is_explained(self, parent: Step | None, step: Step) -> bool:
        """Tells whether the stored writes account for all that is new in a step's state."""
        if step.header.edited:
            return False
        if step.header.source == "input":
            return parent is not None or step.header.step == -1
        return (
            parent is not None
            and self._completes(parent, step)
            and (parent.header.step or 0) + 1 == step.header.step
            and any(task.output for task in parent.tasks)
        )

    def _read_writes(self, step: Step, into: Step, *, only_edits: bool = False) -> None:
        for task, key, messages, unread, _ in self._stored.in_writes(step):
            if not only_edits or task is None or task.edited:
                self.unread += [(into, key, unread)] if unread else []
                self._take(messages, key, into, task, whole=len(messages) > 1 and self._is_known(messages[0]))

    def _read_state(self, step: Step) -> None:
        for _, key, messages, unread, _ in self._stored.in_state(step):
            self.unread += [(step, key, unread)] if unread else []
            self._take(messages, key, step, None, whole=True)

    def _is_known(self, message: Value) -> bool:
        return (type(message["id"]) is str and message["id"] in self._by_id) or (
            bool(self._without_id) and likeness(message) in self._without_id
        )

    def _take(
        self, messages: list[Value], key: str, step: Step, task: Task | None, *, whole: bool, held: bool = False
    ) -> None:
        """Files messages. `whole` says that they are a whole list, in which the old ones stand again."""
        seen: Counter[Hashable] | None = Counter() if whole else None
        for message in messages:
            if message["$message"] == "remove":
                continue
            message_id = message["id"] if type(message["id"]) is str else None
            arrival = self._by_id.get(message_id) if message_id else None
            if arrival is None and self._without_id:
                arrival = self._namesake(message, key, step, seen)
            if arrival is None:
                arrival = self._add(message, key, step, task)
                if not message_id:
                    self._without_id.setdefault(likeness(message), []).append(arrival)
                    if seen is not None:
                        seen[likeness(message)] = len(self._without_id[likeness(message)])
            if message_id:
                self._by_id[message_id] = arrival
            if self._into is self.arrivals:
                arrival.message = message
            arrival.held |= held

    def _namesake(self, message: Value, key: str, step: Step, seen: Counter[Hashable] | None) -> Arrival | None:
        """Returns the earlier arrival of a message that was first written without an id."""
        alike = self._without_id.get(like := likeness(message))
        if not alike:
            return None
        if alike[-1].step is step and alike[-1].key != key:
            return alike[-1]
        if seen is None:
            return None
        if type(message["id"]) is str:  # a reducer has given it one since
            return next((arrival for arrival in alike if arrival.message["id"] is None), None)
        seen[like] += 1
        return alike[seen[like] - 1] if seen[like] <= len(alike) else None

    def _add(self, message: Value, key: str, step: Step, task: Task | None) -> Arrival:
        role = message["$message"]
        # Nodes write human messages too: summaries, a critic's feedback, or "go on".
        from_user = (
            role == "human"
            and (task is None or task.name == START or task.edited or bool(task.answers))
            and "lc_source" not in (fields_of(message.get("additional_kwargs")) or {})
        )
        if from_user and self._answered:
            self._turn, self._answered = self._turn + 1, False
        self._answered |= role == "ai" and not (task and task.name == START)
        self._into.append(arrival := Arrival(message, message, key, step, task, self._turn, from_user))
        return arrival


def mark_passed_on(transcripts: Sequence[Transcript]) -> None:
    """Marks each message of a subgraph that a graph further out has too, so that it is judged only there."""
    outer: set[Hashable] = set()
    for depth in sorted({transcript.track.depth for transcript in transcripts}):
        arrivals = [arrival for each in transcripts if each.track.depth == depth for arrival in each.arrivals]
        for arrival in arrivals:
            arrival.passed_on = identity(arrival.message) in outer
        outer.update(name for arrival in arrivals for name in (identity(arrival.message), likeness(arrival.message)))


def identity(message: Value) -> Hashable:
    """Returns what a message is known by in every graph that holds it."""
    return message["id"] if type(message["id"]) is str else likeness(message)
