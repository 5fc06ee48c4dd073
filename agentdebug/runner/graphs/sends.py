"""Carries an edit of the state into the tasks that are due by `Send`, each of which holds a copy of its input."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from langgraph.types import Send

from ..errors import Refusal

SENDS = "__pregel_tasks"


def with_edits(old: Mapping[str, Any], new: Mapping[str, Any], *, rerouted: bool) -> dict[str, Any]:
    """Returns the channel of the Sends if the `new` values change it, and otherwise nothing.

    A Send follows where it holds a tool call, a key of the state or an item of a list exactly as the state had it.
    """
    sends = old.get(SENDS) or []
    if not isinstance(sends, list) or not all(isinstance(send, Send) for send in sends):
        return {}
    pairs = [pair for key in new if key in old for pair in _changed_items(old[key], new[key])]
    before, after = (_calls([values[key] for key in new if key in values]) for values in (old, new))

    def edited(value: Any, depth: int) -> Any:
        if _is_call(value) and value["id"] in before and before[value["id"]] != after.get(value["id"]):
            if value["id"] not in after and not rerouted:
                raise Refusal(
                    f"The edit removes a call of {value['name']} that is already due, so the call would still be made."
                    " Route again as the node that made the call."
                )
            return {**value, **after.get(value["id"], {})}
        if (item := next((now for was, now in pairs if _equal(value, was)), None)) is not None:
            return item
        if not depth or type(value) not in (dict, list):
            return value
        if isinstance(value, list):
            return [edited(part, depth - 1) for part in value]
        copied = {key for key in value.keys() & new.keys() & old.keys() if _equal(value[key], old[key])}
        return {key: new[key] if key in copied else edited(part, depth - 1) for key, part in value.items()}

    updated = [copy.copy(send) for send in sends]
    for send in updated:
        send.arg = edited(send.arg, 3)
    return {} if all(_equal(a.arg, b.arg) for a, b in zip(sends, updated, strict=True)) else {SENDS: updated}


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and {"id", "name", "args"} <= value.keys() and isinstance(value["id"], str)


def _calls(values: list[Any]) -> dict[str, Any]:
    """Returns the tool calls of the messages among these values, by id. Where an id repeats, the latest call counts."""
    messages = (item for value in values for item in (value if isinstance(value, list) else [value]))
    calls = (call for message in messages for call in getattr(message, "tool_calls", None) or ())
    return {call["id"]: call for call in calls if _is_call(call)}


def _changed_items(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each item of a list that was changed, before and after. An item that stands twice is ambiguous."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for was, now in zip(old, new, strict=True):
            is_telling = not isinstance(was, int | float | None) and not _equal(was, now)
            if is_telling and sum(_equal(was, item) for item in old) == 1:
                yield was, now


def _equal(left: Any, right: Any) -> bool:
    try:
        return left is right or (type(left) is type(right) and bool(left == right))
    except Exception:  # an array, say
        return False
