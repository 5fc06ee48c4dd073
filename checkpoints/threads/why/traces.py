"""Says where values came from, as the JSON that `trace`, the API and the Origin tab share."""

from itertools import islice
from typing import Any

from agentdebug.core.errors import NotFound
from checkpoints.causes import phrases
from checkpoints.causes.events import Event, Events, is_input
from checkpoints.causes.origins import Mention, Traced, Tracer
from checkpoints.doctor.case import Case
from checkpoints.history.messages import as_message
from checkpoints.history.paths import MISSING, lookup
from checkpoints.history.queries.summaries import clipped
from checkpoints.history.storage.rows import Ref
from checkpoints.history.transcripts import identity, likeness
from checkpoints.history.values import Path, Value, leaves, same

MAX_LEAVES = 30  # of one value
_LONG_TEXT = 200


class Traces:
    """Traces the values of a case. They are masked as the case masks."""

    def __init__(self, case: Case) -> None:
        self.case, self.events = case, Events(case)
        self.tracer = Tracer(self.events)

    @classmethod
    def asked(cls, case: Case, at: Ref | None, path: Path) -> list[dict[str, Any]]:
        """Traces a path at a step, or else the calls of a step. Without a step, it takes the head or every call."""
        traces = cls(case.through(at) if at else case)
        return traces.of_path(at or case.head.header.ref, path) if path else traces.of_calls(at)

    def of_calls(self, at: Ref | None = None) -> list[dict[str, Any]]:
        """Traces each argument of every tool call, or of the calls of one step."""
        calls = [event for event in self.events.at(at) if event.kind == "call"] if at else self.events.calls
        return [self.entry(traced) for call in calls for traced in self.tracer.arguments(call)]

    def of_path(self, at: Ref, path: Path) -> list[dict[str, Any]]:
        """Traces each plain value under a path of the state, back to its origins and on to its uses."""
        value = lookup(self.case.reader.states.at(at, [str(path[0])]).channels, path)
        if value is MISSING:
            raise NotFound(f"The state has no {phrases.label(self.case, path)} at this step.")
        if found := self._in_message(at, path):
            return [self._with_uses(self.tracer.part(event, inner)) for event, inner in found[:MAX_LEAVES]]
        shown = dict(leaves(self.case.mask(clipped(value, 10**6, 10 * MAX_LEAVES, 20), path), path))
        traced = []
        for place, leaf in islice(leaves(value, path), MAX_LEAVES):
            event, inner = self._last_write(at, place, leaf)
            traced.append(self._with_uses(self.tracer.value(event, inner, shown.get(place, {"$masked": True})), place))
        return traced

    def _in_message(self, at: Ref, path: Path) -> list[tuple[Event, Path]]:
        """Returns the texts and arguments under a path that leads into a message, each with its event."""
        channels = self.case.reader.states.at(at, [str(path[0])]).channels
        moment = self.events.moment_of(at) or ()
        for depth in range(1, len(path) + 1):
            item = lookup(channels, path[:depth])
            if type(item) is not list and (message := as_message(item, loosely=False)):
                alike = [e for e in self.events.all if e.arrival and _is_of(e, message) and e.moment <= (*moment, 0)]
                rest = path[depth:]
                return [
                    (event, inner)
                    for event in alike
                    if event.arrival is alike[-1].arrival
                    for inner, leaf in leaves(event.value)
                    if (*event.path, *inner)[: len(rest)] == rest
                    # An edit may have changed the message since.
                    and (event.kind != "call" or same(lookup(message, (*event.path, *inner)), leaf))
                ]
        return []

    def _last_write(self, at: Ref, path: Path, leaf: Value) -> tuple[Event, Path]:
        """Returns the write that gave a path its value. If a reducer made the value, an event stands in for one."""
        moment = self.events.moment_of(at) or ()
        pieces = [p for p in self.tracer.pieces if p.event.kind == "write" and p.event.moment <= moment]
        names = [key for key in path if isinstance(key, str)]
        for piece in reversed(pieces):
            if [key for key in (*piece.event.path, *piece.inner) if isinstance(key, str)] == names and same(
                piece.leaf, leaf
            ):
                return piece.event, piece.inner
        number = sum(event.moment <= moment for event in self.events.all)
        step = self.case.step_at(at) or self.case.head
        return Event("write", moment, step, "", leaf, path, number=number), ()

    def entry(self, traced: Traced, place: Path = ()) -> dict[str, Any]:
        event = traced.event
        state_path = phrases.label(self.case, place or self.tracer.places.of(event, traced.inner))
        return {
            **_step(event),
            "tool": self.case.mask(event.tool, ()) if event.kind == "call" else None,
            "path": phrases.label(self.case, traced.inner) if event.kind == "call" else state_path,
            "state_path": state_path,
            "value": traced.value,
            "origins": [self._mention(found) for found in traced.origins],
            "by_parts": traced.by_parts,
            "resembles": traced.resembles and self._mention(traced.resembles),
            "comes_from": phrases.origin_of(self.case, traced),
            "from_nowhere": not (traced.origins or traced.is_masked),
        }

    def _with_uses(self, traced: Traced, place: Path = ()) -> dict[str, Any]:
        event = traced.event
        entry: dict[str, Any] = self.entry(traced, place) | {
            "stands_in": phrases.source_of(self.case, event),
            "is_source": False,
        }
        if event.kind not in ("call", "write") or (is_input(event) and not traced.origins):
            where = f"{entry['stands_in']} at {phrases.step_of(event)}"
            entry |= {"is_source": True, "from_nowhere": False, "comes_from": where}
        if traced.said and event.kind in ("call", "write"):  # the next link back, though no origin
            entry["origins"].insert(0, self._mention(traced.said))
        if traced.said and event.kind == "write":
            entry |= {"from_nowhere": False, "resembles": None, "comes_from": phrases.place_of(self.case, traced.said)}
        if event.kind in ("call", "write"):
            uses = self.tracer.uses(event, traced.inner, traced.value)
            return entry | {"uses": [self._mention(found) for found in uses]}
        # A message is where values come from. So it leads back to its call, and on to the arguments taken from it.
        taken = self.tracer.taken_from(event)[:MAX_LEAVES]
        value = (
            traced.value[:_LONG_TEXT] + "…" * (len(traced.value) > _LONG_TEXT) if type(traced.value) is str else None
        )
        return entry | {
            "value": value,
            "origins": [
                self._call(call) for call in self.events.calls if event.exchange and call.exchange is event.exchange
            ],
            "uses": [self._call(each.event, each) for each in taken],
        }

    def _mention(self, found: Mention) -> dict[str, Any]:
        before, written, after = found.excerpt
        if name := phrases.label(self.case, (*(found.event.path if found.event.kind == "write" else ()), *found.inner)):
            before = f"{name} = {before}"
        return {
            **_step(found.event),
            "kind": found.kind,
            "path": phrases.label(self.case, self.tracer.places.of(found.event, found.inner, found.leaf)),
            "source": phrases.source_of(self.case, found.event),
            "excerpt": [before, written, after],
        }

    def _call(self, call: Event, argument: Traced | None = None) -> dict[str, Any]:
        if argument:
            excerpt = [f"{phrases.label(self.case, argument.inner)} = ", self.case.shown(argument.value), ""]
        else:
            excerpt = [phrases.call(self.case, call.tool, call.value), "", ""]
        path = phrases.label(self.case, self.tracer.places.of(call, argument.inner if argument else ()))
        return {
            **_step(call),
            "kind": "model",
            "path": path,
            "source": phrases.source_of(self.case, call),
            "excerpt": excerpt,
        }


def _is_of(event: Event, message: Value) -> bool:
    assert event.arrival
    known = identity(event.arrival.message) == identity(message)
    return known or (event.arrival.message["id"] is None and likeness(event.arrival.message) == likeness(message))


def _step(event: Event) -> dict[str, Any]:
    return {"step": event.step.header.step, "checkpoint_id": event.ref.id, "namespace": event.ref.ns}
