"""Recognises chat messages in states and writes, and reads their parts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from checkpoints.history.storage.forms import message
from checkpoints.history.values import Value, children, form_of, is_message, leaves, mapping, name_in

_ROLES = {
    "user": "human",
    "human": "human",
    "assistant": "ai",
    "ai": "ai",
    "system": "system",
    "developer": "system",
    "tool": "tool",
}


def as_message(item: Value, *, loosely: bool = True) -> Value | None:
    """Returns the item as a `$message` form, or None if it is no message.

    A graph's input may spell a message as a dict. With `loosely`, a string or a [role, text] pair counts too.
    """
    if is_message(item):
        return item
    if type(item) is dict and not form_of(item) and "content" in item:
        role = item.get("role", item.get("type"))
        if type(role) is str and role in _ROLES:
            fields = {key: part for key, part in item.items() if key != "role"}
            if type(calls := fields.get("tool_calls")) is list:
                fields["tool_calls"] = list(map(_as_call, calls))
            return message(_ROLES[role], fields)
    if loosely and type(item) is str:
        return message("human", {"content": item})
    if loosely and type(item) is list and len(item) == 2 and type(item[0]) is str and item[0] in _ROLES:
        return message(_ROLES[item[0]], {"content": item[1]})
    return None


def _as_call(call: Value) -> Value:
    """Returns a tool call as LangChain spells it. OpenAI's own client nests it, and has the arguments as JSON."""
    if type(call) is not dict or type(function := call.get("function")) is not dict:
        return call
    arguments = function.get("arguments")
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments or "{}", object_pairs_hook=mapping, parse_constant=str)
    return {"id": call.get("id"), "name": function.get("name"), "args": arguments}


def messages_in(channel: str, value: Value) -> list[Value] | None:
    """Returns the messages in a value that is one message or a list of nothing else. Otherwise returns None."""
    loosely = channel == "messages"
    if single := as_message(value, loosely=loosely):
        return [single]
    if type(value) is not list or not value:
        return None
    found = [as_message(item, loosely=loosely) for item in value]
    return found if all(found) else None


def messages_within(channel: str, value: Value, depth: int = 3) -> list[Value]:
    """Returns the messages in a value, also where they are wrapped up to `depth` times, as in `Overwrite([...])`."""
    first = value[0] if type(value) is list and value else value
    if as_message(first, loosely=channel == "messages") and (found := messages_in(channel, value)):
        return found
    if not depth or type(first) not in (dict, list):
        return []
    parts = (part for _, part in children(value) or () if type(part) in (dict, list))
    return [found for part in parts for found in messages_within("", part, depth - 1)]


def text_of(item: Value) -> str:
    content = item["content"]
    if type(content) is not list:
        return content if type(content) is str else ""
    parts = (block.get("text") if type(block) is dict else block for block in content)
    return "\n".join(part for part in parts if type(part) is str)


def calls_of(item: Value) -> Sequence[Value]:
    calls: Sequence[Value] = item.get("tool_calls", ())
    return calls


def leaves_of(arguments: Value) -> Iterator[tuple[str, Value]]:
    """Yields each plain value in a call's arguments, with the nearest name that it stands under."""
    return ((name_in(path), value) for path, value in leaves(arguments))
