"""Helpers for plain values, which is what stored objects are decoded into.

A plain value is JSON. A dict whose first key starts with `$` is a *form*, and stands for a richer type. For
example, a Decimal is {"$decimal": "42.00"}, and a message is {"$message": "human", "id": ..., "content": ...}.
"""

import json
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

Value: TypeAlias = Any
Key: TypeAlias = str | int
Path: TypeAlias = tuple[Key, ...]


def form_of(value: Value) -> str | None:
    """Returns the tag of a form, such as `$message`, or None if the value is no form."""
    if type(value) is dict:
        for key in value:
            return str(key) if key[:1] == "$" else None
    return None


def opaque(kind: str, reason: str) -> Value:
    """Returns the form that stands in for a value that could not be read."""
    return {"$opaque": kind, "reason": reason}


def is_message(value: Value) -> bool:
    return type(value) is dict and "$message" in value


def fields_of(value: Value) -> dict[Key, Value] | None:
    """Returns the named parts of a dict, an object, a message or a simple map. Any other value gives None."""
    if type(value) is not dict:
        return None
    match form_of(value):
        case None:
            return value
        case "$object":
            return fields_of(value["fields"])
        case "$message":
            return {key: part for key, part in value.items() if key != "$message"}
        case "$map" if all(type(key) in (str, int) for key, _ in value["$map"]):
            return dict(value["$map"])
    return None


def with_fields(value: Value, fields: dict[Key, Value]) -> Value:
    """Returns a value of the same kind that holds other parts. It is the inverse of `fields_of`."""
    match form_of(value):
        case "$object":
            return {**value, "fields": with_fields(value["fields"], fields)}
        case "$message":
            return {"$message": value["$message"], **fields}
    return mapping(list(fields.items()))


def mapping(pairs: list[tuple[Value, Value]]) -> Value:
    """Returns the pairs as a dict, or as a `$map` form if a key is no string or starts with `$`."""
    if all(type(key) is str and key[:1] != "$" for key, _ in pairs):
        return dict(pairs)
    return {"$map": [list(pair) for pair in pairs]}


def children(value: Value) -> list[tuple[Key, Value]] | None:
    """Returns the keys that a path can step into, each with its part. A leaf gives None."""
    if type(value) is list:
        return list(enumerate(value))
    fields = fields_of(value)
    return None if fields is None else list(fields.items())


def leaves(value: Value, path: Path = ()) -> Iterator[tuple[Path, Value]]:
    """Yields each part of the value that has no parts, with its path."""
    parts = children(value)
    if parts is None:
        yield path, value
    for key, part in parts or ():
        yield from leaves(part, (*path, key))


def name_in(path: Path) -> str:
    """Returns the nearest name that a path's value stands under."""
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def walk(value: Value) -> Iterator[Value]:
    """Yields the value and everything inside it, in document order."""
    stack = [value]
    while stack:
        item = stack.pop()
        yield item
        if type(item) is dict:
            stack.extend(reversed(item.values()))
        elif type(item) is list:
            stack.extend(reversed(item))


def classes_in(value: Value) -> set[tuple[str, str]]:
    """Returns the module and name of each class that loading the value would import."""
    return {
        (item["module"], item[form])
        for item in walk(value)
        if (form := form_of(item)) in ("$object", "$enum") and form and type(item.get("module")) is str
    }


def without_message_ids(value: Value, kept: Collection[str] = ()) -> Value:
    """Returns the value without its messages' ids, except those in `kept`.

    Each run makes up its own ids, so they must not count when runs are compared.
    """
    if type(value) is list:
        return [without_message_ids(item, kept) for item in value]
    if type(value) is not dict:
        return value
    if is_message(value) and not (type(value.get("id")) is str and value["id"] in kept):
        return {**value, "id": None}
    return {key: without_message_ids(part, kept) for key, part in value.items()}


def without_types(value: Value) -> Value:
    """Returns the value as a source that keeps only JSON would give it, for comparing. Messages stay messages."""
    if type(value) is list:
        return [without_types(item) for item in value]
    match form := form_of(value):
        case None | "$message" | "$opaque" if type(value) is dict:
            return {key: without_types(part) for key, part in value.items()}
        case None:
            return value.replace("+00:00", "Z") if type(value) is str else value
        case "$object" | "$enum":
            return without_types(value["fields" if form == "$object" else "value"])
        case "$map":
            return mapping([(str(without_types(key)), without_types(part)) for key, part in value[form]])
    return without_types(value[form])


def same(left: Value, right: Value) -> bool:
    """Returns whether two values are equal. Unlike `==`, it tells 1 from True and from 1.0."""
    if type(left) is not type(right) or left != right:
        return False
    if type(left) is dict:
        return all(same(part, right[key]) for key, part in left.items())
    if type(left) is list:
        return all(map(same, left, right))
    return True


def canonical(value: Value) -> str:
    """Returns the value as JSON with sorted keys, for use as a key or in a digest."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
