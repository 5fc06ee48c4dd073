"""What all pages share: headers, the frame, and the page that explains a problem."""

from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import render
from django.urls import reverse
from django.utils.cache import patch_vary_headers
from django_htmx.http import HttpResponseClientRefresh

from agentdebug import courtesy
from agentdebug.access import reach
from agentdebug.access.places import Place
from agentdebug.access.roles import allowed, may, user_of
from agentdebug.errors import BadInput, Problem

_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'; form-action 'self'"
_PAGES = {
    "inbox": "inbox",
    "threads": "threads thread reveal memories memory-item",
    "sandbox": "forks fork new-fork compare-fork export-fork replays replay",
    "repairs": "repairs repair resume new-repair new-resume batch new-batch"
    " protection retention keep prune shapes report",
    "ledger": "ledger operation",
    "health": "health",
    "audit": "audit",
}
_SECTIONS = {page: section for section, pages in _PAGES.items() for page in pages.split()}
_TITLES = {400: "That cannot be done", 403: "Not allowed", 404: "Not found", 409: "Not now", 503: "No answer"}


class PageMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        with courtesy.serving():
            response = self._get_response(request)
        if target_of(request) is not None and response.get("Location", "").startswith(reverse("sign-in")):
            response = HttpResponseClientRefresh()  # the session has ended; do not put the form in a fragment
        response.headers["Content-Security-Policy"] = _POLICY
        response.headers["Cache-Control"] = "no-store"
        patch_vary_headers(response, ["HX-Request", "HX-Target"])
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return explain(request, str(error), error.status) if isinstance(error, Problem) else None


def explain(request: HttpRequest, message: str, status: int) -> HttpResponse:
    template = "problem.html" if target_of(request) is None else "_problem.html"
    return render(request, template, {"title": _TITLES[status], "problem": message}, status=status)


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return explain(request, "There is no page at this address.", 404)


def stale_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    return explain(request, "This form is from an earlier sign-in. Go back, reload the page and try again.", 403)


def target_of(request: HttpRequest) -> str | None:
    """The id of the element that htmx will fill; None if a whole page is wanted."""
    htmx = getattr(request, "htmx", None)
    return None if not htmx or htmx.history_restore_request else htmx.target or ""


def frame(request: HttpRequest) -> dict[str, Any]:
    signed_in = getattr(request, "user", None) and request.user.is_authenticated
    names = reach.sources(user_of(request), in_part=True) if signed_in else []
    match = request.resolver_match
    asked = (match.kwargs.get("source") if match else None) or request.GET.get("source")
    current = asked if asked in names else next(iter(names), None)
    return {
        "demo": settings.DEMO,
        # About the source or thread that the page shows.
        "can_operate": cache(lambda: may(request, "operator")),
        "can_reveal": cache(lambda: may(request, "reveal")),
        "sees_everything": signed_in and user_of(request).has_role("viewer"),
        "section": _SECTIONS.get(match.url_name or "" if match else ""),
        "source_names": names,
        "current_source": current,
        "sees_source": current and allowed(user_of(request), "viewer", Place(current)),
    }


def link(name: str, *args: str | int, **query: Any) -> str:
    """A URL with the query values that are set."""
    wanted = {key: value for key, value in query.items() if value not in (None, "", False) or key == "id"}
    given = urlencode(wanted, doseq=True, errors="replace")
    return reverse(name, args=args) + (f"?{given}" if given else "")


def whole_number(request: HttpRequest, name: str, form: QueryDict | None = None) -> int:
    """From the query, unless a form is given."""
    text = (request.GET if form is None else form).get(name) or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 18):
        raise BadInput(f"{name} must be a whole number.")
    return int(text)
