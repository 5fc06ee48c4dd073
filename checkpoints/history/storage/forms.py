"""Turns the constructor calls that LangGraph stores into plain forms, without calling anything."""

import base64
import datetime as dt
import uuid
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from checkpoints.history.values import Value, canonical, form_of, mapping, opaque

_ROLES = {
    "AIMessage": "ai",
    "HumanMessage": "human",
    "SystemMessage": "system",
    "ToolMessage": "tool",
    "FunctionMessage": "function",
    "ChatMessage": "chat",
    "RemoveMessage": "remove",
}
# The Redis saver stores an object's `__dict__`, and these have none.
_KEPT_IN_C = ("collections", "datetime", "decimal", "fractions", "pathlib", "re")
_MESSAGE_EXTRAS = (
    "name",
    "tool_call_id",
    "role",
    "invalid_tool_calls",
    "artifact",
    "usage_metadata",
    "additional_kwargs",
    "response_metadata",
)


def bytes_form(data: bytes) -> Value:
    return {"$bytes": base64.b64encode(data).decode()}


def message(role: str, fields: dict[str, Value]) -> Value:
    """Returns the `$message` form for a role and the fields of a LangChain message."""
    form = {"$message": role, "id": fields.get("id"), "content": fields.get("content", "")}
    if type(calls := fields.get("tool_calls")) is list and calls:
        form["tool_calls"] = [
            {"id": call.get("id"), "name": call.get("name"), "args": call.get("args")}
            for call in calls
            if type(call) is dict
        ]
    if fields.get("status") == "error":
        form["status"] = "error"
    for key in _MESSAGE_EXTRAS:
        if extra := fields.get(key):
            form[key] = extra
    return form


def from_fields(module: str, name: str, fields: Value) -> Value:
    """Returns the form of an object that was stored as its named fields."""
    if type(fields) is dict and not form_of(fields):
        role = _ROLES.get(name.removesuffix("Chunk"))
        if role and module.startswith(("langchain_core.messages", "langchain.schema")):
            return message(role, fields)
        if {"content", "additional_kwargs"} <= fields.keys() and fields.get("type") in _ROLES.values():
            return {**message(fields["type"], fields), "class": f"{module}.{name}"}
        if not fields and module.partition(".")[0] in _KEPT_IN_C:
            return opaque("lost", f"The saver stored that it was a {name}, but not its value.")
        if (module, name) == ("datetime", "time"):
            return _time(fields)
    return {"$object": name, "fields": fields, "module": module}


def from_argument(module: str, name: str, argument: Value) -> Value:
    """Returns the form of an object that was stored as one argument. An unknown class is taken for an enum."""
    if name.startswith("Secret") or (module.startswith("pydantic") and "Secret" in name):
        return {"$secret": argument}
    if _builder(module, name):
        return from_arguments(module, name, [argument])
    return {"$enum": name, "value": argument, "module": module}


def from_arguments(module: str, name: str, arguments: list[Value]) -> Value:
    """Returns the form of an object that was stored as its positional arguments."""
    if build := _builder(module, name):
        try:
            return build(*arguments)
        except (TypeError, ValueError, AttributeError, OverflowError, LookupError):
            pass
    if name == "Send" and len(arguments) >= 2:
        return from_fields(module, name, {"node": arguments[0], "arg": arguments[1]})
    return from_fields(module, name, {"args": arguments})


def _builder(module: str, name: str) -> Callable[..., Value] | None:
    package = module.partition(".")[0]
    return _BUILDERS.get((package, name)) or _BUILDERS.get((package, "*"))


def _set(items: list[Value] | None = None) -> Value:
    return {"$set": sorted(items or [], key=canonical)}


def _text(tag: str) -> Callable[..., Value]:
    return lambda text, *_: {tag: text + ""}


def _time(fields: dict[str, Value]) -> Value:
    try:
        zone = fields.get("tzinfo") or {}
        offset = dt.timezone(dt.timedelta(seconds=zone["$timezone"])) if "$timezone" in zone else None
        parts = [fields.get(part, 0) for part in ("hour", "minute", "second", "microsecond")]
        return {"$time": dt.time(parts[0], parts[1], parts[2], parts[3], offset).isoformat()}
    except (TypeError, ValueError, OverflowError):
        return {"$object": "time", "fields": fields, "module": "datetime"}


def _bytes(data: Any) -> Value:
    if not isinstance(data, str | list):
        raise TypeError
    return bytes_form(bytes.fromhex(data) if isinstance(data, str) else bytes(data))


# LangGraph.js names no module.
_BUILDERS: dict[tuple[str, str], Callable[..., Value]] = {
    ("builtins", "int"): lambda digits: int(digits + ""),
    ("builtins", "set"): _set,
    ("builtins", "frozenset"): _set,
    ("builtins", "bytes"): _bytes,
    ("builtins", "bytearray"): _bytes,
    ("collections", "deque"): lambda items, *_: list(items),
    ("datetime", "datetime"): _text("$datetime"),
    ("datetime", "date"): lambda *parts: {"$date": dt.date(*parts).isoformat()},
    ("datetime", "timedelta"): lambda *parts: {"$timedelta": dt.timedelta(*parts).total_seconds()},
    ("datetime", "timezone"): lambda offset, *_: {"$timezone": offset["$timedelta"]},
    ("decimal", "Decimal"): _text("$decimal"),
    ("ipaddress", "*"): _text("$ip"),
    ("pathlib", "WindowsPath"): lambda *parts: {"$path": str(PureWindowsPath(*parts))},
    ("pathlib", "*"): lambda *parts: {"$path": str(PurePosixPath(*parts))},
    ("re", "compile"): _text("$regex"),
    ("uuid", "UUID"): lambda digits: {"$uuid": str(uuid.UUID(digits))},
    ("zoneinfo", "ZoneInfo"): _text("$zoneinfo"),
    ("", "Set"): _set,
    ("", "Map"): lambda pairs: {"$map": [[key, value] for key, value in pairs]},
    ("", "RegExp"): _text("$regex"),
    ("", "Error"): _text("$error"),
    ("", "Uint8Array"): _bytes,
}


def from_envelope(envelope: dict[str, Value]) -> Value:
    """Returns the form of a JSON object with an `lc` key, whose parts are already plain values."""
    kind, path = envelope.get("type"), envelope.get("id")
    if kind == "undefined":
        return None
    if kind == "delta_snapshot":
        return {"$snapshot": envelope.get("value")}
    if kind == "unreadable":
        return opaque(str(envelope.get("kind")), str(envelope.get("reason")))
    if kind != "constructor" or type(path) is not list or not path:
        return mapping(list(envelope.items()))
    module, name = ".".join(map(str, path[:-1])), str(path[-1])
    arguments, fields = envelope.get("args"), envelope.get("kwargs")
    if type(arguments) is not list or (not arguments and not _builder(module, name)):
        return from_fields(module, name, fields or {})
    if len(arguments) == 1:
        return from_argument(module, name, arguments[0])
    return from_arguments(module, name, arguments)
