"""Hides secrets in plain values, before anything is shown, indexed or logged. All masking goes through here.

A secret is known in three ways: by the key that it stands under (this module), by its name or form inside text
(`secret_forms`), and by being a repeat of one that the thread holds elsewhere (`secret_values` and `repeats`).
"""

import base64
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import msgpack

from agentdebug.config import config
from agentdebug.core import priority
from agentdebug.core.apart import apart
from agentdebug.core.errors import Problem
from agentdebug.masking import secret_forms
from agentdebug.masking.repeats import without_repeats
from agentdebug.masking.secret_forms import ASSIGNED, NAMES, blank, is_card, without_secrets
from agentdebug.masking.secret_forms import MASKED_TEXT as MASKED_TEXT

MASKED = {"$masked": True}
_OBJECTS, _ARRAY = range(6), 6  # the msgpack extensions of LangGraph

_SECRET_KEY = re.compile(rf"(?:^|_)(?:{NAMES}|passwords|secrets|api_?keys|cookies)(?:_?(?:hash|value|\d+))?$")
_NAME_AND_VALUE = (("name", "value"), ("key", "value"), ("Name", "Value"), ("Key", "Value"), ("header", "value"))
_NAMING_FIELDS = {"state", "status", "type", "kind", "role", "name", "tool", "node", "check", "severity", "verdict"}
_QUANTITY = re.compile(
    r"(?:^|_)(?:amount|price|total|subtotal|sum|cost|fee|balance|cents|count|quantity|qty|size|length|limit|offset"
    r"|tokens|bytes|ms|seconds|duration|year|step|index|line|port|status)s?(?:_|$)"
)
_CODE = re.compile(r"(?:^|_)(?:code|digits|answer|guess|pin|otp|cvv|cvc)s?(?:_|$)")
_LEAST_CARD = 10**13
_TEXT_BYTES = 2**16
_PERSONAL = {
    "email": r"(?<![\w.+%-])[\w.+%-]+@[\w-]+(?:\.[\w-]+)+",
    "phone": r"(?<![\w.+-])(?:\+\d{1,3}(?:[ .-]?\(?\d\)?){7,12}|(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4})(?![\w-])",
    "iban": r"\b[A-Z]{2}\d{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b",
}


def is_secret_key(key: Any) -> bool:
    """Returns whether a key names a secret, as `apiKey` does, or is one of the configured keys."""
    return type(key) is str and _is_secret_key(key[-80:], tuple(config().masking.keys))


@lru_cache(maxsize=4096)
def _is_secret_key(key: str, extra: tuple[str, ...]) -> bool:
    return bool(_SECRET_KEY.search(snake(key))) or snake(key) in map(snake, extra)


def snake(key: str) -> str:
    """Returns a key in snake case, so that `apiKey`, `api-key` and `API_KEY` compare equal."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).lower()


@lru_cache(maxsize=8)
def _nested(keys: tuple[str, ...]) -> list[str]:
    """Returns the configured keys that have several parts, each written like `.customer.name.`."""
    return [f".{'.'.join(map(snake, key.replace('[*]', '').split('.')))}." for key in keys if "." in key]


@lru_cache(maxsize=8)
def _assignments(keys: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern for text that assigns a value to a configured key, as a tool's JSON or an error may.

    Text shows no nesting, so only the last part of each key counts.
    """
    names = ("[_ -]?".join(map(re.escape, snake(key.rpartition(".")[2]).split("_"))) for key in keys)
    return re.compile(rf"(?i)(?<![^\W_])(?:{'|'.join(names)}){ASSIGNED}")


def under_secret(path: Sequence[Any]) -> bool:
    """Returns whether a path in the state leads through a secret's name."""
    if any(map(is_secret_key, path)):
        return True
    if not (path and (fields := _nested(tuple(config().masking.keys)))):
        return False
    trail = f".{'.'.join(snake(key[-80:]) for key in path if type(key) is str)}."
    return any(field in trail for field in fields)


