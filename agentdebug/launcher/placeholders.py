"""Prepares a project's `.env` for the sandbox: each name stays, and a value that may be secret gets a placeholder."""

import re
from collections.abc import Mapping

from agentdebug.masking import is_secret_key, mask_text

_WORD = "unused"
_SECRET_NAME = re.compile(
    r"(?i)secret|passw|credential|apikey|(?:key|token|creds?|psk|pwd)(?![a-z])|(?<![a-z])(?:keys|tokens|pass|pw|pat|dsn|webhook|hook|auth|salt|pepper|private"
    r"|cert|signature|signing|session|bearer|jwt|sid|licen[sc]e|headers|sas)(?![a-z])"
)
_ALWAYS_SECRET = re.compile(r"(?i)(?<![a-z])(?:pass|pw|pin|key|pat)$")  # even if it is a small number
_SETTING = re.compile(r"(?i)\d{1,6}(?:\.\d+)?|true|false|yes|no|on|off|none|[HRE]S\d{3}")
_PREFIX = re.compile(
    r"(?:sk-(?:ant-|proj-|lf-|or-)?|pk-lf-|[sr]k_(?:live|test)_|tvly-|gsk_|gh[pousr]_|xox[abprs]-|hf_)?"
)
_RANDOM = re.compile(
    r"(?=[A-Za-z+=]*\d)(?=[\d+=]*[A-Za-z])[A-Za-z\d+=]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
_URL = re.compile(r"(?s)([a-zA-Z][\w+.-]*://)(.*@)?([^/?#]*)([^?#]*)(.*)")
_LOGIN = re.compile(r"^[\w.-]{1,64}[:/]\S+@(?:tcp\(|unix\(|/|[\w.-]+[:/]|[A-Za-z]\w*$)")  # as MySQL and Oracle write it
_HARMLESS_OPTIONS = {"sslmode", "ssl", "api-version", "driver", "charset", "replicaSet", "retryWrites", "options"}


def with_placeholders(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: _stand_in(name, value) for name, value in variables.items() if name != "LANGGRAPH_AES_KEY"}


def _stand_in(name: str, value: str) -> str:
    named_secret = (
        is_secret_key(name)
        or bool(_ALWAYS_SECRET.search(name))
        or bool(_SECRET_NAME.search(name) and not _SETTING.fullmatch(value))
    )
    if url := _URL.fullmatch(value):
        return _url_without_secrets(*url.groups(""), whole=named_secret)
    if value and (named_secret or mask_text(value) != value or _RANDOM.search(value) or _LOGIN.search(value)):
        return _like(value)
    return value


def _like(secret: str) -> str:
    """Returns a placeholder of the same kind and length, which is what a project's own checks look at."""
    if secret.isdecimal():
        return "0" * len(secret)
    if secret[0] in "{[":
        return "{}" if secret[0] == "{" else "[]"
    body = secret.rstrip("=")
    start = (_PREFIX.match(secret) or [""])[0] + _WORD
    return start.ljust(len(body), "0") + "=" * min(2, len(secret) - len(body))


def _url_without_secrets(scheme: str, user: str, host: str, path: str, rest: str, *, whole: bool) -> str:
    """Returns a URL of the same server with placeholders. With `whole`, the path is secret too, as a webhook's is."""
    name, colon, _ = user.partition(":")
    credentials = user and (f"{_RANDOM.sub(_WORD, name)}:{_WORD}@" if colon else f"{_WORD}@")
    parts = path.split("/")
    path = "/".join(
        _WORD if part and (whole or _RANDOM.search(part) or mask_text(part) != part) else part for part in parts
    )
    options = [pair.partition("=") for pair in rest.partition("#")[0].removeprefix("?").split("&") if pair]
    query = "&".join(
        f"{key}={value if key in _HARMLESS_OPTIONS else _WORD}" for key, equals, value in options if equals
    )
    return f"{scheme}{credentials}{host.partition(';')[0].partition(',password')[0]}{path}{'?' * bool(query)}{query}"
