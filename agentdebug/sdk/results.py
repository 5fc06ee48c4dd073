"""Stores a call's result, and restores it for a repeat of the call. A result comes back whole, or not at all."""

import ast
import base64
import importlib
import json
from contextlib import suppress
from typing import Any

from .errors import Held
from .tables import Operation
from .values import as_json, is_plain, loses_content

_LITERAL, _LOST = "literal", "lost"
ERASED = json.dumps([_LOST, "erased", False])


def _serializer() -> Any:
    return importlib.import_module("langgraph.checkpoint.serde.jsonplus").JsonPlusSerializer()


def stored(result: Any) -> "tuple[str, str | None]":
    """Returns a result as JSON, and a second form for a result that JSON does not hold whole.

    The second form keeps the result's types, or else says that they are lost. It is None for plain JSON.
    """
    text = as_json(result, sort_keys=False)
    if is_plain(result) and not loses_content(text):
        return text, None
    with suppress(Exception):
        if _is_whole(typed := json.dumps([_LITERAL, repr(result), False]), result):
            return text, typed
    with suppress(Exception):
        if not loses_content(text):  # the serializer would store a secret in clear
            kind, data = _serializer().dumps_typed(result)
            typed = json.dumps([kind, base64.b64encode(data).decode(), type(result) is tuple, type(result).__name__])
            if _is_whole(typed, result):
                return text, typed
    return text, json.dumps([_LOST, type(result).__name__, False])


def _is_whole(typed: str, result: Any) -> bool:
    back = _from_typed(typed)
    return type(back) is type(result) and bool(back == result)


def _from_typed(typed: str) -> Any:
    kind, data, is_tuple, *names = json.loads(typed)
    if kind == _LITERAL:
        return ast.literal_eval(data)
    if kind == _LOST:
        raise ValueError(kind)
    value = _serializer().loads_typed((kind, base64.b64decode(data)))
    value = tuple(value) if is_tuple else value
    if names and names != [type(value).__name__]:  # LangGraph gives a plain value for a class that it cannot load
        raise ValueError(names)
    return value


def restored(operation: Operation) -> Any:
    """Returns the result of a confirmed operation. Raises `Held` if it was erased, or could not be stored whole."""
    if operation.typed_result == ERASED:
        text = f"{operation.tool} has happened as {operation.id}, and its result was erased with its thread."
        raise Held(f"{text} Repair this thread with a result.", operation.id)
    with suppress(Exception):
        if operation.typed_result:
            return _from_typed(operation.typed_result)
        if operation.settled_by or not loses_content(operation.result or ""):
            return json.loads(operation.result or "null")
    raise Held(
        f"{operation.tool} has happened as {operation.id}, but its result could not be stored whole. Repair the"
        " thread with that result, and have the function return JSON, a dataclass or a pydantic model.",
        operation.id,
    )