def mask(value: Any, path: Sequence[Any] = ()) -> Any:
    """Returns a value with its secrets hidden, ready to be shown.

    `path` is where the value lies in the state, since anything under a secret's name is secret.
    """
    if under_secret(path):
        return _hidden(value)
    rest = _without_nested(value, tuple(path)) if _nested(tuple(config().masking.keys)) else value
    return _mask(rest, _last_name(path))


def _last_name(path: Sequence[Any]) -> str:
    return next((key for key in reversed(path) if type(key) is str), "")


def _without_nested(value: Any, path: tuple[Any, ...]) -> Any:
    """Hides the values under configured keys that have several parts, such as `customer.name`.

    Following paths is slower than looking at keys, so this is a pass of its own.
    """
    if type(value) is list:
        return [_without_nested(item, path) for item in value]
    if type(value) is not dict:
        return value

    def part_at(key: Any, part: Any) -> Any:
        return _hidden(part) if under_secret((*path, key)) else _without_nested(part, (*path, key))

    if is_map(value):
        return {"$map": [[key, part_at(key, part)] for key, part in value["$map"]]}
    if "$object" in value:
        return {**value, "fields": _without_nested(value.get("fields"), path)}
    return {key: _without_nested(part, path) if key == "$set" else part_at(key, part) for key, part in value.items()}


def is_map(value: dict[Any, Any]) -> bool:
    """Returns whether a dict is a well-formed `$map`, the form of a dict whose keys JSON cannot hold."""
    pairs = value.get("$map")
    return type(pairs) is list and all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs)


def _hidden(value: Any) -> Any:
    """Returns the mark for a masked value. An empty value or a boolean stays, as it gives nothing away."""
    return value if value is None or type(value) is bool or value in ("", [], {}) else dict(MASKED)


def _mask(value: Any, name: str = "") -> Any:
    if type(value) is str:
        return mask_text(value)
    if type(value) is list:
        return [value[0], _hidden(value[1])] if named_part(value) else [_mask(item, name) for item in value]
    if type(value) is not dict:
        return dict(MASKED) if type(value) is int and _is_secret_number(value, name) else value
    if "$secret" in value:
        return dict(MASKED)
    if is_map(value):
        return {"$map": [[_mask(key), mask(part, [key])] for key, part in value["$map"]]}
    if "$bytes" in value:
        return value if mask_text(text := text_in_bytes(value)) == text else dict(MASKED)
    named = named_part(value)
    return {
        mask_text(key, is_name=True): _hidden(part) if is_secret_key(key) or key == named else _mask_field(key, part)
        for key, part in value.items()
    }


def _mask_field(key: str, value: Any) -> Any:
    return mask_text(value, is_name=True) if type(value) is str and _holds_a_name(key) else _mask(value, key)


def _holds_a_name(key: Any) -> bool:
    return key in _NAMING_FIELDS or (type(key) is str and key.startswith("$"))


def scrub(value: Any, path: Sequence[Any] = ()) -> Any:
    """Hides secrets as `mask` does, in a value that code will load.

    Each secret leaves a blank of its own type. The value may also be decoded msgpack, with LangGraph's extensions in
    it.
    """
    secret = under_secret(path)
    if type(value) is str:
        return MASKED_TEXT if secret and value else mask_text(value, is_name=bool(path) and _holds_a_name(path[-1]))
    if type(value) is bytes:
        return b"" if secret else mask_text(value.decode("latin-1")).encode("latin-1")
    if type(value) in (int, float):
        return type(value)() if secret or (type(value) is int and _is_secret_number(value, _last_name(path))) else value
    inside = ["secret"] if secret else list(path)
    if type(value) in (list, tuple):
        return [scrub(item, ["secret"] if n == named_part(value) else inside) for n, item in enumerate(value)]
    if type(value) is dict and is_map(value):
        return {"$map": [[scrub(key), scrub(part, [*inside, key])] for key, part in value["$map"]]}
    if type(value) is dict and "$object" in value and not secret:
        return {**value, "fields": scrub(value.get("fields"), path)}
    if type(value) is dict:
        is_secret_class = value.get("type") == "constructor" and "Secret" in str(value.get("id"))
        hidden = "args" if is_secret_class else named_part(value) or ()
        return {
            mask_text(key, is_name=True) if type(key) is str else key: scrub(
                part, [*inside, key, *["secret"] * (key == hidden)]
            )
            for key, part in value.items()
        }
    if type(value) is msgpack.Ext and value.code != _ARRAY:
        content = msgpack.decode(value.data)
        if value.code in _OBJECTS:
            content[2] = scrub(content[2], ["secret"] if "Secret" in content[1] else inside)
        return msgpack.Ext(value.code, msgpack.encode(content if value.code in _OBJECTS else scrub(content, inside)))
    return value


