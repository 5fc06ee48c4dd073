"""Tells a node that makes up ids, times and random numbers from one whose code has changed.

A fork runs each node twice, once in each pass. What differs between those two runs is chance.
"""

import datetime as dt
import re
import time
from typing import Any

_MOMENT = re.compile(r"(\d{4})-(\d\d)-(\d\d)[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?|datetime\((\d+), (\d+), (\d+)[\d, ]*")
_TOKEN = re.compile(r"([^\W_]+(?:[-.][^\W_]+)*)")
_NOW_SECONDS = 600


def only_chance(recorded: Any, first: Any, second: Any) -> bool:
    """Whether the recorded value agrees with the two runs wherever they agree with each other."""
    if isinstance(first, dict) and isinstance(second, dict) and isinstance(recorded, dict):
        return recorded.keys() == first.keys() == second.keys() and all(
            only_chance(recorded[key], first[key], second[key]) for key in first
        )
    if isinstance(first, list) and isinstance(second, list) and isinstance(recorded, list):
        return len(recorded) == len(first) == len(second) and all(map(only_chance, recorded, first, second))
    if not type(recorded) is type(first) is type(second):
        return False
    if isinstance(first, str) and recorded != first:
        return _only_chance_in_text(recorded, first, second)
    return bool(recorded == first or first != second or _is_now(first))


def _only_chance_in_text(*texts: str) -> bool:
    if any(_is_today(found) for found in _MOMENT.finditer(texts[1])):  # two runs can fall in the same second
        texts = tuple(_MOMENT.sub("", text) for text in texts)
    recorded, first, second = (_TOKEN.split(text) for text in texts)
    return len(recorded) == len(first) == len(second) and all(
        was == one or one != other for was, one, other in zip(recorded, first, second, strict=True)
    )


def _is_today(moment: "re.Match[str]") -> bool:
    day = tuple(int(part) for part in moment.groups() if part)
    return day in (dt.date.today().timetuple()[:3], dt.datetime.now(dt.timezone.utc).timetuple()[:3])


def _is_now(value: Any) -> bool:
    return type(value) in (int, float) and abs(value - time.time()) < _NOW_SECONDS
