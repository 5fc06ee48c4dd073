"""Finds where a thread's effects depart from those of good threads.

Threads about the same order should pass equal arguments. Threads of other customers cannot, so there an argument only
has to come from the same kind of place: the order's id from the user, and its amount from the tool that looked it up.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from checkpoints.causes.effects import Conduct, Effect
from checkpoints.causes.events import is_input
from checkpoints.causes.likeness import Outline
from checkpoints.causes.origins import Traced
from checkpoints.history.paths import MISSING, lookup
from checkpoints.history.spellings import is_id
from checkpoints.history.values import Path, Value, canonical, fields_of, leaves, name_in, without_types

_PROSE_WORDS = 5
_FIELD = re.compile(r"[A-Za-z_]+\d?")
_NEW_EACH_TIME = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d{4}-\d\d-\d\d.\d\d:\d\d:\d\d\.\d+.*", re.I)


class Side:
    """One thread in a comparison, with its effects."""

    def __init__(self, thread: Conduct, tools: Collection[str]) -> None:
        self.thread, self.effects = thread, thread.effects(tools)

    @cached_property
    def outline(self) -> Outline:
        return Outline.of(self.thread)

    def traced(self, effect: Effect, path: Path) -> Traced:
        return self.thread.tracer.part(effect.event, path)

    def sources(self, effect: Effect, path: Path) -> set[tuple[str, str]]:
        """Returns each kind of place that had an argument before the call."""
        return {(found.kind, found.event.tool) for found in self.traced(effect, path).origins}

    def handed(self, effect: Effect, path: Path) -> set[str]:
        """Returns who named an id to this thread: the user, the input, or a call with these very arguments."""
        traced = self.traced(effect, path)
        found = set()
        for mention in [] if traced.by_parts else traced.origins:
            if mention.kind == "user" or is_input(mention.event):
                found.add("given")
            elif exchange := mention.event.exchange:
                found.add(canonical([exchange.call["name"], exchange.call["args"]]))
            elif mention.event.kind == "write":
                found.add(canonical([mention.event.node, *mention.event.path, *mention.inner]))
        return found


class Example(NamedTuple):
    """An effect of a good thread."""

    side: Side
    effect: Effect


class Wrong(NamedTuple):
    """An effect that no good thread has. `nearest` is None if none of them used the tool, or not as often."""

    effect: Effect
    nearest: Example | None
    paths: list[Path]  # the arguments that differ from the nearest
    repeats: bool = False

    @property
    def is_slight(self) -> bool:
        """Tells whether one call only has more fields than the other inside an argument, which a tool may ignore."""
        if self.nearest is None:
            return False
        own, other = arguments_of(self.effect), arguments_of(self.nearest.effect)
        shared = {path[:-1] for path in own.keys() & other.keys() if len(path) > 1}
        return all(
            (path in own) != (path in other) and isinstance(path[-1], str) and path[:-1] in shared
            for path in self.paths
        )


def arguments_of(effect: Effect) -> dict[Path, Value]:
    """Returns an effect's plain arguments by path. 40 and 40.0 are one amount."""
    plain = leaves(without_types(effect.event.value))
    return {path: int(leaf) if type(leaf) is float and leaf.is_integer() else leaf for path, leaf in plain}


def _is_same_case(ours: Side, theirs: Side) -> bool | None:
    """Tells whether two threads are about the same things. One customer, asking in the same words, has many orders."""
    by_request = ours.outline.is_same_case(theirs.outline)
    if by_request is False:
        return False
    of_tool: dict[str, list[tuple[Effect, dict[Path, Value]]]] = {}
    for effect in theirs.effects:
        of_tool.setdefault(effect.tool, []).append((effect, arguments_of(effect)))
    for effect in ours.effects:
        own, examples = arguments_of(effect), of_tool.get(effect.tool, [])
        for path, value in own.items():
            name = name_in(path)
            if not is_id(name, value) or any(other.get(path) == value for _, other in examples):
                continue
            for example, other in examples:
                # The same place named each thread its own id, and neither ever saw the other's.
                if (
                    path in other
                    and not (theirs.thread.tracer.has(name, value) or ours.thread.tracer.has(name, other[path]))
                    and ours.handed(effect, path) & theirs.handed(example, path)
                ):
                    return False
    return by_request


