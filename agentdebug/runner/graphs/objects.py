"""Applies edits to live objects, so that what an edit does not name keeps its type."""

import base64
import copy
import dataclasses
import datetime as dt
import decimal
import enum
import ipaddress
import pathlib
import re
import sys
import uuid
import zoneinfo
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core import messages
from pydantic import BaseModel, SecretStr

from ..errors import Refusal
from ..protocol.rows import Edit
from .redis_format import is_envelope

_SCALARS: dict[str, Callable[[Any], Any]] = {
    "$bytes": base64.b64decode,
    "$date": dt.date.fromisoformat,
    "$datetime": lambda text: dt.datetime.fromisoformat(text.replace("Z", "+00:00")),
    "$decimal": decimal.Decimal,
    "$float": float,
    "$ip": ipaddress.ip_address,
    "$map": lambda pairs: {_hashable(revive(key)): revive(value) for key, value in pairs},
    "$path": pathlib.Path,
    "$regex": re.compile,
    "$secret": SecretStr,
    "$set": lambda items: {_hashable(revive(item)) for item in items},
    "$time": dt.time.fromisoformat,
    "$timedelta": lambda seconds: dt.timedelta(seconds=seconds),
    "$timezone": lambda seconds: dt.timezone(dt.timedelta(seconds=seconds)),
    "$uuid": uuid.UUID,
    "$zoneinfo": zoneinfo.ZoneInfo,
}
_MESSAGES: dict[str, Any] = {
    "ai": messages.AIMessage,
    "human": messages.HumanMessage,
    "system": messages.SystemMessage,
    "tool": messages.ToolMessage,
    "chat": messages.ChatMessage,
    "function": messages.FunctionMessage,
}


def revive(value: Any, like: Any = None) -> Any:
    """Returns the object that a plain value stands for. `like` is what it replaces, which may tell its class."""
    if isinstance(value, list):
        return [revive(item) for item in value]
    if not isinstance(value, dict):
        return type(like)(value) if isinstance(like, enum.Enum | SecretStr) and value is not None else value
    form = next((key for key in value if key.startswith("$")), None)
    if form is None:
        return {key: revive(part) for key, part in value.items()}
    if form in _SCALARS:
        return _SCALARS[form](value[form])
    if form == "$message" and value[form] in _MESSAGES:
        fields = {key: revive(part) for key, part in value.items() if key not in (form, "class")}
        return _MESSAGES[value[form]](**{"content": "", **fields, "id": fields.get("id") or str(uuid.uuid4())})
    if form == "$enum":
        return _class(value[form], value.get("module"), like)(revive(value["value"]))
    if form == "$object":
        return _class(value[form], value.get("module"), like)(**revive(value["fields"]))
    raise Refusal(f"A {form} value cannot be written. Give a plain JSON value in its place.")


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _class(name: str, module: str | None, like: Any) -> Any:
    """Finds a data class among those that the graph has already loaded. An edit imports and calls nothing else."""
    if type(like).__name__ == name and module in (None, type(like).__module__):
        return type(like)
    modules = [sys.modules.get(module)] if module else list(sys.modules.values())
    found = {
        kind
        for loaded in modules
        if isinstance(kind := getattr(loaded, "__dict__", {}).get(name), type)
        and (issubclass(kind, BaseModel | enum.Enum) or dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))
    }
    if len(found) != 1:
        raise Refusal(f'The graph has {"several classes" if found else "no class"} named {name}. Give its "module".')
    return found.pop()


def edited(target: Any, path: list[Any], edit: Edit) -> Any:
    """Returns a copy of `target` with one change made at `path`."""
    if not path:
        return revive(edit["new"], target)
    key, last = path[0], len(path) == 1
    adding, removing = last and edit["kind"] == "added", last and edit["kind"] == "removed"
    if is_envelope(target):  # it is shown as its object, so the path names a field
        return {**target, "kwargs": edited(target["kwargs"], path, edit)}
    if isinstance(target, Mapping):
        parts = copy.copy(target) if isinstance(target, dict) else dict(target)
        if removing:
            del parts[key]
        else:
            parts[key] = edited(None if adding else parts[key], path[1:], edit)
        return parts
    if isinstance(target, list | tuple | deque) and isinstance(key, int):
        items = list(target)
        if removing:
            del items[key]
        elif adding:
            items.insert(key, revive(edit["new"]))
        else:
            items[key] = edited(items[key], path[1:], edit)
        return items if isinstance(target, list) else type(target)(items)
    if removing:
        return _with_field(target, key, _default(target, key))
    return _with_field(target, key, edited(getattr(target, key, None), path[1:], edit))


def _default(target: Any, key: str) -> Any:
    field = getattr(type(target), "model_fields", {}).get(key)
    if field is None or field.is_required():
        raise Refusal(f"A {type(target).__name__} cannot do without {key!r}. Set it to a value instead.")
    return field.get_default(call_default_factory=True)


def _with_field(target: Any, key: str, value: Any) -> Any:
    if not hasattr(target, key):
        raise Refusal(f"A {type(target).__name__} has no field {key!r}.")
    if isinstance(target, BaseModel):
        return type(target).model_validate({**dict(target), key: value}, **_BY_NAME)
    if hasattr(target, "_replace"):
        return target._replace(**{key: value})
    changed = copy.copy(target)
    object.__setattr__(changed, key, value)
    return changed


_BY_NAME: dict[str, Any] = {"by_name": True} if "by_name" in BaseModel.model_validate.__code__.co_varnames else {}
