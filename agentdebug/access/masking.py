"""The one place where secrets are hidden. It works on plain values, before anything is shown or indexed."""

import logging
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import msgpack

from agentdebug.config import config
from agentdebug.errors import Problem

MASKED = {"$masked": True}
MASKED_TEXT = "[masked]"
_OBJECTS, _ARRAY = range(6), 6  # the msgpack extensions of LangGraph

_NAMES = (
    r"pass(?:word|wd|phrase)|pwd|secret|token|(?:api|access|private|secret|signing|encryption|aes)[_ -]?key"
    r"|authorization|credentials?|cookie|cvv|cvc|card[_ -]?number|ssn"
)
_SECRET_KEY = re.compile(rf"(?:^|_)(?:{_NAMES}|passwords|secrets|api_?keys|cookies)(?:_?(?:hash|value|\d+))?$")
# The last group that matches is what gets hidden. Each pattern is tried only on text that holds one of its clues.
_ASSIGNED = (
    r"""\\?["']?\s?[:=]\s?"""
    r"""(?:\\?"([^"\\]+)|'([^']+)|(?!bearer |basic )([^\s"'\\,;&<>)\]}\[{]{3,}))"""
)
_PATTERNS = [
    (clues.split(), re.compile(pattern))
    for clues, pattern in (
        ("-----begin", r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z))"),
        ("sk- _live_ _test_ whsec_", r"\b(sk-[\w-]{12,}|[sr]k_(?:live|test)_\w{6,}|whsec_\w{12,})"),
        ("ghp_ gho_ ghs_ ghu_ github_pat_ glpat-", r"\b((?:gh[posu]_|github_pat_|glpat-)[\w-]{16,})"),
        ("xox lsv2_ hf_ adb_", r"\b(xox[abprs]-[\w-]{10,}|(?:lsv2|hf|adb)_[\w-]{30,})"),
        ("akia asia aiza", r"\b((?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,})"),
        ("eyj", r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?)"),
        ("bearer basic", r"\b(?:[Bb]earer|Basic) +((?=[\w.~+/=-]{0,80}[\d=_])[\w.~+/=-]{8,})"),
        # pydantic quotes what it refused, with the field's name a line above or, in a long value, cut out.
        ("input_value=", r"input_value=((?:(?!input_value=)[^\n]){0,60}?\.\.\.[^\n]{0,60}?), input_type="),
        ("input_value=", rf"(?i)(?:{_NAMES})(?:\n|\\n)[^\n]{{0,200}}?input_value=([^\n]{{1,80}}?), input_type="),
        ("://", r"://[^\s/:@]*:([^\s/]+)@"),
        (
            "pass pwd secret token key authorization credential cookie cvv cvc card ssn",
            rf"(?i)(?:{_NAMES}){_ASSIGNED}",
        ),
    )
]
_CARD = re.compile(r"[3-6]\d{3}(?<![\w.-]\d{4})([ -]?)\d{4}\1\d{4}\1\d{4}(?![\w-])")
_PERSONAL = {
    "email": r"(?<![\w.+%-])[\w.+%-]+@[\w-]+(?:\.[\w-]+)+",
    "phone": r"(?<![\w.+-])(?:\+\d{1,3}(?:[ .-]?\(?\d\)?){7,12}|(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4})(?![\w-])",
    "iban": r"\b[A-Z]{2}\d{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b",
}


def is_secret_key(key: Any) -> bool:
    return type(key) is str and _is_secret_key(key[-80:], tuple(config().masking.keys))


@lru_cache(maxsize=4096)
def _is_secret_key(key: str, extra: tuple[str, ...]) -> bool:
    return bool(_SECRET_KEY.search(_snake(key))) or _snake(key) in map(_snake, extra)


def _snake(key: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).lower()


@lru_cache(maxsize=8)
def _nested(keys: tuple[str, ...]) -> list[str]:
    return [f".{'.'.join(map(_snake, key.replace('[*]', '').split('.')))}." for key in keys if "." in key]


@lru_cache(maxsize=8)
def _assignments(keys: tuple[str, ...]) -> re.Pattern[str]:
    """A configured field inside text: in JSON that a tool returned, or in an error. Text shows no nesting."""
    names = ("[_ -]?".join(map(re.escape, _snake(key.rpartition(".")[2]).split("_"))) for key in keys)
    return re.compile(rf"(?i)(?<![^\W_])(?:{'|'.join(names)}){_ASSIGNED}")


def under_secret(path: Sequence[Any]) -> bool:
    if any(map(is_secret_key, path)):
        return True
    if not (path and (fields := _nested(tuple(config().masking.keys)))):
        return False
    trail = f".{'.'.join(_snake(key[-80:]) for key in path if type(key) is str)}."
    return any(field in trail for field in fields)