class Departures:
    """Compares one thread with good ones. `wrong` and `missing` are in the order in which they happened."""

    def __init__(self, ours: Side, good: Sequence[Side]) -> None:
        self._same_case = {side: _is_same_case(ours, side) for side in good}
        twins = [side for side in good if self._same_case[side]]
        self.ours, self.good, self.of_same_case = ours, twins or list(good), bool(twins)
        # Each good thread pairs its effects with ours on its own. What fits any one of them is fine.
        pairings = [self._paired(side) for side in self.good]
        fine = {effect.event for paired, _ in pairings for effect in paired}
        spare = [Example(side, effect) for side, (_, left) in zip(self.good, pairings, strict=True) for effect in left]
        self.wrong = [found for e in ours.effects if e.event not in fine and (found := self._wrong(e, spare))]
        self.missing = self._missing(spare)

    def _paired(self, side: Side) -> tuple[list[Effect], list[Effect]]:
        """Returns our effects that this good thread has too, and its own that are left over."""
        left, paired = list(side.effects), []
        for effect in self.ours.effects:
            if twin := next((e for e in left if e.tool == effect.tool and not self._differ(effect, side, e)), None):
                left.remove(twin)
                paired.append(effect)
        return paired, left

    def _wrong(self, effect: Effect, spare: list[Example]) -> Wrong | None:
        earlier = self.ours.effects[: self.ours.effects.index(effect)]
        if any(e.tool == effect.tool and arguments_of(e) == arguments_of(effect) for e in earlier):
            return Wrong(effect, None, [], repeats=True)
        examples = [example for example in spare if example.effect.tool == effect.tool]
        if not self.of_same_case:  # another customer may have had fewer orders
            examples = [Example(side, e) for side in self.good for e in side.effects if e.tool == effect.tool]
        differences = [(self._differ(effect, *example), example) for example in examples]
        paths, nearest = min(differences, key=lambda pair: len(pair[0]), default=([], None))
        return None if nearest and not paths else Wrong(effect, nearest, paths)

    def _missing(self, spare: list[Example]) -> list[Example]:
        """Returns the effects that every good thread has beyond ours. One that we did wrongly is not missing too."""
        ours = Counter(effect.tool for effect in self.ours.effects)
        least = Counter(effect.tool for effect in self.good[0].effects)
        for side in self.good:
            least &= Counter(effect.tool for effect in side.effects)
        lacking = least - ours if self.of_same_case else Counter(least.keys() - ours.keys())
        stood_in_for = {wrong.nearest.effect.event for wrong in self.wrong if wrong.nearest}
        found = []
        for example in (e for e in spare if e.side is self.good[0] and e.effect.event not in stood_in_for):
            if lacking[example.effect.tool] > 0:
                lacking[example.effect.tool] -= 1
                found.append(example)
        return found

    def _differ(self, effect: Effect, side: Side, theirs: Effect) -> list[Path]:
        """Returns the arguments in which our effect differs from a good one, in a way that counts."""
        own, other = arguments_of(effect), arguments_of(theirs)
        unequal = [
            path for path in {**own, **other} if canonical([own.get(path, [])]) != canonical([other.get(path, [])])
        ]
        if self.of_same_case:
            return [path for path in unequal if not self._always_varies(effect.tool, path, own, other)]
        return [
            path
            for path in unequal
            if (
                self._counts(effect, side, theirs, path)
                if path in own and path in other
                else self._is_out_of_form(*((effect, theirs) if path in own else (theirs, effect)), path, path in own)
            )
        ]

    def _is_out_of_form(self, having: Effect, lacking: Effect, path: Path, is_added: bool) -> bool:
        """Tells whether we pass an argument that no good thread does, or leave out one that they all pass."""
        rich, poor = (without_types(effect.event.value) for effect in (having, lacking))
        depth = next((n for n in range(1, len(path) + 1) if lookup(poor, path[:n]) is MISSING), 0)
        # Lists are as long as each customer's case needs, and a null is as good as no argument.
        if not depth or not isinstance(key := path[depth - 1], str) or lookup(rich, path) is None:
            return False
        keys, other_keys = ((fields_of(lookup(value, path[: depth - 1])) or {}).keys() for value in (rich, poor))
        if depth > 1 and (not _FIELD.fullmatch(key) or (other_keys and keys.isdisjoint(other_keys))):
            return False  # the keys are data, such as the articles of an order
        form = _form(path[:depth])
        passed = (
            any(_form(each[:depth]) == form and value is not None for each, value in arguments_of(effect).items())
            for side in self.good
            for effect in side.effects
            if effect.tool == having.tool
        )
        return not any(passed) if is_added else all(passed)

    def _always_varies(self, tool: str, path: Path, own: dict[Path, Value], other: dict[Path, Value]) -> bool:
        """Tells whether no two runs would agree on this argument, as on a message's wording or a new id."""
        sides = own.get(path, MISSING), other.get(path, MISSING)
        if all(type(text) is str and (_is_prose(text) or _NEW_EACH_TIME.fullmatch(text)) for text in sides):
            return not self._all_agree(tool, path)
        return False

    def _all_agree(self, tool: str, path: Path, least: int = 2) -> bool:
        """Tells whether all good threads that use the tool pass one value here, and there are enough of them."""
        users = [[arguments_of(e).get(path) for e in side.effects if e.tool == tool] for side in self.good]
        return sum(map(bool, users)) >= least and len({canonical(v) for values in users for v in values}) == 1

    def _counts(self, effect: Effect, side: Side, theirs: Effect, path: Path) -> bool:
        """Tells whether an unequal argument departs from a good thread that is about another case."""
        own, other = arguments_of(effect)[path], arguments_of(theirs)[path]
        if self.ours.traced(effect, path).is_masked or self._always_varies(
            effect.tool, path, {path: own}, {path: other}
        ):
            return False
        our_sources, their_sources = self.ours.sources(effect, path), side.sources(theirs, path)
        is_other_case = self._same_case[side] is False
        agreed = self._all_agree(effect.tool, path, least=2 if is_other_case else 1)
        if our_sources & their_sources:  # unless we had the good value before us too, and took another
            return agreed and ("user", "") not in our_sources and self.ours.thread.tracer.has(name_in(path), other)
        return agreed or bool(their_sources)


def _form(path: Path) -> Path:
    """Returns a path in which all items of a list are one."""
    return tuple(key if isinstance(key, str) else 0 for key in path)


def _is_prose(text: str) -> bool:
    return len(text.split(maxsplit=_PROSE_WORDS)) >= _PROSE_WORDS
