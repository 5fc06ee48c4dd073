"""Guesses what a model or a tool answered, going by what its node wrote."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...protocol.rows import JsonObject
from ..learnt import Outcome
from ..values import Path, branches
from .fakes import ReplyCall, ReplyParts

_PLACEHOLDER = re.compile(r"(?i)\(reply.not.kept.(\d+)\)")
_TYPES: dict[str, tuple[type, ...]] = {"string": (str,), "integer": (int,), "number": (float, int)}
_TYPES |= {"boolean": (bool,), "array": (list,), "object": (dict,)}
_BLANKS: dict[str, list[Any]] = {"integer": [1, 0], "number": [1, 0], "boolean": [False, True], "array": [[]]}
_MOST = 24  # guesses of one kind


def placeholder(number: int) -> str:
    """Returns text for an unknown part of a reply. Where it turns up in a result shows how the node uses that part."""
    return f"(reply not kept {number})"


def holds_placeholder(value: Any) -> bool:
    return bool(_PLACEHOLDER.search(json.dumps(value)))


def _distinct(values: Any) -> list[Any]:
    return list({json.dumps(value): value for value in values}.values())[:_MOST]


class Clues:
    """Draws guesses from the recorded outcome of one task, and from the strings in its code."""

    def __init__(self, expected: Outcome, words: Callable[[], Iterable[str]]) -> None:
        self._expected, self._words = expected, words

    @functools.cached_property
    def _parts(self) -> dict[Path, Any]:
        return dict(branches(self._expected))

    @functools.cached_property
    def _values(self) -> list[Any]:
        """Returns each part of what was written, the whole update, and lists of like parts, such as Sends' topics."""
        writes = self._expected.get("writes", {})
        update = {key: values[0] for key, values in writes.items() if not key.startswith(("branch:", "join:", "__"))}
        found = {path: part for path, part in self._parts.items() if len(path) > (2 if writes else 1)}
        columns: dict[Path, list[Any]] = {}
        for path, part in found.items():
            columns.setdefault(tuple(key for key in path if type(key) is str), []).append(part)
        routes = [key.rpartition(":")[2] for key in writes if key.startswith("branch:")]
        own = [part for path, part in found.items() if part is not None and path[-1] != "role"]
        return [update, *own, *routes, *columns.values()]

    def of_type(self, *kinds: type) -> list[Any]:
        return _distinct(value for value in self._values if type(value) in kinds)

    def words(self) -> list[str]:
        """Returns the short constants that a node compares a reply with, or looks up in it."""
        return [word for word in self._words() if re.fullmatch(r"\w[\w .:-]{0,30}", word)][: 2 * _MOST]

    def texts(self) -> list[str]:
        """Returns guesses for a reply that is free text."""
        lists = [value for value in self.of_type(list) if value and all(type(item) is str for item in value)]
        joined = [glue.join(value) for value in lists for glue in ("\n", ", ", ",", "\n\n")]
        dumped = [json.dumps(value) for value in self.of_type(dict, list, int, float, bool)]
        return [*sorted(self.of_type(str), key=len, reverse=True), *dumped, *_distinct(joined), *self.words()]

    def replies(self) -> list[ReplyParts]:
        """Returns the replies that were stored as a provider's client gives them."""
        found = [value for value in self._parts.values() if type(value) is dict and value.get("role") == "assistant"]
        return [
            {"content": reply.get("content") or "", "tool_calls": list(_calls(reply)), "raw": reply} for reply in found
        ]

    def named(self, name: str, nth: int) -> list[Any]:
        """Returns the values under a key of this name, with the likeliest for the nth call first."""
        found = [
            part[0] if path == ("writes", name) else part for path, part in self._parts.items() if path[-1:] == (name,)
        ]
        return _distinct([*found[nth : nth + 1], *found])

    def fitting(
        self, name: str, schema: JsonObject, root: JsonObject, nth: int, text: str, depth: int = 0
    ) -> list[Any]:
        """Returns values for a field of a structured reply, the likeliest first. `text` stands for any string."""
        if reference := schema.get("$ref"):
            schema = root.get("$defs", {}).get(reference.rpartition("/")[2], {})
        if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            each = [self.fitting(name, option, root, nth, text, depth) for option in options]
            return _distinct([*(found[0] for found in each), *(value for found in each for value in found)])
        kind = schema["type"][0] if type(schema.get("type")) is list else schema.get("type")
        kind = kind and kind.lower()  # Gemini writes it in capitals
        if closed := schema.get("enum") or ([schema["const"]] if "const" in schema else [None] * (kind == "null")):
            return _distinct([*(value for value in self.named(name, nth) if value in closed), *closed])
        kinds = _TYPES.get(kind or "", (str, int, float, bool, list, dict))
        blanks = list(_BLANKS.get(kind or "", [text]))
        if kind == "array" and depth < 3:
            blanks.append(self.fitting(name, schema.get("items") or {}, root, nth, text, depth + 1)[:1])
        elif kind == "object":
            fields = schema.get("properties", {}) if depth < 3 else {}
            blanks = [{key: self.fitting(key, part, root, nth, text, depth + 1)[0] for key, part in fields.items()}]
        blanks += [schema[bound] for bound in ("minimum", "maximum") if bound in schema] + [10, 100] * (int in kinds)
        own = [value for value in self.named(name, nth) if type(value) in kinds]
        guesses = [*own, *blanks, *self.of_type(*kinds), *(self.words() if str in kinds else ())]
        return _distinct(guesses) if kind == "boolean" else guesses

    def behind(self, outcome: Any) -> dict[int, Any]:
        """Returns what the recording has wherever this outcome has a placeholder, by the placeholder's number."""
        found: dict[int, Any] = {}
        for path, text in branches(outcome):
            if type(text) is not str or len(parts := _PLACEHOLDER.split(text)) == 1 or path not in self._parts:
                continue
            recorded = self._parts[path]
            pattern = "(.*?)".join(map(re.escape, parts[::2]))
            if parts[::2] == ["", ""]:
                found[int(parts[1])] = recorded
            elif type(recorded) is str and len(parts) < 10 and (match := re.fullmatch(pattern, recorded, re.DOTALL)):
                found = dict(zip(map(int, parts[1::2]), match.groups(), strict=True)) | found
        return found


def _calls(reply: JsonObject) -> Iterator[ReplyCall]:
    for call in reply.get("tool_calls") or ():
        function = call.get("function", call)
        try:
            arguments = function.get("args") or json.loads(function.get("arguments") or "{}")
        except (ValueError, TypeError):
            arguments = {}
        yield {"name": function.get("name", ""), "args": arguments, "id": call.get("id")}
