"""Reads the JSON that LangGraph's Redis saver stores, in which markers and constructor envelopes stand for objects."""

import base64
import binascii
import json
from typing import Any

from checkpoints.history.storage import forms
from checkpoints.history.values import Value, mapping

REDIS = "redis"
"""The type of a blob that holds such JSON. The saver calls it `json`, as LangGraph.js does another format."""

_MOVED = {"langchain.schema.document": "langchain_core.documents.base"}


def recognised(item: dict[str, Value]) -> Value:
    """Returns the form of a JSON object whose parts are plain values already."""
    match item:
        case {"__bytes__": str()} if type(data := _with_bytes(item)) is bytes:
            return forms.bytes_form(data)
        case {"__interrupt__": True, "value": _}:
            fields = mapping([pair for pair in item.items() if pair[0] != "__interrupt__"])
            return forms.from_fields("langgraph.types", "Interrupt", fields)
        case {"__send__": True, "node": node, "arg": argument} if len(item) == 3:
            return forms.from_fields("langgraph.types", "Send", {"node": node, "arg": argument})
        case {"__delta_snapshot__": True, "value": value} if len(item) == 2:
            return {"$snapshot": value}
        case {"lc": 1 | 2, "type": "constructor", "id": ["builtins", "set"], "kwargs": {"__set_items__": list(items)}}:
            return forms.from_argument("builtins", "set", items)
        case {"lc": 1 | 2, "type": "constructor", "id": [*path, str(name)]} if path:
            module = ".".join(map(str, path))
            return forms.from_envelope({**item, "id": [_MOVED.get(module, module), name]})
    return mapping(list(item.items()))


def parsed(data: bytes) -> Any:
    """Parses the JSON, with real bytes where the saver wrote their marker. `dumped` is the reverse."""
    return json.loads(data, object_hook=_with_bytes)


def dumped(value: Any) -> bytes:
    return json.dumps(value, default=lambda data: {"__bytes__": base64.b64encode(data).decode()}).encode()


def _with_bytes(item: dict[str, Any]) -> Any:
    if len(item) == 1 and type(text := item.get("__bytes__")) is str:
        try:
            return base64.b64decode(text)
        except (binascii.Error, ValueError):
            pass
    return item
