"""Sets the headers of every page, and turns a raised `Problem` into a page that explains it."""

from collections.abc import Callable

from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.cache import patch_vary_headers
from django_htmx.http import HttpResponseClientRefresh

from agentdebug.core import priority
from agentdebug.core.errors import Problem
from agentdebug.web.shortcuts import explain, target_of

_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'; form-action 'self'"


class PageMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        with priority.serving(may_pause=request.method == "GET"):  # any other may mask inside a transaction
            response = self._get_response(request)
        if target_of(request) is not None and response.get("Location", "").startswith(reverse("sign-in")):
            response = HttpResponseClientRefresh()  # the session has ended; do not put the form in a fragment
        response.headers["Content-Security-Policy"] = _POLICY
        response.headers["Cache-Control"] = "no-store"
        patch_vary_headers(response, ["HX-Request", "HX-Target"])
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return explain(request, str(error), error.status) if isinstance(error, Problem) else None
