"""Masks secrets that are known by their value. While a thread is shown, its secrets are masked wherever they occur."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote, quote_plus

from agentdebug.masking.secret_forms import MASKED_TEXT

_STANDS_ALONE_BELOW = 8  # a shorter one is masked only as a whole word
_PIECE = 200  # text is cut short before it is masked, so a long secret is also known in pieces

Finder = Callable[[], Iterable[str]]


class _Known:
    """The secrets of one `hiding` block. They are looked for when text is first masked, as many requests mask none."""

    def __init__(self, find: Finder) -> None:
        self._finders = [find]
        self._spellings: list[str] = []

    def add(self, find: Finder) -> None:
        self._finders.append(find)

    def spellings(self) -> list[str]:
        while self._finders:
            found = {spelling for secret in self._finders.pop()() for spelling in _spellings(secret)}
            self._spellings = sorted({*self._spellings, *found}, key=lambda text: (-len(text), text))
        return self._spellings


_known: ContextVar[tuple[_Known, ...]] = ContextVar("known_secrets", default=())


@contextmanager
def hiding(find: Finder, *, at_once: bool = False) -> Iterator[None]:
    """Makes all masking inside the block also hide the secrets that `find` returns.

    `find` is called when the first text is masked. Set `at_once` to call it now, where a transaction may follow.
    """
    token = _known.set((*_known.get(), known := _Known(find)))
    try:
        if at_once:
            known.spellings()
        yield
    finally:
        _known.reset(token)


def hide_too(find: Finder) -> None:
    """Adds the secrets that `find` returns to the innermost `hiding` block. Outside one, it does nothing."""
    for known in _known.get()[-1:]:
        known.add(find)


def is_word(text: str) -> bool:
    """Returns whether the text could as well be the name of a field or a state."""
    return bool(re.fullmatch(r"\$?[a-z_]{1,24}", text))


def without_repeats(text: str, *, is_name: bool = False) -> str:
    """Returns the text with the known secrets masked.

    In a name, a secret that is an ordinary word is left alone. Code reads names, and "content" is a common one.
    """
    for known in _known.get():
        for secret in known.spellings():
            if secret in text and not (is_name and is_word(secret)):
                alone = len(secret) < _STANDS_ALONE_BELOW
                text = _whole_word(secret).sub(MASKED_TEXT, text) if alone else text.replace(secret, MASKED_TEXT)
    return text


def _whole_word(secret: str) -> re.Pattern[str]:
    return re.compile(rf"(?:(?<![\w-])(?<!\d[.:,])|(?<=\\n)){re.escape(secret)}(?![\w-]|[.:,]\d)")


def _spellings(secret: str) -> set[str]:
    """Returns the ways in which code may quote a secret: in JSON, in a repr, in both nested, or in a URL."""
    pieces = [secret, *(secret[start : start + _PIECE] for start in range(0, len(secret) - _PIECE, _PIECE))]
    once = {form for piece in pieces for form in (piece, json.dumps(piece)[1:-1], repr(piece)[1:-1])}
    twice = {form for text in once for form in (json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1])}
    in_urls = {encode(secret.encode(errors="replace"), safe) for encode in (quote, quote_plus) for safe in ("", "/")}
    return {form for form in once | twice | in_urls if form not in MASKED_TEXT}
