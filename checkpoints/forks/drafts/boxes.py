"""Turns a value into the boxes of a form, and what was typed into them back into a value.

Text is typed as text and a number as a number. A message has a box for its text and for each argument of its calls.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import json_or_text, parse_json
from agentdebug.masking import MASKED
from checkpoints.history.diffs import Change, apply
from checkpoints.history.messages import as_message
from checkpoints.history.paths import format_path, lookup
from checkpoints.history.values import Path, Value, fields_of, form_of, leaves

Kind = Literal["text", "number", "flag", "secret", "empty", "json"]

MAX_CHARACTERS = 500_000
_MAX_ARGUMENTS = 40
_UNTYPABLE = re.compile("[\0\ud800-\udfff]|\r(?!\n)")  # a browser would replace these
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")


class Box(NamedTuple):
    label: str
    kind: Kind
    text: str
    path: Path
    inside: Path | None = None  # where the value at `path` is JSON in a string: the path within that JSON


def boxes_of(value: Value, label: str, *, is_call: bool = False, as_json: bool = False) -> list[Box]:
    found = [] if as_json else list(_of_call(value, ()) if is_call else _of_message(value))
    found = found or [_box(label, value, (), as_json=as_json)]
    if sum(len(box.text) for box in found) > MAX_CHARACTERS:
        raise BadInput(f"This is longer than {MAX_CHARACTERS:,} characters. Open it in State, and edit a part of it.")
    return found


def _of_message(value: Value) -> Iterator[Box]:
    if not as_message(value, loosely=False):
        return
    content = value.get("content")
    if type(content) is not list:
        yield _box("Text", content, ("content",))
    for n, block in enumerate(content if type(content) is list else ()):
        path = ("content", n) if type(block) is str else ("content", n, "text")
        if type(text := lookup(value, path)) is str:
            yield _box("Text" if len(content) == 1 else f"Text {n + 1}", text, path)
    calls = value.get("tool_calls")
    for n, call in enumerate(calls if type(calls) is list else ()):
        yield from _of_call(call, ("tool_calls", n))


def _of_call(call: Value, path: Path) -> Iterator[Box]:
    # OpenAI's own client nests a call, and has its arguments as JSON in a string.
    function = fields_of(lookup(call, ("function",))) or {}
    name = function.get("name") or (fields_of(call) or {}).get("name")
    if function:
        with suppress(ValueError, TypeError, RecursionError):
            for inside, value in _arguments(json.loads(function.get("arguments", ""))):
                box = _box(f"{name}: {format_path(inside) or 'arguments'}", value, (*path, "function", "arguments"))
                yield box._replace(inside=inside)
    elif "args" in (fields_of(call) or {}):
        for inside, value in _arguments(lookup(call, ("args",))):
            yield _box(f"{name}: {format_path(inside) or 'arguments'}", value, (*path, "args", *inside))


def _arguments(arguments: Value) -> list[tuple[Path, Value]]:
    found = list(leaves(arguments))
    return found if len(found) <= _MAX_ARGUMENTS else [((), arguments)]


def _box(label: str, value: Value, path: Path, *, as_json: bool = False) -> Box:
    inner = _unwrapped(value)
    if not as_json:
        if value is None or value == MASKED:
            return Box(label, "empty" if value is None else "secret", "", path)
        if type(inner) is str and not _UNTYPABLE.search(inner):
            return Box(label, "text", inner.replace("\r\n", "\n"), path)
        if type(inner) in (bool, int, float):
            return Box(label, "flag" if type(inner) is bool else "number", json.dumps(inner), path)
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return Box(label, "json", text.encode(errors="backslashreplace").decode(), path)


def _wrapper_key(value: Value) -> str | None:
    """Returns the key under which a form such as a Decimal, a date or an enum has its plain value."""
    form = form_of(value)
    return "value" if form == "$enum" else form if form and len(value) == 1 and form != "$bytes" else None


def _unwrapped(value: Value) -> Value:
    return value[key] if (key := _wrapper_key(value)) else value


def filled(value: Value, boxes: Sequence[Box], texts: Sequence[str]) -> Value:
    """Returns the value with what was typed. A box that was left as it was shown changes nothing."""
    if len(texts) != len(boxes):
        raise BadInput("The draft has changed since this form was opened. Close the form, and open it again.")
    for box, typed in zip(boxes, texts, strict=True):
        if (typed := typed.replace("\r\n", "\n")) == box.text:
            continue
        old = lookup(value, box.path)
        if box.inside is None:
            new = _read(box, typed, old)
        else:
            held = json.loads(old)
            change = Change("changed", box.inside, new=_read(box, typed, lookup(held, box.inside)))
            new = json.dumps(apply(held, [change]), ensure_ascii=False)
        value = apply(value, [Change("changed", box.path, new=new)])
    return value


def _read(box: Box, typed: str, old: Value) -> Value:
    if box.kind in ("json", "empty"):
        return (parse_json if box.kind == "json" else json_or_text)(typed, f"`{box.label}`")
    if box.kind == "secret":
        return typed
    inner = _unwrapped(old)
    new: Value = typed
    if box.kind == "text" and inner.count("\r\n") == inner.count("\n") > 0:
        new = typed.replace("\n", "\r\n")
    elif box.kind != "text":
        new = _number(box, typed.strip(), inner) if box.kind == "number" else typed == "true"
    return {**old, key: new} if (key := _wrapper_key(old)) else new


def _number(box: Box, typed: str, old: float) -> Value:
    if len(typed) > 100 or not _NUMBER.fullmatch(typed):
        raise BadInput(f"`{box.label}` is a number. Write it like 4200 or 42.5, or edit it as JSON for another type.")
    return float(typed) if type(old) is float else json.loads(typed)
