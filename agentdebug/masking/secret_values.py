"""Finds the values that stand under a secret's name, so that they can be masked where they are repeated."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from agentdebug import masking
from agentdebug.config import config
from agentdebug.masking import secret_forms
from agentdebug.masking.repeats import is_word

# What a field under a secret's name says while it holds no secret. Masking these words would hide a thread's story.
_ORDINARY = re.compile(
    r"(?i)none|null|true|false|unset|unused|unknown|missing|pending|required|optional|approved|granted|denied|declined"
    r"|rejected|expired|revoked|(?:in)?valid|failed|string|bearer|password|secret|token|\W*(?:redacted|masked)?\W*"
)
# Parts that describe a secret, as in a credential's type or a JSON schema.
_ABOUT_IT = re.compile(
    r"(?i)\$.*|module|(?:.*_)?(?:type|kind|title|description|format|scopes?|status|state|provider|file|path)"
)
_SHORTEST, _SHORTEST_PART, _SHORTEST_NUMBER = 4, 6, 3


def secrets_in(value: Any, path: Sequence[Any] = ()) -> set[str]:
    """Returns the secrets in a value that lies at this path in the state."""
    return set(_found(value, tuple(path)))


def _found(value: Any, path: tuple[Any, ...]) -> Iterator[str]:
    if masking.under_secret(path):
        yield from _leaves(value, _SHORTEST)
    elif type(value) is str:
        yield from (part for text in masking.named_in(value) for part in _parts(text, _SHORTEST))
    elif type(value) in (list, dict):
        if (hidden := masking.named_part(value)) is not None:
            yield from _leaves(value[hidden], _SHORTEST)
        for key, part in _children(value):
            yield from _leaves(part, _SHORTEST) if key == "$secret" else _found(part, (*path, key) if key else path)


def _children(value: list[Any] | dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yields each part of a value with its key. The key is None for a part that adds nothing to the path."""
    if isinstance(value, list):
        yield from ((None, item) for item in value)
    elif masking.is_map(value):
        yield from ((key if type(key) is str else None, part) for key, part in value["$map"])
    elif "$object" in value:
        yield None, value.get("fields")
    else:
        yield from ((None if key == "$set" else key, part) for key, part in value.items())


def _leaves(value: Any, shortest: int) -> Iterator[str]:
    """Yields the texts and numbers inside a secret, except those that only describe it, such as its type."""
    if type(value) in (str, int):
        yield from _parts(str(value), shortest)
    elif text := masking.text_in_bytes(value):
        yield from _parts(text, shortest)
    elif type(value) in (list, dict):
        for key, part in _children(value):
            if key in (None, "$secret") or masking.is_secret_key(key):
                yield from _leaves(part, _SHORTEST if key else shortest)
            elif not _ABOUT_IT.fullmatch(key) and not (type(part) is str and len(part) < 12 and is_word(part)):
                yield from _leaves(part, _SHORTEST_PART)


def _parts(secret: str, shortest: int) -> Iterator[str]:
    """Yields a secret, and the parts of it that are used alone: a token, each cookie, or a card's bare digits."""
    secret = secret.strip()
    if secret.isdigit() and shortest == _SHORTEST:
        shortest = _SHORTEST_NUMBER
    if len(secret) >= shortest and not _ORDINARY.fullmatch(secret):
        yield secret
    yield from re.findall(r"^[A-Za-z]+ (\S{12,})$", secret) + re.findall(r"(?:^|; ?)[\w.-]+=([^\s;]{12,})", secret)
    if re.fullmatch(r"\d[\d -]{8,}", secret):
        yield re.sub(r"\D", "", secret)


def may_hold_any(data: bytes) -> bool:
    """Returns whether stored bytes may have a secret's name in them. Most have none, and need no decoding."""
    # As text, since `in` on bytes first tries its operand as a number, which takes longer than the search.
    lowered, clues = data.lower().decode("latin-1"), _clues(tuple(config().masking.keys))
    return any(clues[clue].search(lowered) for clue in filter(lowered.__contains__, clues))


@lru_cache(maxsize=8)
def _clues(keys: tuple[str, ...]) -> dict[str, re.Pattern[str]]:
    """Returns each word that a secret's name may hold, with a pattern that finds it at the end of a name.

    The word alone is not enough, as every reply of a model has `token_usage` and `input_tokens`.
    """
    own = (word for key in keys for word in re.findall(r"[a-z]+", masking.snake(key))[-1:] or [""])
    endings = dict.fromkeys(secret_forms.NAME_CLUES, r"(?![a-z]|_(?!hash|value|\d))|{0}(?:hash|value)")
    endings |= dict.fromkeys(("pass", "secret", "credential", "cookie", "security", *own), "")
    endings |= {"key": r"s?(?![a-z])|key(?:hash|value)", "pin": r"(?:_?code)?(?![a-z])"}
    return {word: re.compile(word + ending.format(word), re.ASCII) for word, ending in endings.items()}
