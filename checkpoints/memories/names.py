"""Masks and seals the names in long-term memory. A namespace or key can be a secret, such as a mail address."""

import base64
import hashlib

from Crypto.Cipher import AES
from django.conf import settings

from agentdebug.core.errors import NotFound
from agentdebug.masking import mask_text

_SEALED = "~~"
_TAG_BYTES = 16


def shown(name: str) -> str:
    """Returns the name masked.

    It is masked whole for a secret that spans labels, and then label by label for a secret that a dot would hide.
    """
    return ".".join(map(mask_text, mask_text(name).split(".")))


def reference(name: str) -> str:
    """Returns what stands for the name in a link or a request. A name that is masked is sealed."""
    if shown(name) == name and not name.startswith(_SEALED):
        return name
    sealed, tag = AES.new(_key(), AES.MODE_SIV).encrypt_and_digest(name.encode())
    return _SEALED + base64.urlsafe_b64encode(tag + sealed).decode().rstrip("=")


def referred(text: str) -> str:
    """Returns the name that a reference stands for."""
    if not text.startswith(_SEALED):
        return text.encode(errors="replace").decode()
    try:
        data = base64.urlsafe_b64decode(text.removeprefix(_SEALED) + "==")
        return AES.new(_key(), AES.MODE_SIV).decrypt_and_verify(data[_TAG_BYTES:], data[:_TAG_BYTES]).decode()
    except ValueError:
        raise NotFound("This server did not make that reference. List the namespace again to get a new one.") from None


def _key() -> bytes:
    return hashlib.sha256(b"memory names " + settings.SECRET_KEY.encode()).digest()
