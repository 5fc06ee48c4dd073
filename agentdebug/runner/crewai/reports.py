"""Puts into the protocol's forms what a fork asks for and what it notices."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..protocol.crewai_rows import parsed
from ..protocol.results import Finding, FindingKind
from ..protocol.rows import JsonObject, Packed, packed

_ASPECTS = {
    "model": "the model",
    "system": "the system prompt",
    "tools": "the tool list",
    "parameters": "the model's parameters",
    "messages": "the prompt",
}
_CLASSES = {"system": "SystemMessage", "assistant": "AIMessage", "tool": "ToolMessage"}
_NAMED = 4


def content(parts: Mapping[str, Any]) -> Packed:
    return packed(("json", json.dumps(parts, default=str).encode()))


def conversation(request: JsonObject) -> list[JsonObject]:
    """Returns a request's messages in the form that a page shows as a conversation."""
    system = [{"role": "system", "content": text} for text in request["system"]]
    return [message(item.get("role", ""), item) for item in (*system, *request["messages"])]


def message(role: str, parts: JsonObject) -> JsonObject:
    fields = {"content": parts.get("content") or "", **({"name": parts["name"]} if "name" in parts else {})}
    if calls := parts.get("tool_calls"):
        fields["tool_calls"] = [{"name": call["name"], "args": parsed(call["args"]), "id": None} for call in calls]
    name = _CLASSES.get(role, "HumanMessage")
    return {"lc": 1, "type": "constructor", "id": ["langchain_core", "messages", name], "kwargs": fields}


def finding(kind: FindingKind, step: "int | None", cause: str, text: str = "") -> Finding:
    return {"kind": kind, "step": step, "cause": cause, "text": text or f"{cause[:1].upper()}{cause[1:]}."}


def listed(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(f"`{name}`" for name in names[:_NAMED]) + (" and more" if len(names) > _NAMED else "")


def changed_request(node: str, was: JsonObject, now: JsonObject) -> Finding:
    aspects = [words for aspect, words in _ASPECTS.items() if was[aspect] != now[aspect]]
    cause = f"{' and '.join(aspects)} changed in `{node}`"
    return {**finding("request", None, cause), "content": content({"was": was, "now": now})}


def changed_code(name: str, places: list[str], *, has_run: bool) -> Finding:
    text = f"The code of `{name}` has changed ({listed(places)})"
    text += "." if has_run else ", and it cannot run to its end in the sandbox."
    found = finding("changed" if has_run else "unverified", None, f"the code of `{name}` changed", text)
    return {**found, "name": f"`{name}`"}
