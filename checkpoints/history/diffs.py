"""Finds the differences between two plain values, and applies such differences to a value."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Literal

from msgspec import Struct

from checkpoints.history.paths import format_path
from checkpoints.history.values import Path, Value, canonical, fields_of, form_of, same, with_fields

# Aligning is quadratic at worst; longer stretches of changed items are compared by position.
_MAX_ALIGNED_ITEMS = 2_000


class Change(Struct, frozen=True):
    """One difference at one path. Changes apply in order, so a list index counts the changes before it."""

    kind: Literal["added", "removed", "changed"]
    path: Path
    old: Value = None
    new: Value = None

    def as_json(self) -> dict[str, Value]:
        entry = {"kind": self.kind, "path": format_path(self.path)}
        if self.kind != "added":
            entry["old"] = self.old
        if self.kind != "removed":
            entry["new"] = self.new
        return entry


def diff(old: Value, new: Value, path: Path = ()) -> Iterator[Change]:
    """Yields the changes that turn `old` into `new`."""
    if type(old) is list and type(new) is list:
        yield from diff_items(old, new, path)
        return
    before, after = fields_of(old), fields_of(new)
    if before is None or after is None or _kind(old) != _kind(new):
        if not same(old, new):
            yield Change("changed", path, old, new)
        return
    for key, part in before.items():
        if key not in after:
            yield Change("removed", (*path, key), old=part)
        elif not same(part, after[key]):
            yield from diff(part, after[key], (*path, key))
    for key, part in after.items():
        if key not in before:
            yield Change("added", (*path, key), new=part)


def diff_items(old: list[Value], new: list[Value], path: Path, offset: int = 0) -> Iterator[Change]:
    """Yields the changes between two lists.

    Items with an id are matched by it, and the others by content. The lists may be slices of longer ones, and `offset`
    is then the index of their first item.
    """
    start, old_end, new_end = 0, len(old), len(new)
    while start < min(old_end, new_end) and same(old[start], new[start]):
        start += 1
    while start < min(old_end, new_end) and same(old[old_end - 1], new[new_end - 1]):
        old_end, new_end = old_end - 1, new_end - 1
    index = offset + start
    for before, after in _aligned(old[start:old_end], new[start:new_end]):
        if before and after:
            yield from diff(before[0], after[0], (*path, index))
        elif before:
            yield Change("removed", (*path, index), old=before[0])
        else:
            yield Change("added", (*path, index), new=after[0])
        index += len(after)


def apply(value: Value, changes: Iterable[Change]) -> Value:
    """Returns a copy of the value with the changes made."""
    for change in changes:
        value = _applied(value, change.path, change)
    return value


def _applied(value: Value, path: Path, change: Change) -> Value:
    if not path:
        return change.new
    key = path[0]
    parts: Value = list(value) if type(value) is list else dict(fields_of(value) or {})
    if len(path) > 1 or change.kind == "changed":
        parts[key] = _applied(parts[key], path[1:], change)
    elif change.kind == "removed":
        del parts[key]
    elif type(value) is list:
        parts.insert(key, change.new)
    else:
        parts[key] = change.new
    return parts if type(value) is list else with_fields(value, parts)


def _kind(value: Value) -> Value:
    """Returns an object's class or a message's role. Only values of one kind are compared part by part."""
    form = form_of(value)
    if form == "$object":
        return value["$object"], value.get("module")
    return value["$message"] if form == "$message" else None


def _id(item: Value) -> Value:
    return (fields_of(item) or {}).get("id")


def _aligned(old: list[Value], new: list[Value]) -> Iterator[tuple[list[Value], list[Value]]]:
    """Yields the old and new items side by side. Each side is a list of one item, or empty if it has no match."""
    blocks = [("replace", 0, len(old), 0, len(new))]
    if old and new and len(old) + len(new) <= _MAX_ALIGNED_ITEMS:
        keys = [[canonical(item if _id(item) is None else [_id(item)]) for item in side] for side in (old, new)]
        blocks = list(SequenceMatcher(None, keys[0], keys[1]).get_opcodes())
    for _, old_start, old_end, new_start, new_end in blocks:
        before, after = old[old_start:old_end], new[new_start:new_end]
        for n in range(max(len(before), len(after))):
            left, right = before[n : n + 1], after[n : n + 1]
            if left and right and None not in (ids := (_id(left[0]), _id(right[0]))) and ids[0] != ids[1]:
                yield left, []
                yield [], right
            else:
                yield left, right
