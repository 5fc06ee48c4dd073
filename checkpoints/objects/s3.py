"""GET requests to S3. botocore only signs them: its client would look for other credentials and follow redirects."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from agentdebug import config
from agentdebug.config.variables import expand
from agentdebug.core import databases
from agentdebug.core.errors import BadInput, Denied, NotFound, Problem, Unavailable
from agentdebug.core.extras import require_extra
from agentdebug.core.http import Client
from checkpoints.history.pointers import Pointer

_MISSING = {"NoSuchVersion": "no longer has this version of the object", "NoSuchBucket": "has no such bucket"}


class Bucket(NamedTuple):
    url: str  # keys go after it
    region: str
    credentials: tuple[str, str, str | None] | None


def bucket_for(pointer: Pointer, source: str) -> Bucket:
    """Returns the configured bucket that may serve this pointer. Anyone may have written the pointer's text."""
    name, table = pointer.bucket, f"[buckets.{pointer.bucket}]"
    if (settings := config.config().buckets.get(name)) is None:
        raise Denied(f"The bucket {name!r} is not configured, so it is not read. Add {table} to agentdebug.toml.")
    if settings.sources and source not in settings.sources:
        raise Denied(f"{table} is not open to the threads of {source!r}.")
    if settings.prefixes and not pointer.key.startswith(tuple(expand(settings.prefixes, table))):
        raise Denied(f"This key starts with none of the prefixes in {table}.")
    # A server or a proxy may tidy such a path into another one.
    if {"", ".", ".."} & set(re.split(r"[/\\]", unquote(pointer.key))) or re.search(r"[\0-\x1f]", pointer.key):
        raise Denied("This key has an empty part, a . or .. or a control character, so it is not read.")
    region, endpoint = expand([settings.region, settings.endpoint], table)
    endpoint = (endpoint or f"https://s3.{region}.amazonaws.com").rstrip("/")
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
        raise BadInput(f"The endpoint of {table} must read like https://host:port, without credentials.")
    given = expand([settings.access_key_id, settings.secret_access_key, settings.session_token], table)
    key_id, secret, token = (part and part.strip() for part in given)
    if not all(part.isascii() and part.isprintable() for part in (region, key_id, secret, token) if part):
        raise BadInput(f"The region or a key of {table} has a character that cannot be sent.")
    url = f"{endpoint}/{name}" if settings.addressing == "path" else endpoint.replace("://", f"://{name}.", 1)
    return Bucket(url, region, (key_id, secret, token) if key_id else None)


class Stream:
    """An object's bytes as they are stored, or only the `first` of them. Close it."""

    def __init__(self, bucket: Bucket, pointer: Pointer, *, first: int | None = None) -> None:
        self._where = "{0.scheme}://{0.netloc}".format(urlsplit(bucket.url))
        url = f"{bucket.url}/{quote(pointer.key, errors='replace')}"
        url += f"?versionId={quote(pointer.version, safe='', errors='replace')}" if pointer.version else ""
        headers = _signed(bucket, url, {"Range": f"bytes=0-{first - 1}"} if first else {})
        with closing(Client(self._where, databases.DEADLINE_SECONDS, proxied=False)) as client:
            self._answer = client.send("GET", url, {**headers, "Accept-Encoding": "identity"})
        status, self.headers = self._answer.status, self._answer.headers
        self._empty = status == 416 and first is not None  # an empty object has no first byte
        if status not in (200, 206) and not self._empty:
            with closing(self):
                raise self._refusal(status, self.opening(4096), bucket)

    @property
    def size(self) -> int | None:
        """The size of the whole object, if the server said it."""
        if self._empty:
            return 0
        whole = self.headers.get("Content-Range" if self._answer.status == 206 else "Content-Length", "")
        return int(found[1]) if (found := re.search(r"(?:^|/)(\d{1,18})$", whole, re.ASCII)) else None

    def chunks(self, seconds: float | None = None) -> Iterator[bytes]:
        return iter(()) if self._empty else self._answer.chunks(seconds, unzip=False)

    def opening(self, limit: int) -> bytes:
        """Returns the first `limit` bytes, even from a server that ignores the range."""
        return b"" if self._empty else self._answer.opening(limit, unzip=False)

    def __iter__(self) -> Iterator[bytes]:
        return self.chunks()

    def close(self) -> None:
        self._answer.close()

    def _refusal(self, status: int, body: bytes, bucket: Bucket) -> Problem:
        """Explains an error of S3 by its code alone, since its text names the access key."""
        code = found[1].decode() if (found := re.search(rb"<Code>([A-Za-z]{1,40})</Code>", body)) else f"HTTP {status}"
        if status < 400 or code == "AuthorizationHeaderMalformed":
            return Unavailable(f"{self._where} sends us elsewhere, which is not followed. Check endpoint and region.")
        if status == 404:
            return NotFound(f"{self._where} {_MISSING.get(code, 'has no such object. It may have expired')}.")
        if code == "InvalidObjectState":
            return Unavailable("The object is archived. Restore it in S3 first.")
        if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
            what = "refuses the key" if bucket.credentials else "needs access_key_id and secret_access_key"
            return Unavailable(f"{self._where} {what} ({code}).")
        return Unavailable(f"{self._where} answered with {code}.")


def _signed(bucket: Bucket, url: str, headers: dict[str, str]) -> dict[str, str]:
    require_extra("s3", "Reading from S3")
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest("GET", url, headers)
    if bucket.credentials:
        S3SigV4Auth(Credentials(*bucket.credentials), "s3", bucket.region).add_auth(request)
    return dict(request.headers.items())
