"""Finds the values that point to an object in S3: a URI, or a dict with a URI or with a bucket and a key."""

import base64
import re
from collections.abc import Iterator
from typing import NamedTuple

from checkpoints.history.values import Path, Value, children, fields_of

_URI = re.compile(r"s3[an]?://([\w.-]{1,255})/(.{1,1024})", re.ASCII)
_NOISE = re.compile(r"^s3|[^a-z0-9]")
_MAX_FIELDS = 30
_URI_NAMES = ("uri", "url", "", "location", "path", "ref", "pointer")
_DIGEST_NAMES = ("sha256", "checksumsha256", "checksum", "digest", "hash", "hashvalue")
_SIZE_NAMES = ("size", "sizebytes", "bytes", "contentlength")


class Pointer(NamedTuple):
    """An object in S3, with whatever the state says of its version, size and digest."""

    bucket: str
    key: str
    version: str | None = None
    size: int | None = None
    sha256: str | None = None  # in hex

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def target(self) -> tuple[str, str, str | None]:
        return self.bucket, self.key, self.version


def pointer_of(value: Value) -> Pointer | None:
    """Returns the object that the value points to, or None if it is no pointer."""
    if type(value) is str:
        return Pointer(*found.groups()) if (found := _URI.fullmatch(value)) else None  # type: ignore[arg-type]
    fields = fields_of(value)
    if not fields or len(fields) > _MAX_FIELDS:
        return None
    named = {_NOISE.sub("", str(key).lower()): part for key, part in fields.items()}
    uris = [named[name] for name in _URI_NAMES if type(named.get(name)) is str]
    if type(named.get("bucket")) is type(named.get("key")) is str:
        uris.append(f"s3://{named['bucket']}/{named['key']}")
    if not (pointer := next(filter(None, map(pointer_of, uris)), None)):
        return None
    return pointer._replace(
        version=version if type(version := named.get("versionid")) is str and version else None,
        size=next((size for name in _SIZE_NAMES if type(size := named.get(name)) is int and 0 <= size < 2**63), None),
        sha256=next(filter(None, (_digest(named.get(name)) for name in _DIGEST_NAMES)), None),
    )


def _digest(text: Value) -> str | None:
    """Returns a SHA-256 digest in hex, or None if the text is none. S3's own checksums are in base64."""
    text = re.sub(r"(?i)^sha-?256[:=-]", "", text) if type(text) is str else ""
    if re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return str(text.lower())
    return base64.b64decode(text).hex() if re.fullmatch(r"[A-Za-z0-9+/]{43}=", text) else None


def pointers_in(value: Value, path: Path = (), *, budget: int | None = None) -> Iterator[tuple[Path, Pointer]]:
    """Yields each pointer in a value with its path, in document order. At most `budget` parts are looked at."""
    stack, looked = [(path, value)], 0
    while stack and (budget is None or (looked := looked + 1) <= budget):
        path, item = stack.pop()
        if pointer := pointer_of(item):
            yield path, pointer
        for key, part in reversed((children(item) or [])[:budget]):
            if not (pointer and type(part) is str and part.endswith(f"/{pointer.key}")):  # its own URI
                stack.append(((*path, key), part))