def mask(value: Any, path: Sequence[Any] = ()) -> Any:
    """`path` is where the value lies in the state: anything under a secret's name is secret."""
    if under_secret(path):
        return _hidden(value)
    return _mask(_without_nested(value, tuple(path)) if _nested(tuple(config().masking.keys)) else value)


def _without_nested(value: Any, path: tuple[Any, ...]) -> Any:
    """Following paths is slower than looking at keys, so it is a pass of its own."""
    if type(value) is list:
        return [_without_nested(item, path) for item in value]
    if type(value) is not dict:
        return value

    def part_at(key: Any, part: Any) -> Any:
        return _hidden(part) if under_secret((*path, key)) else _without_nested(part, (*path, key))

    if _is_map(value):
        return {"$map": [[key, part_at(key, part)] for key, part in value["$map"]]}
    if "$object" in value:
        return {**value, "fields": _without_nested(value.get("fields"), path)}
    return {key: _without_nested(part, path) if key == "$set" else part_at(key, part) for key, part in value.items()}


def _is_map(value: dict[Any, Any]) -> bool:
    pairs = value.get("$map")
    return type(pairs) is list and all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs)


def _hidden(value: Any) -> Any:
    """That a secret is unset is worth seeing, and gives nothing away."""
    return value if value is None or type(value) is bool or value in ("", [], {}) else dict(MASKED)


def _mask(value: Any) -> Any:
    if type(value) is str:
        return mask_text(value)
    if type(value) is list:
        return [_mask(item) for item in value]
    if type(value) is not dict:
        return value
    if "$secret" in value:
        return dict(MASKED)
    if _is_map(value):
        return {"$map": [[_mask(key), mask(part, [key])] for key, part in value["$map"]]}
    if "$bytes" in value:
        return value
    return {mask_text(key): _hidden(part) if is_secret_key(key) else _mask(part) for key, part in value.items()}


def scrub(value: Any, path: Sequence[Any] = ()) -> Any:
    """Like `mask`, for a value that code will load: each secret leaves a blank of its own type. Takes msgpack too."""
    secret = under_secret(path)
    if type(value) is str:
        return MASKED_TEXT if secret and value else mask_text(value)
    if type(value) is bytes:
        return b"" if secret else mask_text(value.decode("latin-1")).encode("latin-1")
    if type(value) in (int, float):
        return type(value)() if secret else value
    inside = ["secret"] if secret else list(path)
    if type(value) in (list, tuple):
        return [scrub(item, inside) for item in value]
    if type(value) is dict and _is_map(value):
        return {"$map": [[scrub(key), scrub(part, [*inside, key])] for key, part in value["$map"]]}
    if type(value) is dict and "$object" in value and not secret:
        return {**value, "fields": scrub(value.get("fields"), path)}
    if type(value) is dict:
        named = ["secret"] * (value.get("type") == "constructor" and "Secret" in str(value.get("id")))
        return {
            mask_text(key) if type(key) is str else key: scrub(part, [*inside, key, *named * (key == "args")])
            for key, part in value.items()
        }
    if type(value) is msgpack.Ext and value.code != _ARRAY:
        content = msgpack.decode(value.data)
        if value.code in _OBJECTS:
            content[2] = scrub(content[2], ["secret"] if "Secret" in content[1] else inside)
        return msgpack.Ext(value.code, msgpack.encode(content if value.code in _OBJECTS else scrub(content, inside)))
    return value


def mask_text(text: str) -> str:
    if len(text) >= 7:
        text = _without_known_short(text) if len(text) < 32 else _without_known(text)
    rules = config().masking
    if rules.keys and (":" in text or "=" in text):
        text = _assignments(tuple(rules.keys)).sub(_blank, text)
    for custom in (*rules.patterns, *map(_PERSONAL.__getitem__, rules.personal)) if rules.personal else rules.patterns:
        text = re.sub(custom, lambda found: MASKED_TEXT if found[0] else "", text)
    return text


def _without_known(text: str) -> str:
    holds = text.lower().__contains__
    for clues, pattern in _PATTERNS:
        if any(map(holds, clues)):
            text = pattern.sub(_blank, text)
    return _CARD.sub(lambda found: MASKED_TEXT if _passes_luhn(found[0]) else found[0], text)


_without_known_short = lru_cache(maxsize=4096)(_without_known)  # keys and names, which repeat


def _blank(found: re.Match[str]) -> str:
    start, end = (position - found.start() for position in found.span(found.lastindex or 0))
    if found[found.lastindex or 0] in ("None", "null", "true", "false", "True", "False"):
        return found[0]
    return found[0][:start] + MASKED_TEXT + found[0][end:]


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


class MaskingFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        try:
            return mask_text(super().format(record))
        except Problem:  # the config that holds the patterns is itself broken
            return f"{record.levelname} {record.name}: withheld until agentdebug.toml can be read"
