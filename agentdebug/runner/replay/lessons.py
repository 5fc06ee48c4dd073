"""What the baseline has learnt of the source, as plain data, since it may come from another process."""

from collections.abc import Callable
from typing import Any

from ..protocol import Frame
from .attempts import Attempt
from .recording import Position

GRAPH = "graph"  # the key of the whole graph's fingerprint


def nothing_learnt() -> Frame:
    return {
        "tasks": [],
        "code": {},  # fingerprints, of each tool and of the node at each position
        "contexts": {},  # what each tool call was given beside its arguments, when it was answered
        "harmless": {},  # what each node tried outside, where that did not change its result
        "answers": {},  # to the source's questions: a task's position and a number, by the question's digest
        "trials": {},  # what each tool call's own code gives in the sandbox, where that is always the same
        "breakpoints": [],
        "step_limit": None,
        "updates": {},  # what the user saw before they sent an update with a `Command`, by step
        "turns": [],  # the user's later input, after what it followed
        "files": [],  # the project's, that were used
    }


def position_of(levels: Any) -> Position:
    return tuple(tuple(level) for level in levels)


def handling_key(attempt: Attempt) -> str:
    return "handling " + " > ".join(attempt.path)


def trial_key(position: Position, call: Any) -> str:
    return repr((position, call.digest))


def node_key(attempt: Attempt) -> str:
    return "node " + " > ".join(attempt.path)


class Lessons:
    def __init__(self, learnt: Frame, request: Callable[[str], "Frame | None"], *, from_base: bool) -> None:
        """`request` gives the model request with a digest. Unless `from_base`, today's code was the teacher."""
        self.learnt, self.request, self.from_base = learnt, request, from_base
        self._by_input: dict[str, list[Frame]] = {}
        self._by_place: dict[tuple[Position, int], Frame] = {}
        self._answers: dict[str, list[tuple[Position, Frame]]] = {}
        for lesson in learnt["tasks"]:
            lesson["position"] = position_of(lesson["position"])
            self._by_input.setdefault(lesson["input"], []).append(lesson)
            self._by_place[lesson["position"], lesson["round"]] = lesson
            for request_digest, answer in lesson["given"]:
                self._answers.setdefault(request_digest, []).append((lesson["position"], answer))

    def at(self, attempt: Attempt) -> "Frame | None":
        """The lesson of the source's task in the same place, whatever its input was."""
        return self._by_place.get((attempt.position, len(attempt.resumed_with)))

    def of(self, attempt: Attempt, *, on_track: bool) -> "Frame | None":
        """The lesson of a task with the same input. While a run is `on_track`, that is the one in the same place."""
        alike, own = self._by_input.get(attempt.input, []), self.at(attempt)
        # The arguments of a `@task` are in no state, so they can change while the run stays on track.
        on_track = on_track and not (self.from_base and attempt.position[-1][1] == "@task")
        return own if own and (on_track or own["input"] == attempt.input) else next(iter(alike), None)

    def answer(self, attempt: Attempt, call: Any) -> "Frame | None":
        """Equal requests may have got different answers. Each is given once in a task, at its own place if it can."""
        known = self._answers.get(call.digest, [])
        place = attempt.lesson["position"] if attempt.lesson else attempt.position
        lesson = attempt.lesson or {"given": []}
        own = [answer for request, answer in lesson["given"] if request == call.digest]
        answers = own or [answer for position, answer in sorted(known, key=lambda entry: entry[0] != place)]
        earlier = sum(other.digest == call.digest for other, _ in attempt.given)
        usable = [answer for answer in answers if attempt.guessing or not answer.get("inferred")]
        return usable[earlier] if earlier < len(usable) else None
