"""Says how alike two threads are, by what was asked and by the path that was taken."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from checkpoints.causes.effects import Conduct
from checkpoints.causes.events import is_input
from checkpoints.history.due_tasks import START
from checkpoints.history.values import leaves

_ALIKE = 0.4  # from this score on, two threads can be of one kind
_NEAR_THE_BEST = 0.75
_REQUESTS = 3  # the user often says what they want only after a greeting and a question
_WORD = re.compile(r"\w+(?:[-.@]\w+)*")
_IDENTIFIER = re.compile(r"(?=.*\d)(?=.*[a-z])(?!\d+[a-z]{1,4}$).{3,}|\d{5,}|.+@.+")
_DIGIT = re.compile(r"\d")
_FILLER = """
a about am an and any are as at be but by can could do for from have hello help hi i if in is it just like me my need of
on or our please so sure thank thanks that the there this to want was we will with would you your d m s t ll ve
"""
_COMMON = frozenset(_FILLER.split())


class Outline(NamedTuple):
    """What tells one kind of thread from another."""

    words: frozenset[str]  # of the request, without its ids
    identifiers: frozenset[str]  # the ids that the user or the caller gave
    tools: frozenset[str]
    nodes: frozenset[str] = frozenset()
    figures: frozenset[str] = frozenset()  # all given words that have a digit, of which a short one may be an id too

    @classmethod
    def of_texts(cls, request: Iterable[str], given: Iterable[str], tools: Iterable[str]) -> "Outline":
        words = {word for text in request for word in _WORD.findall(text[:2000].lower())}
        told = {word for text in given for word in _WORD.findall(text[:2000].lower())}
        named, figures = filter(_IDENTIFIER.fullmatch, told), filter(_DIGIT.search, told)
        stems = (word[:5] for word in words - _COMMON if not _DIGIT.search(word))
        return cls(frozenset(stems), frozenset(named), frozenset(tools), figures=frozenset(figures))

    @classmethod
    def of(cls, thread: Conduct) -> "Outline":
        said = [event.value for event in thread.events.all if event.kind == "user"]
        inputs = [event.value for event in thread.events.all if event.kind == "write" and is_input(event)]
        given = [str(leaf) for _, leaf in leaves(inputs) if type(leaf) in (str, int)]
        nodes = {task.name for step in thread.case.lineage for task in step.tasks} - {START}
        return cls.of_texts(said[:_REQUESTS] or given, [*said, *given], thread.tools)._replace(nodes=frozenset(nodes))

    def likeness(self, other: "Outline") -> float:
        """Returns a score from 0 to 1. Threads about the same order or customer get a higher one."""
        # Most agents run the same two nodes whatever they are asked, so the tools say more about the path.
        path = 0.75 * _overlap(self.tools, other.tools) + 0.25 * _overlap(self.nodes, other.nodes)
        score = 0.5 * _overlap(self.words, other.words) + 0.5 * path**2
        return score + (1 - score) * 0.5 * _overlap(self.identifiers, other.identifiers, empty=0)

    def is_same_case(self, other: "Outline") -> bool | None:
        """Tells whether both are about the same things, so that their arguments should be equal. None is unknown."""
        if not (self.identifiers and other.identifiers):
            ours, theirs = ((each.words, each.identifiers, each.figures) for each in (self, other))
            return ours == theirs or None
        shared = len(self.identifiers & other.identifiers)
        return 2 * shared > min(len(self.identifiers), len(other.identifiers)) or (None if shared else False)


def least_alike(scores: Collection[float]) -> float:
    """Returns the score that a thread needs to count as similar. Beside close matches, a loose one does not."""
    return max(_ALIKE, _NEAR_THE_BEST * max(scores, default=0))


def _overlap(left: Collection[str], right: Collection[str], empty: float = 1) -> float:
    shared = len({*left} & {*right})
    return shared / (len(left) * len(right)) ** 0.5 if left and right else empty * (not left and not right)
