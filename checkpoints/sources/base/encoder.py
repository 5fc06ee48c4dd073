"""Packs a source's JSON as msgpack, as LangGraph's serializer would have packed the objects that it stands for."""

from collections.abc import Callable
from typing import Any

from msgspec import msgpack

from checkpoints.history.storage.decoder import MAX_DEPTH

Recogniser = Callable[[dict[str, Any]], Any]
"""Is given each dict, with its parts converted already, and returns it or what takes its place."""

_ONE_ARGUMENT, _ARGUMENTS, _MODEL = 0, 1, 5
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


def from_agent_server(item: dict[str, Any]) -> Any:
    """Recognises a message in an Agent Server's JSON. Every other object has lost its class there."""
    kind = item.get("type")
    if type(kind) is not str or not {"content", "additional_kwargs"} <= item.keys():
        return item
    name = _MESSAGE_CLASSES.get(kind, kind)
    return message(name, item) if name.removesuffix("Chunk") in _ROLES else item
