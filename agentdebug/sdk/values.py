"""Arguments and results, as the ledger stores them."""

import base64
import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def as_json(value: Any, sort_keys: bool = True) -> str:
    def plain(item: Any) -> Any:
        if hasattr(item, "model_dump"):
            return item.model_dump(mode="json")
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        return sorted(item, key=str) if isinstance(item, set | frozenset) else str(item)

    try:
        return json.dumps(value, default=plain, sort_keys=sort_keys)
    except (TypeError, ValueError):  # keys that JSON cannot hold or order; a receipt must be recorded anyway
        return json.dumps(repr(value))


def digest(*parts: Any) -> str:
    return hashlib.sha256(as_json(parts).encode()).hexdigest()


def _serializer() -> Any:
    return sys.modules["langgraph.checkpoint.serde.jsonplus"].JsonPlusSerializer()


def with_types(result: Any, text: str) -> "str | None":
    """Where JSON would lose its types, the result as a checkpoint would keep it."""
    with suppress(Exception):
        if json.loads(text) != result:
            kind, data = _serializer().dumps_typed(result)
            return json.dumps([kind, base64.b64encode(data).decode(), type(result) is tuple])
    return None


def restored(text: "str | None", typed: "str | None") -> Any:
    with suppress(KeyError):  # outside LangGraph
        if typed:
            kind, data, is_tuple = json.loads(typed)
            value = _serializer().loads_typed((kind, base64.b64decode(data)))
            return tuple(value) if is_tuple else value
    return json.loads(text or "null")


def contradiction(arguments: dict[str, Any], question: Any, answers: Any) -> "str | None":
    """The argument that a person was shown another value for, unless they answered with this one."""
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
