"""Packs a source's JSON as msgpack, as LangGraph's serializer would have packed the objects that it stands for."""

import base64
import binascii
from collections.abc import Callable
from typing import Any

from msgspec import msgpack

from checkpoints.history.storage.decoder import MAX_DEPTH

Recogniser = Callable[[dict[str, Any]], Any]
"""Is given each dict, with its parts converted already, and returns it or what takes its place."""

_ONE_ARGUMENT, _ARGUMENTS, _FIELDS, _METHOD, _MODEL, _SNAPSHOT = 0, 1, 2, 3, 5, 7
_MESSAGE_CLASSES = {
    "ai": "AIMessage",
    "human": "HumanMessage",
    "system": "SystemMessage",
    "tool": "ToolMessage",
    "function": "FunctionMessage",
    "chat": "ChatMessage",
    "remove": "RemoveMessage",
}
_ROLES = {name: role for role, name in _MESSAGE_CLASSES.items()}
_MOVED = {"langchain.schema.document": "langchain_core.documents.base"}


def pack(value: Any) -> bytes:
    return msgpack.encode(value)


def converted(value: Any, recognise: Recogniser, depth: int = 0) -> Any:
    """Returns the JSON value ready to `pack`, with each dict replaced by what `recognise` makes of it.

    What is nested too deeply is cut off, a little below the level at which the decoder reports that.
    """
    kind = type(value)
    if kind is str:
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if kind is int and not -(2**63) <= value < 2**64:
        return _extension(_ONE_ARGUMENT, "builtins", "int", str(value))
    if kind is not dict and kind is not list:
        return value
    if depth > MAX_DEPTH + 2:
        return []
    if kind is list:
        return [converted(part, recognise, depth + 1) for part in value]
    return recognise({converted(key, recognise): converted(part, recognise, depth + 1) for key, part in value.items()})


def _extension(code: int, *parts: Any) -> msgpack.Ext:
    return msgpack.Ext(code, pack(parts))


def message(name: str, fields: dict[str, Any]) -> msgpack.Ext:
    role = _ROLES[name.removesuffix("Chunk")]
    module = f"langchain_core.messages.{'modifier' if role == 'remove' else role}"
    return _extension(_MODEL, module, name, fields, "model_validate_json")


def send(node: Any, argument: Any) -> msgpack.Ext:
    return _extension(_ARGUMENTS, "langgraph.types", "Send", [node, argument])


def interrupt(fields: dict[str, Any]) -> msgpack.Ext:
    return _extension(_FIELDS, "langgraph.types", "Interrupt", fields)


def set_of(items: Any) -> msgpack.Ext:
    return _extension(_ONE_ARGUMENT, "builtins", "set", items)


def from_agent_server(item: dict[str, Any]) -> Any:
    """Recognises a message in an Agent Server's JSON. Every other object has lost its class there."""
    kind = item.get("type")
    if type(kind) is not str or not {"content", "additional_kwargs"} <= item.keys():
        return item
    name = _MESSAGE_CLASSES.get(kind, kind)
    return message(name, item) if name.removesuffix("Chunk") in _ROLES else item


def from_redis(item: dict[str, Any]) -> Any:
    """Recognises the markers and constructor envelopes that the Redis saver writes for objects."""
    match item:
        case {"__bytes__": str(text)} if len(item) == 1:
            try:
                return base64.b64decode(text)
            except (binascii.Error, ValueError):
                return item
        case {"__interrupt__": True, "value": _}:
            return interrupt({key: part for key, part in item.items() if key != "__interrupt__"})
        case {"__send__": True, "node": node, "arg": argument} if len(item) == 3:
            return send(node, argument)
        case {"__delta_snapshot__": True, "value": value} if len(item) == 2:
            return msgpack.Ext(_SNAPSHOT, pack(value))
        case {"lc": 1 | 2, "type": "constructor", "id": [*path, str(name)]} if path:
            return _constructed(".".join(map(str, path)), name, item)
    return item


def _constructed(module: str, name: str, envelope: dict[str, Any]) -> Any:
    arguments, fields, method = envelope.get("args"), envelope.get("kwargs") or {}, envelope.get("method")
    if type(fields) is not dict:
        return envelope
    if name.removesuffix("Chunk") in _ROLES and module.startswith(("langchain.schema", "langchain_core.messages")):
        return message(name, fields)
    if "__set_items__" in fields:
        return set_of(fields["__set_items__"])
    if type(arguments) is not list or not arguments:
        return _extension(_FIELDS, _MOVED.get(module, module), name, fields)
    if len(arguments) > 1:
        return _extension(_ARGUMENTS, module, name, arguments)
    if type(method) is str:
        return _extension(_METHOD, module, name, arguments[0], method)
    return _extension(_ONE_ARGUMENT, module, name, arguments[0])