def mask_text(text: str, *, is_name: bool = False) -> str:
    """Returns the text with each secret in it replaced by "[masked]".

    Set `is_name` for a key, a status or the like, in which a known secret that is an ordinary word is left alone.
    """
    priority.share()
    if len(text) >= 3:
        text = without_repeats(text, is_name=is_name)
    if len(text) >= 7:
        text = apart(without_secrets, text)
    rules = config().masking
    if rules.keys and (":" in text or "=" in text):
        text = _assignments(tuple(rules.keys)).sub(blank, text)
    for custom in (*rules.patterns, *map(_PERSONAL.__getitem__, rules.personal)) if rules.personal else rules.patterns:
        text = re.sub(custom, lambda found: MASKED_TEXT if found[0] else "", text)
    return text


def named_in(text: str) -> Iterator[str]:
    """Yields the values that the text assigns to a secret's name, built in or configured."""
    priority.share()
    yield from apart(secret_forms.named_in, text)
    if keys := config().masking.keys:
        yield from secret_forms.values_of(_assignments(tuple(keys)), text)


def named_part(value: Any) -> Any:
    """Returns the key or index of the secret in a pair of a name and a value, or None for anything else.

    Such pairs are ["x-api-key", "..."] and {"name": "PASSWORD", "value": "..."}.
    """
    if type(value) is dict:
        if "value" in value or "Value" in value:
            return next(
                (part for name, part in _NAME_AND_VALUE if part in value and _names_secret(value.get(name))), None
            )
    elif len(value) == 2 and _names_secret(value[0]) and not _names_secret(value[1]):
        # A list of two field names looks the same, but a field's name is all letters.
        return None if type(value[1]) is str and value[1].replace("_", "").isalpha() and value[1].islower() else 1
    return None


def _names_secret(name: Any) -> bool:
    text = name if type(name) is str else name.decode("latin-1") if type(name) is bytes else text_in_bytes(name)
    return " " not in text and len(text) < 80 and is_secret_key(text)


def text_in_bytes(value: Any) -> str:
    """Returns the text in a `$bytes` form, or "". Bytes are shown in base64, which hides nothing."""
    if type(value) is dict and type(encoded := value.get("$bytes")) is str and len(encoded) < _TEXT_BYTES:
        with suppress(ValueError):
            return base64.b64decode(encoded).decode()
    return ""


def _is_secret_number(number: int, name: Any) -> bool:
    """Returns whether a number, which stands under this name, is a card's or repeats a known secret."""
    if not 100 <= number < 10**30:
        return False
    if number >= _LEAST_CARD and is_card(str(number)):
        return True
    if MASKED_TEXT not in without_repeats(str(number)):
        return False
    # An amount that happens to equal a short code is no repeat of it. The fewer the digits, the likelier that is.
    words = snake(str(name)[-80:])
    return number >= 10**5 or (not _QUANTITY.search(words) and (number >= 1000 or bool(_CODE.search(words))))


class MaskingFormatter(logging.Formatter):
    """Formats a log record, and masks the whole line with its traceback."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        try:
            return mask_text(super().format(record))
        except Problem:  # the config that holds the patterns is itself broken
            return f"{record.levelname} {record.name}: withheld until agentdebug.toml can be read"
