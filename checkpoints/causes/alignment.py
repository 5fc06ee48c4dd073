"""Lays two threads side by side, by what they did. Their step numbers play no part."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from checkpoints.causes.events import Event, Events
from checkpoints.history.values import canonical


class Pair(NamedTuple):
    """One row: an event of each thread, or of only one."""

    left: Event | None
    right: Event | None

    @property
    def how(self) -> Literal["same", "differs", "left", "right"]:
        if self.left and self.right:
            return "same" if _exactly(self.left) == _exactly(self.right) else "differs"
        return "left" if self.left else "right"


def _roughly(event: Event) -> Hashable:
    return event.kind, event.tool, (event.node, event.path[:1]) if event.kind == "write" else ()


def _exactly(event: Event) -> Hashable:
    return _roughly(event), canonical(event.value)


def aligned(left: Events, right: Events) -> list[Pair]:
    """Pairs equal calls first, then calls of the same tool, and then whatever lies between those."""
    passes: list[Callable[[Event], Hashable]] = [
        lambda event: _exactly(event) if event.kind == "call" else None,
        lambda event: _roughly(event) if event.kind == "call" else None,
        _exactly,
        _roughly,
    ]
    return list(_aligned(left.all, right.all, passes))


def _aligned(
    left: Sequence[Event], right: Sequence[Event], passes: Sequence[Callable[[Event], Hashable]]
) -> Iterator[Pair]:
    if not (passes and left and right):
        yield from (Pair(event, None) for event in left)
        yield from (Pair(None, event) for event in right)
        return
    ours, theirs = ([(n, key) for n, event in enumerate(side) if (key := passes[0](event))] for side in (left, right))
    matcher = SequenceMatcher(None, [key for _, key in ours], [key for _, key in theirs], autojunk=len(theirs) > 1000)
    left_at = right_at = 0
    for block in matcher.get_matching_blocks():
        for (here, _), (there, _) in zip(ours[block.a :][: block.size], theirs[block.b :], strict=False):
            yield from _aligned(left[left_at:here], right[right_at:there], passes[1:])
            yield Pair(left[here], right[there])
            left_at, right_at = here + 1, there + 1
    yield from _aligned(left[left_at:], right[right_at:], passes[1:])
