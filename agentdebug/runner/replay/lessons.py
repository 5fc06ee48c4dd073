"""Looks up what the baseline has learnt of the source."""

from collections.abc import Callable
from typing import Any

from .attempts import Attempt
from .learnt import Answer, Learnt, Lesson, RequestAspects
from .recording import Position

GRAPH = "graph"  # the key of the whole graph's fingerprint


def position_of(levels: Any) -> Position:
    return tuple(tuple(level) for level in levels)


def handling_key(attempt: Attempt) -> str:
    return "handling " + " > ".join(attempt.path)


def trial_key(position: Position, call: Any) -> str:
    return repr((position, call.digest))


def node_key(attempt: Attempt) -> str:
    return "node " + " > ".join(attempt.path)


class Lessons:
    def __init__(self, learnt: Learnt, request: Callable[[str], RequestAspects | None], *, from_base: bool) -> None:
        """Indexes the lessons. `request` finds a model request by digest. Unless `from_base`, today's code ran."""
        self.learnt, self.request, self.from_base = learnt, request, from_base
        self._by_input: dict[str, list[Lesson]] = {}
        self._by_place: dict[tuple[Position, int], Lesson] = {}
        self._answers: dict[str, list[tuple[Position, Answer]]] = {}
        for lesson in learnt["tasks"]:
            lesson["position"] = position_of(lesson["position"])
            self._by_input.setdefault(lesson["input"], []).append(lesson)
            self._by_place[lesson["position"], lesson["round"]] = lesson
            for request_digest, answer in lesson["given"]:
                self._answers.setdefault(request_digest, []).append((lesson["position"], answer))

    def at(self, attempt: Attempt) -> "Lesson | None":
        """Returns the lesson of the source's task in the same place, whatever its input was."""
        return self._by_place.get((attempt.position, len(attempt.resumed_with)))

    def of(self, attempt: Attempt, *, on_track: bool) -> "Lesson | None":
        """Returns the lesson of a task with the same input. While a run is `on_track`, that is the one in its place."""
        alike, own = self._by_input.get(attempt.input, []), self.at(attempt)
        # The arguments of a `@task` are in no state, so they can change while the run stays on track.
        on_track = on_track and not (self.from_base and attempt.position[-1][1] == "@task")
        return own if own and (on_track or own["input"] == attempt.input) else next(iter(alike), None)

    def answer(self, attempt: Attempt, call: Any) -> Answer | None:
        """Returns the call's answer. Where equal requests got several, each is given once, in its place if it can."""
        known = self._answers.get(call.digest, [])
        place, given = attempt.source_position, attempt.lesson["given"] if attempt.lesson else []
        own = [answer for request, answer in given if request == call.digest]
        answers = own or [answer for position, answer in sorted(known, key=lambda entry: entry[0] != place)]
        earlier = sum(other.digest == call.digest for other, _ in attempt.given)
        usable = [answer for answer in answers if attempt.guessing or not answer.get("inferred")]
        return usable[earlier] if earlier < len(usable) else None
