"""Turns a value of any size into a bounded text for a page."""

import json
import re
from difflib import SequenceMatcher
from typing import Any

from django.utils.html import escape
from django.utils.safestring import SafeString

from agentdebug.masking import mask
from agentdebug.web.filters import visible
from checkpoints.history.queries.summaries import clipped, line
from checkpoints.history.values import Path, Value, form_of

SHOWN_CHARACTERS = 2_000
_ITEMS = 60
_CONTEXT = SHORT_CHARACTERS = 80  # of equal text kept around a difference
_MAX_WORDS = 3_000
_WORD = re.compile(r"\w+|\s+|.", re.DOTALL)


def as_text(value: Value, path: Path = ()) -> tuple[str, bool]:
    """Returns the value as masked text, and whether that text was cut."""
    sample = clipped(value, SHOWN_CHARACTERS, _ITEMS, 8)
    shown = mask(sample, path)
    if type(shown) is str:
        text = f'"{shown}"'
    elif len(text := line(shown)) > 100 and form_of(shown) in (None, "$object", "$message", "$map", "$set"):
        text = json.dumps(shown, indent=2, ensure_ascii=False)
    elif form_of(shown) == "$opaque":
        text += f" {shown['reason']}"
    cut = len(text) > SHOWN_CHARACTERS
    return visible(text[:SHOWN_CHARACTERS] + "…" * cut), cut or sample != value


def marked(old: str, new: str) -> tuple[SafeString, SafeString]:
    """Returns both texts with the words that differ marked, and with long equal stretches left out."""
    start = _common(old, new)
    end = _common(old[start:][::-1], new[start:][::-1])
    start, end = max(0, start - _CONTEXT), max(0, end - _CONTEXT)
    words = [_WORD.findall(text[start : len(text) - end][: 5 * _MAX_WORDS]) for text in (old, new)]
    cut = end or max(len(old), len(new)) - start > 5 * _MAX_WORDS or max(map(len, words)) > _MAX_WORDS
    before, after = (side[:_MAX_WORDS] for side in words)
    sides: tuple[list[Any], list[Any]] = [], []
    for operation, *bounds in SequenceMatcher(None, before, after).get_opcodes():
        for side, piece in zip(sides, (before[bounds[0] : bounds[1]], after[bounds[2] : bounds[3]]), strict=True):
            text = "".join(piece)
            if operation == "equal":
                side.append(
                    escape(visible(f"{text[:_CONTEXT]} … {text[-_CONTEXT:]}" if len(text) > 3 * _CONTEXT else text))
                )
            elif text:
                side.append(f"<mark>{escape(visible(text))}</mark>")
    left, right = (SafeString("…" * bool(start) + "".join(side) + "…" * bool(cut)) for side in sides)
    return left, right


def _common(left: str, right: str) -> int:
    """Returns the length of the start that both texts share. It bisects, because a loop over megabytes is too slow."""
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low
