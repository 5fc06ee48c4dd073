"""The HTTP client for every server that is not ours: sources, S3, live models and the alerts' webhook."""

import json
import os
import re
import ssl
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies

from agentdebug.core.addresses import without
from agentdebug.core.errors import BadInput, Rejected, Unavailable

MAX_ANSWER_BYTES = 512 * 2**20
_CONNECT_SECONDS = 5
_CHUNK_BYTES = 2**18
TOO_MANY_REQUESTS = 429
_THROTTLED_PAUSES = (0.2, 0.5, 1.0)

T = TypeVar("T")


class Refused(Unavailable):
    """The server answered with an error."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code)


class _Forbidden(Refused, Rejected):
    pass


def despite_throttling(read: Callable[[], T]) -> T:
    """Returns what `read` gives. A server that limits its rate is asked again, a few times."""
    for pause in _THROTTLED_PAUSES:
        try:
            return read()
        except Refused as refusal:
            if refusal.code != TOO_MANY_REQUESTS:
                raise
        time.sleep(pause)
    return read()


def authorities() -> str | bool:
    """Returns the file of the certificate authorities that we trust, or True for those that come with requests."""
    return os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile or True


class Client:
    """Sends requests to one server. It follows no redirect and reads no .netrc, so a key goes nowhere else.

    `name` stands for the server in messages. It has `seconds` for each step of an answer. Only a `proxied` client
    obeys the environment's proxy variables.
    """

    def __init__(self, name: str, seconds: float, *, proxied: bool, retries: urllib3.Retry | int = 0) -> None:
        self.name, self.seconds, self._proxied = name, seconds, proxied
        self._session = _Session()
        self._session.trust_env = False
        self._session.verify = authorities()
        self._session.headers["User-Agent"] = "agentdebug"
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retries))

    def send(self, method: str, url: str, headers: Mapping[str, str], **options: Any) -> "Answer":
        """Returns as soon as the answer's headers have come. `options` are `params`, `json` or `data`."""
        timeout = min(_CONNECT_SECONDS, self.seconds), self.seconds
        with self.explained("cannot be reached"):
            options |= {"proxies": get_environ_proxies(url) if self._proxied else {}, "allow_redirects": False}
            return Answer(
                self, self._session.request(method, url, headers=headers, timeout=timeout, stream=True, **options)
            )

    def close(self) -> None:
        self._session.close()

    def late(self, seconds: float) -> Unavailable:
        return Unavailable(f"{self.name} took more than {seconds:g} s to answer, and was given up on.")

    @contextmanager
    def explained(self, failure: str) -> Iterator[None]:
        """Turns an error into a message. The error's own text is left out, as it may hold the URL or a key."""
        handled = sys.exception()
        try:
            yield
        except (requests.RequestException, urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            chain = list(_causes(error, handled))
            cause = getattr(chain[-1], "strerror", None) or type(chain[-1]).__name__
            if any(isinstance(each, urllib3.exceptions.ReadTimeoutError) for each in chain):
                raise self.late(self.seconds) from None
            if isinstance(chain[-1], ssl.SSLError):
                cause = getattr(chain[-1], "reason", None) or "no handshake"
                failure, advice = (
                    "cannot be reached over TLS",
                    " For a private certificate authority, set SSL_CERT_FILE.",
                )
                raise Unavailable(f"{self.name} {failure} ({cause}).{advice}") from None
            if any(isinstance(each, urllib3.exceptions.ConnectTimeoutError) for each in chain):
                failure = "does not accept a connection"
            raise Unavailable(f"{self.name} {failure} ({cause}).") from None


def _causes(error: BaseException | None, earlier: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and what led to it, short of the `earlier` one that was being handled all along."""
    while error and error is not earlier:
        yield error
        error = error.__cause__ or error.__context__


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Names no target. Otherwise a redirect's body is read without a deadline, even where it is not followed."""


class Answer:
    """A server's answer, whose body has not been read yet. Close it."""

    def __init__(self, client: Client, response: requests.Response) -> None:
        self._client, self._response = client, response
        self.status, self.headers = response.status_code, response.headers

    def chunks(self, seconds: float | None = None, *, unzip: bool = True) -> Iterator[bytes]:
        """Yields the body as it comes. With `seconds`, all of it has to come in that time."""
        started = time.monotonic()
        with self._client.explained("broke off its answer"):
            while chunk := self._response.raw.read1(_CHUNK_BYTES, decode_content=unzip):
                yield chunk
                if seconds and time.monotonic() - started > seconds:
                    raise self._client.late(seconds)

    def opening(self, limit: int, *, unzip: bool = True) -> bytes:
        """Returns the body, or its first `limit` bytes if it is longer."""
        data = bytearray()
        for chunk in self.chunks(self._client.seconds, unzip=unzip):
            data += chunk
            if len(data) >= limit:
                break
        del data[limit:]
        return bytes(data)

    def close(self) -> None:
        self._response.close()


class Remote:
    """A source that is read through a JSON API."""

    def __init__(self, client: Client, headers: Mapping[str, str]) -> None:
        self.base = client.name
        self.received = 0  # bytes
        self._client, self._secrets = client, list(headers.values())
        self._headers = {"Accept": "application/json", **headers}

    def json(self, path: str, body: Any = None, **query: Any) -> Any:
        """Sends a GET, or a POST of `body`, and returns the answer's JSON. `path` is quoted already."""
        data = despite_throttling(lambda: self._fetch(path, body, query))
        self.received += len(data)
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise Unavailable(f"{self.base} answered with something other than JSON. Check its address.") from None

    def _fetch(self, path: str, body: Any, query: Mapping[str, Any]) -> bytes:
        method = "GET" if body is None else "POST"
        with closing(self._client.send(method, self.base + path, self._headers, params=query, json=body)) as answer:
            data = answer.opening(MAX_ANSWER_BYTES + 1)
        if len(data) > MAX_ANSWER_BYTES:
            raise Unavailable(f"An answer from {self.base} is over {MAX_ANSWER_BYTES // 2**20} MB.")
        if answer.status >= 300:
            kind = _Forbidden if answer.status in (401, 403) else Refused
            raise kind(self._refusal(answer.status, data), answer.status)
        return data

    def _refusal(self, code: int, data: bytes) -> str:
        if code < 400:
            return f"{self.base} redirects elsewhere, and credentials are not sent on. Give the final address."
        if code in (401, 403):  # its words are left out, as they may repeat a part of the key
            if self._secrets:
                return f"{self.base} refuses the key (HTTP {code})."
            return f"{self.base} needs a key (HTTP {code}). Set api_key, or AGENTDEBUG_SOURCE_KEY for a command."
        keys = (secret.rpartition(" ")[2] for secret in self._secrets)
        text = without(data[:4096].decode(errors="replace"), *self._secrets, *keys)
        said = " ".join(re.sub("<[^>]*>", " ", text).split())
        return f"{self.base} answered with HTTP {code}{': ' * bool(said)}{said[:200].rstrip('.')}."


@contextmanager
def remote(base: str, headers: Mapping[str, str], deadline: float) -> Iterator[Remote]:
    """Opens a source's API. `base` holds no credentials: they are in `headers`."""
    headers = {name: value.strip() for name, value in headers.items()}
    for name, value in headers.items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not (value.isascii() and value.isprintable()):
            raise BadInput(f"The header {name!r} for {base} has a character that HTTP does not allow.")
    # Without TLS, a proxy could read the key.
    with closing(Client(base.rstrip("/"), deadline, proxied=base.startswith("https:"))) as client:
        yield Remote(client, headers)
