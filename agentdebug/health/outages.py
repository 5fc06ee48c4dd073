"""Answers 503 with a reason, in place of a server error, while agentdebug's own database is down or full."""

import logging
from collections.abc import Callable
from typing import Any

from django.db import connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.loader import render_to_string

from agentdebug.runs.leases import OUTAGES
from agentdebug.web.shortcuts import target_of

_DOWN = "agentdebug's own database did not answer. Once it is back, see whether this went through before you repeat it."
_FULL = "The disk of agentdebug's own database is full, so this was not done. Free some space and try again."
logger = logging.getLogger(__name__)


class OutageMiddleware:
    """Turns an outage of the database into a 503.

    List it after AuthenticationMiddleware, and before any middleware that asks who the user is.
    """

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        return self._get_response(request)

    def process_view(self, request: HttpRequest, *_: Any) -> HttpResponse | None:
        try:
            bool(request.user.is_authenticated)  # an error in another middleware would never reach us
        except OUTAGES as error:
            return self.process_exception(request, error)
        return None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, OUTAGES):
            return None
        cause = str(error).strip().partition("\n")[0]
        logger.error("Our own database failed a request: %s", cause)
        if not connection.in_atomic_block:  # after a failover, it may lead to a server that only reads
            connection.close()
        message = _FULL if "disk is full" in cause or "No space left" in cause else _DOWN
        if request.path.startswith("/api/"):
            return JsonResponse({"detail": message}, status=503, headers={"Retry-After": "5"})
        template = "problem.html" if target_of(request) is None else "_problem.html"
        page = render_to_string(template, {"title": "No answer", "problem": message})  # the frame needs the database
        return HttpResponse(page, status=503, headers={"Retry-After": "5"})
