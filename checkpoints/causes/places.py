"""Finds where in the state an event stands. A reducer decides that, so a write's own shape does not tell."""

from functools import cached_property

from checkpoints.causes.events import Event
from checkpoints.doctor.case import Case
from checkpoints.history.messages import as_message
from checkpoints.history.paths import MISSING, lookup
from checkpoints.history.storage.rows import Ref
from checkpoints.history.transcripts import Arrival, identity, likeness
from checkpoints.history.values import Path, Value, children, leaves, same

_MESSAGE_DEPTH = 3


class Places:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._values: dict[tuple[Ref, str], Value] = {}

    def of(self, event: Event, inner: Path = (), value: Value = MISSING) -> Path:
        """Returns the path of an event at its step, or of the `value` at `inner` in it. It may be only the key."""
        if event.arrival:
            place = self._of_message(event.arrival)
            return (*place, *event.path, *inner) if place else (event.arrival.key,)
        path = (*event.path, *inner)
        if not event.path or all(isinstance(key, str) for key in path):
            return path if event.path else ()
        merged = self._value_at(event.ref, str(path[0]))
        if value is MISSING or same(lookup(merged, path[1:]), value):
            return path
        alike = [place for place, leaf in leaves(merged, path[:1]) if same(leaf, value)]
        return alike[-1] if alike else path[:1]

    @cached_property
    def _never_moved(self) -> dict[Arrival, int]:
        """Returns the index of each message in the lists that only ever grew, which spares reading their states."""
        root = self._case.transcripts[0]
        found: dict[Arrival, int] = {}
        for key, messages in self._case.conversations.items():
            arrivals = [arrival for arrival in root.arrivals if arrival.key == key]
            if len(arrivals) == len(messages) and all(
                identity(arrival.message) == identity(message)
                for arrival, message in zip(arrivals, messages, strict=True)
            ):
                found |= {arrival: index for index, arrival in enumerate(arrivals)}
        return found

    def _of_message(self, arrival: Arrival) -> Path:
        if arrival in self._never_moved:
            return arrival.key, self._never_moved[arrival]
        return _last_place(self._value_at(arrival.step.header.ref, arrival.key), (arrival.key,), arrival)

    def _value_at(self, ref: Ref, key: str) -> Value:
        if (ref, key) not in self._values:
            self._values[ref, key] = self._case.reader.states.at(ref, [key]).channels.get(key)
        return self._values[ref, key]


def _last_place(value: Value, path: Path, arrival: Arrival) -> Path:
    if type(value) is not list and (message := as_message(value, loosely=False)):
        known = type(message["id"]) is str and message["id"] == arrival.message["id"]
        return path if known or likeness(message) == likeness(arrival.original) else ()
    parts = reversed(children(value) or []) if len(path) <= _MESSAGE_DEPTH else ()
    return next(filter(None, (_last_place(part, (*path, key), arrival) for key, part in parts)), ())
