"""Writes log lines as text or as JSON, with secrets masked in both."""

import json
import logging
import logging.config
import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from django.http import HttpRequest, HttpResponse

from agentdebug.core.errors import Problem
from agentdebug.masking import MASKED_TEXT, MaskingFormatter, is_secret_key, mask, mask_text

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "request"}
_OWN_KEYS = ("AGENTDEBUG_AUDIT_KEY", "AGENTDEBUG_MODEL_KEY")
_REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_request_id: ContextVar[str] = ContextVar("request_id", default="")
logger = logging.getLogger("agentdebug.requests")


def configure(settings: dict[str, Any]) -> None:
    """Sets logging up. It also logs warnings and the errors of threads, which would otherwise be printed unmasked."""
    logging.config.dictConfig(settings)
    logging.captureWarnings(True)
    threading.excepthook = _log_uncaught


def _log_uncaught(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        logging.getLogger("agentdebug").error("A thread ended with an error.", exc_info=failure.exc_value)


def _without_environment(text: str) -> str:
    """Hides the values of this process's secret variables, which masking might not recognise by their form."""
    for name, value in os.environ.items():
        if len(value) > 6 and value in text and name != "PWD" and (name in _OWN_KEYS or is_secret_key(name)):
            text = text.replace(value, MASKED_TEXT)
    return text


class TextFormatter(MaskingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return _without_environment(super().format(record))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
        }
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD and name not in line}
        fields = {"message": record.getMessage(), **fields}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if request_id := _request_id.get():
            fields["request_id"] = request_id
        try:
            line |= mask({name: _plain(value) for name, value in fields.items()})
        except Problem:  # the config that holds the patterns is itself broken
            line["message"] = "withheld until agentdebug.toml can be read"
        return json.dumps(line)


def _plain(value: Any) -> Any:
    return value if value is None or type(value) in (bool, int, float) else _without_environment(str(value))


class RequestLogMiddleware:
    """Gives each request an id, and logs the request.

    The query is left out, because it holds thread ids, searches and sign-on codes.
    """

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        given = request.META.get("HTTP_X_REQUEST_ID", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        named, started = _request_id.set(request_id), time.perf_counter()
        try:
            response = self._get_response(request)
            response.headers["X-Request-Id"] = request_id
            if logger.isEnabledFor(logging.INFO) and not request.path.startswith(("/static/", "/healthz")):
                _log(request, response, time.perf_counter() - started)
            return response
        finally:
            _request_id.reset(named)


def _log(request: HttpRequest, response: HttpResponse, seconds: float) -> None:
    user = getattr(request, "auth", None) or getattr(request, "_cached_user", None)  # without asking the database
    path = mask_text(request.path).encode("unicode_escape").decode()
    fields = {
        "method": request.method,
        "path": path,
        "status": response.status_code,
        "ms": round(seconds * 1000, 1),
        "user": getattr(user, "name", None),
        "client": request.META["REMOTE_ADDR"],
    }
    logger.info("%s %s %s", request.method, path, response.status_code, extra=fields)
