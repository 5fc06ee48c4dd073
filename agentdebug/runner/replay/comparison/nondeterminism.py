"""Tells a task that makes up ids, times and random choices from one whose code has changed."""

import datetime as dt
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from ..values import Path, equal

UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
ENOUGH_DRAWS = 32  # to know the range of a number
_MOMENT = r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_EPOCH_FROM = 10**9  # a number from here on may be a time, in seconds or in milliseconds
_TOKEN = re.compile(rf"({UUID}|{_MOMENT}|\d+\.\d+(?:e-?\d+)?|[^\W_]+)")
_WORD = re.compile(r"((?<!\d)\s+|\s+(?!\d\d:))")  # the space within a moment parts nothing
_STAND_IN = re.compile(r"(fork-[0-9a-f]{7,}|\[masked\])")  # for an operation's id, or for a secret in an export


class Luck(NamedTuple):
    """Says what is known to be up to chance in a task."""

    fresh: Collection[str] = ()  # how the ids that it made begin
    old: str = ""  # text that holds the ids which it was given
    seconds: float = 0  # by how much its readings of the clock may differ from the source's


def only_chance(
    recorded: dict[Path, Any], draws: list[dict[Path, Any]], luck: Luck, *, unchanged: bool, enough: bool = False
) -> bool:
    """Tells whether runs of the task, which gave the `draws`, could also have given what was recorded.

    If its code is `unchanged`, whatever differs between two runs is chance. Otherwise the recorded value must have
    been drawn, or lie within the range of `enough` draws.
    """
    draws = [draw for draw in draws if draw.keys() == recorded.keys()]
    if not draws:
        return False
    renaming = _Renaming(luck)

    def fits(was: Any, seen: list[Any]) -> bool:
        if any(equal(was, value) for value in seen) or renaming.covers(was, seen[0]):
            return True
        kinds = len(set(map(repr, seen)))
        if kinds > 1 and (unchanged or (enough and 2 * kinds > len(seen) and _in_range(was, seen))):
            return True
        if not all(type(text) is str for text in (was, *seen)):
            return False
        split = _WORD.split if _WORD.search(was) else _TOKEN.split
        alike = [parts for text in seen if len(parts := split(text)) == len(split(was))]
        pieces = zip(split(was), *alike, strict=True)
        return bool(alike) and was not in split(was) and all(fits(piece, list(others)) for piece, *others in pieces)

    return all(fits(was, [draw[path] for draw in draws]) for path, was in recorded.items())


class _Renaming:
    """Matches each fresh id with one recorded id, the same one wherever it appears."""

    def __init__(self, luck: Luck) -> None:
        self._luck = luck
        self._names: dict[str, str] = {}

    def covers(self, was: Any, ours: Any) -> bool:
        if type(was) is type(ours) and type(was) in (int, float) and was > _EPOCH_FROM:
            return bool(abs(was - ours) < self._luck.seconds * (1000 if was > 1000 * _EPOCH_FROM else 1))
        if type(was) is not str or type(ours) is not str:
            return False
        if len(parts := _STAND_IN.split(was)) > 1:
            hidden = [".+" if part == "[masked]" else f".{{{len(part)}}}" for part in parts]
            pattern = "".join(hidden[n] if n % 2 else re.escape(part) for n, part in enumerate(parts))
            return bool(re.fullmatch(pattern, ours))
        tokens, own = _TOKEN.split(was), _TOKEN.split(ours)
        return len(tokens) == len(own) and all(a == b or self._renames(a, b) for a, b in zip(tokens, own, strict=True))

    def _renames(self, was: str, ours: str) -> bool:
        if re.fullmatch(_MOMENT, was) and re.fullmatch(_MOMENT, ours):
            with suppress(ValueError):
                moments = [
                    dt.datetime.fromisoformat(text if "-" in text else f"2000-01-01 {text}") for text in (was, ours)
                ]
                return abs((moments[0] - moments[1]).total_seconds()) < self._luck.seconds
        if len(was) != len(ours) or was in self._luck.old or not any(id_ in ours.lower() for id_ in self._luck.fresh):
            return False
        return self._names.setdefault(ours, was) == was and list(self._names.values()).count(was) == 1


def _in_range(was: Any, seen: list[Any]) -> bool:
    """Tells whether a number, or a code of letters and digits, lies in the range of those that were drawn."""
    if len({type(value) for value in (was, *seen)}) > 1:
        return False
    try:
        numbers = [float(value) for value in seen]
        margin = (max(numbers) - min(numbers)) * 6 / len(numbers)
        return min(numbers) - margin <= float(was) <= max(numbers) + margin
    except (TypeError, ValueError):
        if type(was) is not str or _WORD.search(was) or re.fullmatch(_MOMENT, was):
            return False
        # It is one run of random characters, and not fixed words around such a run.
        tokens = [_TOKEN.findall(text) for text in seen]
        unfixed = not set.intersection(*map(set, tokens)) and len(set(seen)) == len(seen)
        return unfixed and len(was) in set(map(len, seen)) and not any(re.search(_MOMENT, text) for text in seen)
