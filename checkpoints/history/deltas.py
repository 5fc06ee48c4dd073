"""Rebuilds a DeltaChannel from its writes. The reducer is not stored, so this is a guess."""

from collections.abc import Iterable

from checkpoints.history.messages import messages_in
from checkpoints.history.paths import MISSING
from checkpoints.history.values import Value, fields_of, form_of, is_message, mapping


def unwrap(value: Value) -> Value:
    return value["$snapshot"] if form_of(value) == "$snapshot" else value


def overwritten(write: Value) -> Value:
    """What an `Overwrite` holds, or MISSING for an ordinary write."""
    fields = fields_of(write) or {}
    if (form_of(write) == "$object" and write["$object"] == "Overwrite") or fields.get("type") == "__overwrite__":
        return fields.get("value")
    return fields["__overwrite__"] if fields.keys() == {"__overwrite__"} else MISSING


def fold(channel: str, value: Value, writes: Iterable[Value]) -> Value:
    """`value` (MISSING at first) after these writes. It is not changed in place."""
    for write in writes:
        if (replacement := overwritten(write)) is not MISSING:
            value = replacement
        elif form_of(value) == "$opaque" or form_of(write) == "$opaque":
            value = value if form_of(value) == "$opaque" else write
        elif messages := messages_in(channel, write):
            value = _merge_messages(value if type(value) is list else [], messages)
        elif form_of(write) in (None, "$map") and type(value) is not list and fields_of(write) is not None:
            merged = {**(fields_of(value) or {}), **(fields_of(write) or {})}
            value = mapping([(key, part) for key, part in merged.items() if part is not None])
        else:
            value = [*(value if type(value) is list else []), *(write if type(write) is list else [write])]
    return value


def _merge_messages(current: list[Value], updates: list[Value]) -> list[Value]:
    merged = list(current)
    for update in updates:
        key = update["id"]
        found = [n for n, old in enumerate(merged) if key is not None and is_message(old) and old["id"] == key]
        if update["$message"] == "remove":
            merged = [] if key == "__remove_all__" else [old for n, old in enumerate(merged) if n not in found]
        elif found:
            merged[found[0]] = update
        else:
            merged.append(update)
    return merged
