"""Finds, in what the source thread went on to do, the entry that a fork's call, task or method repeats."""

import threading
import time
from collections.abc import Sequence

from ..protocol.crewai_rows import Event
from .entries import Entry, Kind, entries_in, origins_of

_IDLE_SECONDS, _BUSY_CPU_SECONDS, _MOST_WAITS = 1.0, 0.02, 60


class Recording:
    def __init__(self, events: Sequence[Event], known: Sequence[Event]) -> None:
        """Takes the source's events, and those that the fork has already."""
        self._parents = {event.get("parent_event_id") for event in events}
        self._lock, self.entries, had = threading.Lock(), entries_in(events), origins_of(known)
        self.in_step = True  # the fork has done nothing but what the source did
        for entry in self.entries:
            entry.used = entry.done = bool(entry.end and entry.end["event_id"] in had and not entry.error)

    def left(self, kind: Kind) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind and entry.end and not entry.used]

    def take(self, kind: Kind, signature: str, *, failures: bool) -> "Entry | None":
        """Takes the first entry that asked just this. One that failed is taken only if `failures` are repeated."""
        with self._lock:
            same = (entry for entry in self.left(kind) if entry.signature == signature)
            if found := next((entry for entry in same if failures or entry.succeeded), None):
                found.used = True
            return found

    def take_unit(self, kind: Kind, name: str) -> "Entry | None":
        """Takes the next run of a method or a task. An attempt that failed gives way to a later one that did not."""
        with self._lock:
            named = [entry for entry in self.entries if (entry.kind, entry.name) == (kind, name) and not entry.used]
            if found := next((entry for entry in named if entry.succeeded), next(reversed(named), None)):
                found.used = True
            return found

    def take_inside(self, outer: Entry) -> list[Entry]:
        """Takes what happened inside an entry that is copied, in the order in which it ended."""
        if outer.kind == "tool" and outer.start["event_id"] not in self._parents:
            return []  # whatever happened meanwhile was beside it
        with self._lock:
            inner = [entry for entry in self.entries if outer.holds(entry) and entry.kind != "method"]
            inner = [entry for entry in inner if not entry.done and (entry.succeeded or entry.kind == "tool")]
            for entry in inner:
                entry.used = True
        return sorted(inner, key=lambda entry: entry.ended)

    def beside(self, unit: Entry) -> list[Entry]:
        """Returns the methods or the tasks that ran at the same time as this one."""
        others = (entry for entry in self.entries if entry.kind == unit.kind and entry is not unit and entry.end)
        return [other for other in others if other.began < unit.ended and unit.began < other.ended]

    def wait_for_turn(self, entry: Entry, changed: threading.Condition) -> None:
        """Holds back parallel work until all has ended that ended before it in the source, so that the steps align."""

        def is_next() -> bool:
            earlier = (e for e in self.entries if 0 < e.ended < entry.ended and e.kind != "question" and not e.done)
            return not (self.in_step and any(e.succeeded or e.kind == "tool" for e in earlier))

        with changed:
            for _ in range(_MOST_WAITS):
                used = time.process_time()
                if changed.wait_for(is_next, _IDLE_SECONDS):
                    return
                if time.process_time() - used < _BUSY_CPU_SECONDS:  # nothing is working on what is missing
                    break
            self.in_step = False
            changed.notify_all()
