"""Stores and shows the differences that the runner noticed between today's code and the source."""

import difflib
import json
import re
from collections.abc import Iterator
from itertools import islice

from agentdebug.core.environment import aes_key
from agentdebug.masking import mask, mask_text
from agentdebug.runner.protocol.results import Finding
from agentdebug.runner.protocol.rows import Packed
from checkpoints.forks.inputs.stored_rows import packed, unpacked
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob
from checkpoints.history.values import Value, form_of

UNCHECKED = ("unverified", "unknown", "wrong_base")
"""The kinds of finding that say what could not be checked."""
_LINES, _LINE_CHARACTERS = 200, 600
_HEADINGS = {"model": "Model", "parameters": "Parameters", "system": "System prompt", "tools": "Tools"}


def kept(finding: Finding) -> Finding:
    """Returns a finding as it is stored: masked, and with a changed request cut down to its diff."""
    found: Finding = {**finding, "cause": mask_text(finding["cause"]), "text": mask_text(finding["text"])}
    if "content" in finding:
        requests = mask(Decoder().value(unpacked(finding["content"])))
        lines = [] if form_of(requests) else list(islice(_diff(requests["was"], requests["now"]), _LINES))
        found["content"] = packed(Blob("json", json.dumps("\n".join(lines)).encode()))
    return found


def diff_in(content: Packed | None) -> str:
    """Returns the diff of a stored finding. Each line begins with a space, `-`, `+`, or `@` for a heading."""
    text = content and Decoder(aes_key()).value(unpacked(content))
    return mask_text(text) if type(text) is str else ""


def diff_lines(diff: str) -> list[dict[str, str]]:
    """Splits a diff into lines for a page, each with the side that it belongs to."""
    sides, lines = {"-": "old", "+": "new", "@": "heading"}, filter(None, diff.split("\n"))
    return [{"side": sides.get(line[0], "same"), "text": line.removeprefix("@@")[1:]} for line in lines]


def _diff(was: dict[str, Value], now: dict[str, Value]) -> Iterator[str]:
    for aspect, heading in {**_HEADINGS, "messages": "Messages"}.items():
        old, new = (list(_lines(request[aspect])) for request in (was, now))
        if lines := list(difflib.unified_diff(old, new, n=1, lineterm=""))[3:]:
            yield f"@@ {heading}"
            yield from (" …" if line.startswith("@@") else line[:_LINE_CHARACTERS] for line in lines)


def _lines(value: Value, key: str = "") -> Iterator[str]:
    """Yields a value's parts, one a line. Text keeps its own lines, and a long one is broken after each sentence."""
    if type(value) is dict and "role" in value:
        yield f"[{value['role']}]"
        value = {"" if name == "content" else name: part for name, part in value.items() if name != "role"}
    if type(value) is dict and value:
        inner = value.get("function") if value.get("type") == "function" and "function" in value else value
        name = inner.get("name") if type(inner) is dict and type(inner.get("name")) is str and not key else ""
        for part_key, part in inner.items() if type(inner) is dict else ():
            yield from _lines(part, ".".join(filter(None, (key or name, part_key))))
    elif type(value) is list and value:
        for item in value:
            yield from _lines(item, key)
    elif type(value) is str:
        for line in value.split("\n"):
            pieces = re.split(r"(?<=[.!?;,] )", line) if len(line) > 160 else [line]
            for piece in (
                text[n : n + _LINE_CHARACTERS // 2]
                for text in pieces
                for n in range(0, len(text) or 1, _LINE_CHARACTERS // 2)
            ):
                yield f"{key}: {piece}" if key else piece
    elif key:
        yield f"{key}: {json.dumps(value)}"
