"""Turns arguments and results into JSON, and tells whether anything is lost on the way."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_JSON_TYPES = (str, int, float, bool, list, type(None))


def as_json(value: Any, sort_keys: bool = True) -> str:
    """Returns any value as JSON, and never raises. What JSON cannot hold is written as text."""

    def plain(item: Any) -> Any:
        if hasattr(item, "model_dump"):
            return item.model_dump(mode="json")
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        return sorted(item, key=str) if isinstance(item, set | frozenset) else str(item)

    try:
        return json.dumps(value, default=plain, sort_keys=sort_keys)
    except Exception:  # such as keys that JSON cannot hold or order; a receipt must be recorded anyway
        return json.dumps(repr(value))


def digest(*parts: Any) -> str:
    return hashlib.sha256(as_json(parts).encode()).hexdigest()


def is_plain(value: Any) -> bool:
    """Returns whether JSON holds all of the value, including its types."""
    with suppress(RecursionError):
        return all(
            all(type(key) is str for key in part) if type(part) is dict else type(part) in _JSON_TYPES
            for part in _parts(value)
        )
    return False


def loses_content(text: str) -> bool:
    """Returns whether the text has an object's address, or pydantic's asterisks, in place of some content."""
    return bool(re.search(r" at 0x[0-9a-fA-F]+>|(?<![*\d])\*{10}(?![*\d])", text))


def contradiction(arguments: dict[str, Any], question: Any, answers: Any) -> "str | None":
    """Returns the name of an argument for which the question showed another value, or else None.

    An argument does not count if the person's answer holds its new value.
    """
    given, shown, said = (json.loads(as_json(value)) for value in (arguments, question, answers))
    for name, value in given.items() if isinstance(given, dict) else ():
        seen = [part[name] for part in _parts(shown) if isinstance(part, dict) and name in part]
        answered = any(part == value and (type(part) is bool) == (type(value) is bool) for part in _parts(said))
        if seen and value not in seen and not answered:
            return str(name)
    return None


def _parts(value: Any) -> Iterator[Any]:
    yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(part)
