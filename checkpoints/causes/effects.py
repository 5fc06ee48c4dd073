"""Lists a thread's effects: its operations in the ledger, and its calls of the tools that change things."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from checkpoints.causes.events import Event, Events, has_failed
from checkpoints.causes.origins import Tracer
from checkpoints.doctor import texts
from checkpoints.doctor.case import Case
from checkpoints.history.values import Value, fields_of


class Recorded(NamedTuple):
    """An operation of the ledger, as far as a comparison needs it."""

    tool: str
    arguments: Value
    state: str
    checkpoint_id: str | None
    node: str | None


class Effect(NamedTuple):
    """One change to the outside world. `event` has its arguments, and is made up if no message holds the call."""

    tool: str
    event: Event
    done: bool  # False while it is only asked for, or if nobody knows whether it went through


class Conduct:
    """What one thread did, and where it took its values from."""

    def __init__(self, case: Case, recorded: Sequence[Recorded] = ()) -> None:
        self.case, self.recorded = case, recorded

    @cached_property
    def events(self) -> Events:
        return Events(self.case)

    @cached_property
    def tracer(self) -> Tracer:
        return Tracer(self.events)

    @property
    def tools(self) -> list[str]:
        return list(dict.fromkeys([*(call.tool for call in self.events.calls), *(op.tool for op in self.recorded)]))

    def effects(self, tools: Collection[str]) -> list[Effect]:
        """Returns the effects of these tools in order. A call that failed or was turned down had none."""
        in_ledger = {operation.tool for operation in self.recorded}
        calls = [call for call in self.events.calls if call.tool in tools and call.exchange and not _is_given(call)]
        found = list(self._operations(calls))
        taken = {effect.event for effect in found}
        for call in (call for call in calls if call not in taken):
            assert call.exchange
            if not call.exchange.results:
                found += [Effect(call.tool, call, False)] if self._is_due(call) else []
            elif call.tool not in in_ledger and not was_in_vain(call):  # the ledger answers a repeat, and sends nothing
                found.append(Effect(call.tool, call, True))
        return sorted(found, key=lambda effect: effect.event.number)

    def _is_due(self, call: Event) -> bool:
        """Tells whether the thread would make the call if it went on."""
        later = self.events.all[call.number + 1 :]
        return self.case.status != "done" and not any(event.kind == "user" for event in later)

    def _operations(self, calls: list[Event]) -> Iterator[Effect]:
        left = list(calls)
        for operation in self.recorded:
            given = (fields_of(operation.arguments) or {}).items()
            fitting = (c for c in left if c.tool == operation.tool and (fields_of(c.value) or {}).items() <= given)
            if call := next(fitting, None):
                left.remove(call)
            if operation.state != "failed":
                yield Effect(operation.tool, call or self._event_for(operation), operation.state == "confirmed")
            elif call:
                calls.remove(call)

    def _event_for(self, operation: Recorded) -> Event:
        """Stands in for the call that a node made itself. It falls just before the step that the node made."""
        steps = ((track, step) for track in self.case.tracks for step in track.lineage)
        track, origin = next((pair for pair in steps if pair[1].id == operation.checkpoint_id), (None, self.case.head))
        moment = self.events.moment_of(origin.header.ref) or self.events.moment_of(self.case.head.header.ref) or ()
        step = next((child for parent, child in (track.moves() if track else ()) if parent is origin), origin)
        number = sum(event.moment <= (*moment, 0) for event in self.events.all)
        return Event("call", moment, step, operation.node or "", operation.arguments, number=number)


def was_in_vain(call: Event) -> bool:
    """Tells whether a call that should change something failed, was turned down, or reports that it did not."""
    results = call.exchange.results if call.exchange else []
    return bool(results) and (has_failed(call) or texts.is_not_done(results[-1].message, call.tool))


def _is_given(call: Event) -> bool:
    return bool(call.arrival and call.arrival.given)


def tools_with_effects(threads: Sequence[Conduct], patterns: Sequence[str]) -> set[str]:
    """Returns the tools that any of the threads has in the ledger, and those whose name fits a pattern."""
    named = {tool for thread in threads for tool in thread.tools if any(fnmatchcase(tool, each) for each in patterns)}
    return named | {operation.tool for thread in threads for operation in thread.recorded}
