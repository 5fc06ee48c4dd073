"""Helps views to build links, find htmx's target, and show the page that explains a problem."""

from typing import Any
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse

_TITLES = {400: "That cannot be done", 403: "Not allowed", 404: "Not found", 409: "Not now", 503: "No answer"}


def explain(request: HttpRequest, message: str, status: int) -> HttpResponse:
    template = "problem.html" if target_of(request) is None else "_problem.html"
    return render(request, template, {"title": _TITLES[status], "problem": message}, status=status)


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return explain(request, "There is no page at this address.", 404)


def stale_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    return explain(request, "This form is from an earlier sign-in. Go back, reload the page and try again.", 403)


def target_of(request: HttpRequest) -> str | None:
    """Returns the id of the element that htmx will fill, or None if the request is for a whole page."""
    htmx = getattr(request, "htmx", None)
    return None if not htmx or htmx.history_restore_request else htmx.target or ""


def link(name: str, *args: str | int, **query: Any) -> str:
    """Returns the URL of a named page. Empty values are left out of its query, except for `id`."""
    wanted = {key: value for key, value in query.items() if value not in (None, "", False) or key == "id"}
    given = urlencode(wanted, doseq=True, errors="replace")
    return reverse(name, args=args) + (f"?{given}" if given else "")
