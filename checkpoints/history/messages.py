"""Recognises chat messages in states and writes, and reads their parts."""

from collections.abc import Sequence

from checkpoints.history.storage.forms import message
from checkpoints.history.values import Value, fields_of, form_of, is_message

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
            return message(_ROLES[role], {key: part for key, part in item.items() if key != "role"})
    if loosely and type(item) is str:
        return message("human", {"content": item})
    if loosely and type(item) is list and len(item) == 2 and type(item[0]) is str and item[0] in _ROLES:
        return message(_ROLES[item[0]], {"content": item[1]})
    return None


def messages_in(channel: str, value: Value) -> list[Value] | None:
    """Returns the messages in a value that is one message or a list of nothing else. Otherwise returns None."""
    loosely = channel == "messages"
    if single := as_message(value, loosely=loosely):
        return [single]
    if type(value) is not list or not value:
        return None
    found = [as_message(item, loosely=loosely) for item in value]
    return found if all(found) else None


def text_of(item: Value) -> str:
    content = item["content"]
    if type(content) is not list:
        return content if type(content) is str else ""
    parts = (block.get("text") if type(block) is dict else block for block in content)
    return "\n".join(part for part in parts if type(part) is str)


def calls_of(item: Value) -> Sequence[Value]:
    calls: Sequence[Value] = item.get("tool_calls", ())
    return calls


def tokens_of(item: Value) -> int:
    total = (fields_of(item.get("usage_metadata")) or {}).get("total_tokens")
    return total if type(total) is int else 0
