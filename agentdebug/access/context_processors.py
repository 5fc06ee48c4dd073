"""Gives the frame of every page its section, the user's sources, and what the user may do there."""

from functools import cache
from typing import Any

from django.conf import settings
from django.http import HttpRequest

from agentdebug.access import visibility
from agentdebug.access.places import Place
from agentdebug.access.roles import allowed, has_access, may, user_of

_PAGES = {
    "inbox": "inbox",
    "threads": "threads thread side-by-side draft edit reveal memories memory-item",
    "sandbox": "forks fork new-fork compare-fork export-fork replays replay new-bisection bisection",
    "repairs": "repairs repair resume new-repair new-resume batch new-batch"
    " protection retention keep prune shapes report",
    "ledger": "ledger operation",
    "health": "health",
    "audit": "audit",
}
_SECTIONS = {page: section for section, pages in _PAGES.items() for page in pages.split()}


def frame(request: HttpRequest) -> dict[str, Any]:
    signed_in = getattr(request, "user", None) and request.user.is_authenticated
    names = visibility.sources(user_of(request), in_part=True) if signed_in else []
    match = request.resolver_match
    asked = (match.kwargs.get("source") if match else None) or request.GET.get("source")
    current = asked if asked in names else next(iter(names), None)
    return {
        "demo": settings.DEMO,
        # About the source or thread that the page shows.
        "can_operate": cache(lambda: may(request, "operator")),
        "can_reveal": cache(lambda: may(request, "reveal")),
        "has_access": cache(lambda: signed_in and has_access(user_of(request))),
        "sees_everything": signed_in and user_of(request).has_role("viewer"),
        "section": _SECTIONS.get(match.url_name or "" if match else ""),
        "source_names": names,
        "current_source": current,
        "sees_source": current and allowed(user_of(request), "viewer", Place(current)),
    }
