"""Parses JSON, times and labels that a person typed. An error names the field by the argument `what`."""

import json
import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from typing import Any

from agentdebug.core.errors import BadInput

_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_LONGEST = timedelta(days=365_000)  # a date this far from now still exists


def parse_json(text: str, what: str) -> Any:
    def refuse(constant: str) -> None:
        raise BadInput(f'{what} is not valid JSON: write {constant} as {{"$float": "{float(constant)}"}}.')

    try:
        value = json.loads(text, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False).encode()
        return value
    except UnicodeEncodeError:
        raise BadInput(f"{what} holds half of a character: a lone surrogate such as \\ud800. Remove it.") from None
    except json.JSONDecodeError as error:
        hint = ' Text needs double quotes, as in "text".' if text.strip()[:1] not in '{["' else ""
        place = f"line {error.lineno}, column {error.colno}"
        raise BadInput(f"{what} is not valid JSON: {error.msg} at {place}.{hint}") from None
    except (ValueError, RecursionError):
        raise BadInput(f"{what} is too deeply nested or has too long a number.") from None


def json_or_text(text: str, what: str) -> Any:
    """Parses a field that mostly takes prose: valid JSON gives its value, and other text stays text.

    Text that starts like a JSON object, list or string has to be valid JSON. An empty field gives None.
    """
    text = text.strip().replace("\r\n", "\n")
    try:
        return parse_json(text, what) if text else None
    except BadInput:
        if text[0] in '{["':
            raise
        return text


def age_of(text: str) -> timedelta | None:
    """Returns the length of an age such as 30m or 2w, or None if the text is no age."""
    found = re.fullmatch(r"(\d{1,6}) ?([mhdw])", text.strip())
    return min(timedelta(**{_UNITS[found[2]]: int(found[1])}), _LONGEST) if found else None


def parse_age(text: str, what: str) -> timedelta:
    if (age := age_of(text)) is None:
        raise BadInput(f"{what} must be a number and a unit, such as 30m, 8h, 30d or 2w.")
    return age


def parse_time(text: str, what: str) -> datetime | None:
    """Parses an ISO time, or an age that counts back from now. A time without a zone is UTC."""
    if not text:
        return None
    try:
        moment = datetime.now(UTC) - age if (age := age_of(text)) is not None else datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise BadInput(f"{what} must be an age such as 30m, 6h or 7d, or a time such as 2026-03-01T14:00.") from None


def parse_end(text: str, what: str) -> datetime | None:
    """Parses the end of a period, and returns the first moment after it. A date alone includes that whole day."""
    moment = parse_time(text, what)
    try:
        date.fromisoformat(text)
        return moment and moment + timedelta(days=1)
    except (ValueError, OverflowError):
        return moment


def parse_labels(entries: Iterable[str], what: str) -> dict[str, str]:
    """Parses entries that are written name=value into a dict."""
    labels = {}
    for entry in filter(str.strip, entries):
        name, equals, value = entry.partition("=")
        if not equals or not name.strip():
            raise BadInput(f"Write {what} as name=value, not {entry!r}.")
        labels[name.strip()] = value.strip()
    return labels


def parse_context(text: str) -> dict[str, Any] | None:
    """Parses a graph's runtime context, which is a JSON object. An empty field gives None."""
    context = parse_json(text, "The context") if text.strip() else None
    if context is not None and type(context) is not dict:
        raise BadInput('The context must be a JSON object, such as {"account_id": "acct-7"}.')
    return context
