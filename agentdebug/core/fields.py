"""Model fields for text from threads, which may hold what PostgreSQL's text and jsonb refuse."""

import hashlib
import json
import re
from typing import TYPE_CHECKING, Any

from django.db import models

if TYPE_CHECKING:
    _Text = models.TextField[str, str]
    _Any = models.Field[Any, Any]
else:
    _Text = models.TextField
    _Any = models.Field

_UNSTORABLE = re.compile("[\0\ud800-\udfff\uffff]")
_ESCAPED = re.compile("\uffff([0-9a-f]{4})")


def escaped(text: str) -> str:
    """Returns the text with NUL and lone surrogates escaped, so that any database can store it."""
    return _UNSTORABLE.sub(lambda found: f"\uffff{ord(found[0]):04x}", text)


def unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text) if "\uffff" in text else text


class AnyText(_Text):
    """A text field that can hold any Python string. NUL and lone surrogates are stored escaped."""

    def get_prep_value(self, value: Any) -> Any:
        return value and escaped(value)

    def from_db_value(self, value: str | None, *_: Any) -> str | None:
        return value and unescaped(value)


class JsonText(_Any):
    """A JSON field that is stored as text, so that the order of keys and NUL survive."""

    def get_internal_type(self) -> str:
        return "TextField"

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None and self.null else json.dumps(value)

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        return None if value is None else json.loads(value)


def key_of(*parts: str) -> str:
    """Returns a short digest of the parts, to index in place of text that is too long for an index."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
