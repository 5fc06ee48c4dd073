"""Converts the agent's objects to plain data, to compare what a task gave with what the thread recorded."""

import dataclasses
import datetime as dt
import enum
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Send
from pydantic import BaseModel

from .recording import COUNTDOWNS

Path = tuple[Any, ...]
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_EXTRAS = ("additional_kwargs", "response_metadata", "usage_metadata", "invalid_tool_calls", "artifact", "tool_call_id")


def plain(value: Any, *, exact: bool = False, without: Collection[str] = ()) -> Any:
    """Returns JSON for the value. Only with `exact` does it keep classes, call ids and what providers add."""

    def convert(part: Any) -> Any:
        if isinstance(part, enum.Enum):
            return convert(part.value)
        if part is None or isinstance(part, str | int | float):
            return part
        if isinstance(part, BaseMessage):
            return convert(_message(part, exact))
        if isinstance(part, Mapping):
            return {str(key): convert(item) for key, item in part.items() if key not in (*COUNTDOWNS, *without)}
        if isinstance(part, list | tuple):
            return [convert(item) for item in part]
        if isinstance(part, set | frozenset):
            return sorted(map(convert, part), key=repr)
        if isinstance(part, Send):
            return {"node": part.node, "arg": convert(part.arg)}
        if isinstance(part, type):
            return part.model_json_schema() if issubclass(part, BaseModel) else part.__name__
        if isinstance(part, BaseModel) or dataclasses.is_dataclass(part):
            fields = dict(part) if isinstance(part, BaseModel) else _fields(part)
            return convert({**fields, "$class": type(part).__name__} if exact else fields)
        return part.isoformat() if isinstance(part, dt.date | dt.time) else without_addresses(str(part))

    return convert(value)


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _message(message: Any, exact: bool) -> dict[str, Any]:
    parts = ("name", "args", "id") if exact else ("name", "args")
    found = {
        "name": message.name,
        "tool_calls": [{part: call[part] for part in parts} for call in getattr(message, "tool_calls", ())],
        "status": getattr(message, "status", None) == "error" and "error",
        **{name: getattr(message, name, None) for name in (_EXTRAS if exact else ())},
    }
    role = getattr(message, "role", None) or message.type.replace("AIMessageChunk", "ai")
    return {"role": role, "content": message.content, **{name: part for name, part in found.items() if part}}


def branches(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields plain data and every part of it, each with its path."""
    yield path, value
    for key, part in value.items() if type(value) is dict else enumerate(value) if type(value) is list else ():
        yield from branches(part, (*path, key))


def leaves(value: Any) -> dict[Path, Any]:
    return {path: part for path, part in branches(value) if type(part) not in (dict, list) or not part}


def equal(left: Any, right: Any) -> bool:
    """Compares two leaves. It tells 1 from True, and takes NaN to equal NaN."""
    return type(left) is type(right) and (left == right or (left != left and right != right))
