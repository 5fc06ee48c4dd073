"""Model fields that encrypt what agentdebug keeps of an encrypted thread.

The key is derived from LANGGRAPH_AES_KEY, or else from agentdebug's secret key.
"""

import base64
import hmac
import json
from typing import Any

from Crypto.Cipher import AES
from django.conf import settings
from django.db import models

from agentdebug.core.environment import aes_key
from agentdebug.core.fields import AnyText, JsonText

NO_KEY = "It is encrypted, and this process lacks the key. Set LANGGRAPH_AES_KEY to the key that it was stored with."
_MARK = "\uffffkey "  # no escaped text and no JSON begins like this


class _Encrypted(str):
    """Marks text that is already encrypted, so that a field stores it unchanged."""


def _keys() -> dict[str, bytes]:
    """Returns the keys that this process has, by their ids. The first is the one to encrypt with."""
    given = filter(None, (aes_key(), settings.SECRET_KEY.encode()))
    keys = (hmac.digest(key, b"agentdebug fields", "sha256") for key in given)
    return {hmac.digest(key, b"id", "sha256").hex()[:16]: key for key in keys}


def key_id() -> str:
    """Returns the id of the key that this process encrypts with."""
    return next(iter(_keys()))


def has_key(key: str) -> bool:
    """Returns whether this process has the key with this id."""
    return key in _keys()


def encrypted(value: Any) -> str:
    """Encrypts a value for a private field. Equal values encrypt alike, so the database can still group them."""
    name, key = next(iter(_keys().items()))
    data, tag = AES.new(key, AES.MODE_SIV).encrypt_and_digest(json.dumps(value).encode())
    return _Encrypted(f"{_MARK}{name} {base64.b64encode(tag + data).decode()}")


def _decrypted(stored: str, otherwise: Any) -> Any:
    name, _, text = stored.removeprefix(_MARK).partition(" ")
    if (key := _keys().get(name)) is None:
        return otherwise
    data = base64.b64decode(text)
    return json.loads(AES.new(key, AES.MODE_SIV).decrypt_and_verify(data[16:], data[:16]))


def as_stored(row: models.Model, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the changes with the values of private fields encrypted, if the row has an `encrypted_with`.

    Use it with a queryset's `update`, which does not encrypt as `save` does.
    """
    return {name: _as_stored(row, name, value) for name, value in changes.items()}


def _as_stored(row: models.Model, name: str, value: Any) -> Any:
    is_private = isinstance(row._meta.get_field(name), PrivateText | PrivateJson)
    return encrypted(value) if value and is_private and getattr(row, "encrypted_with", "") else value


class PrivateText(AnyText):
    """A text field that may quote a thread. It is encrypted in a row that has an `encrypted_with`."""

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        return _as_stored(model_instance, self.name, super().pre_save(model_instance, add))

    def get_prep_value(self, value: Any) -> Any:
        return str(value) if isinstance(value, _Encrypted) else super().get_prep_value(value)

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        return _decrypted(value, NO_KEY) if value and value.startswith(_MARK) else super().from_db_value(value)


class PrivateJson(JsonText):
    """A JSON field that may quote a thread.

    It is encrypted in a row that has an `encrypted_with`. Without its key, it reads as its default.
    """

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        return _as_stored(model_instance, self.name, super().pre_save(model_instance, add))

    def get_prep_value(self, value: Any) -> str | None:
        return str(value) if isinstance(value, _Encrypted) else super().get_prep_value(value)

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        if value and value.startswith(_MARK):
            return _decrypted(value, self.get_default())
        return super().from_db_value(value)
