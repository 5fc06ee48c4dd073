"""HTTP requests to a server that is not ours. Credentials go to its address and nowhere else."""

import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import requests
import urllib3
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
    """A server that limits its rate is asked again, a few times."""
    for pause in _THROTTLED_PAUSES:
        try:
            return read()
        except Refused as refusal:
            if refusal.code != TOO_MANY_REQUESTS:
                raise
        time.sleep(pause)
    return read()


class Remote:
    def __init__(self, session: requests.Session, base: str, secrets: Collection[str], deadline: float) -> None:
        self.base = base
        self.received = 0  # bytes
        self._session, self._secrets, self._deadline = session, secrets, deadline

    def json(self, path: str, body: Any = None, **query: Any) -> Any:
        """A GET, or a POST of `body`. `path` is quoted already."""
        data = despite_throttling(lambda: self._fetch(path, body, query))
        self.received += len(data)
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise Unavailable(f"{self.base} answered with something other than JSON. Check its address.") from None

    def _fetch(self, path: str, body: Any, query: Mapping[str, Any]) -> bytearray:
        until = time.monotonic() + self._deadline
        late = Unavailable(f"{self.base} took more than {self._deadline:g} s to answer, and was given up on.")
        try:
            with self._session.request(
                "GET" if body is None else "POST",
                self.base + path,
                params=query,
                json=body,
                timeout=(min(_CONNECT_SECONDS, self._deadline), self._deadline),
                allow_redirects=False,
                stream=True,
            ) as response:
                data = bytearray()
                while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
                    data += chunk
                    if time.monotonic() > until:
                        raise late
                    if len(data) > MAX_ANSWER_BYTES:
                        raise Unavailable(f"An answer from {self.base} is over {MAX_ANSWER_BYTES // 2**20} MB.")
        except (requests.ReadTimeout, urllib3.exceptions.ReadTimeoutError):
            raise late from None
        except (requests.RequestException, urllib3.exceptions.HTTPError, OSError) as error:
            raise Unavailable(f"{self.base} cannot be read: {self._safe(_cause(error))}.") from None
        if response.status_code >= 300:
            kind = _Forbidden if response.status_code in (401, 403) else Refused
            raise kind(self._refusal(response.status_code, data), response.status_code)
        return data

    def _refusal(self, code: int, data: bytearray) -> str:
        if code < 400:
            return f"{self.base} redirects elsewhere, and credentials are not sent on. Give the final address."
        if code in (401, 403):  # its words are left out, as they may repeat a part of the key
            if self._secrets:
                return f"{self.base} refuses the key (HTTP {code})."
            return f"{self.base} needs a key (HTTP {code}). Set api_key, or AGENTDEBUG_SOURCE_KEY for a command."
        said = " ".join(re.sub("<[^>]*>", " ", self._safe(data[:4096].decode(errors="replace"))).split())
        return f"{self.base} answered with HTTP {code}{': ' * bool(said)}{said[:200].rstrip('.')}."

    def _safe(self, text: str) -> str:
        return without(text, *self._secrets, *(secret.rpartition(" ")[2] for secret in self._secrets))


def _cause(error: BaseException) -> str:
    if isinstance(error, requests.ConnectTimeout):
        return "it does not accept a connection"
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or error).rstrip(".")


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Otherwise a redirect's body is read without a deadline, even where it is not followed."""


@contextmanager
def remote(base: str, headers: Mapping[str, str], deadline: float) -> Iterator[Remote]:
    """`base` holds no credentials: they are in `headers`. Each request ends after `deadline` seconds."""
    headers = {name: value.strip() for name, value in headers.items()}
    for name, value in headers.items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not (value.isascii() and value.isprintable()):
            raise BadInput(f"The header {name!r} for {base} has a character that HTTP does not allow.")
    with _Session() as session:
        session.trust_env = False  # no .netrc, and no proxy that could read the key
        session.proxies = get_environ_proxies(base) if base.startswith("https:") else {}
        session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True
        session.headers.update({"User-Agent": "agentdebug", "Accept": "application/json", **headers})
        yield Remote(session, base.rstrip("/"), list(headers.values()), deadline)
