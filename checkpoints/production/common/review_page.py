"""The page of anything that waits for approval."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRefresh

from agentdebug import config
from agentdebug.access.reads import note_read
from agentdebug.access.roles import user_of
from agentdebug.approvals import review
from agentdebug.approvals.models import Proposal
from agentdebug.core.errors import BadInput, Conflict, Denied, Unavailable
from agentdebug.web.shortcuts import link, target_of

FORM_PROBLEMS = (BadInput, Conflict, Denied, Unavailable)


def seen_of(item: Proposal) -> str:
    return f"{item.state}-{len(item.approver_ids)}"


def respond(
    request: HttpRequest,
    item: Proposal,
    working: Collection[str],
    approve: Callable[..., None],
    context: Callable[[], dict[str, Any]],
    actions: Mapping[str, Callable[..., Proposal | None]] | None = None,
    progress: str = "",
) -> HttpResponse:
    """`actions` are its further buttons. One that gives another proposal leads to that one's page."""
    if target_of(request) is not None:
        same = request.GET.get("seen") in (seen_of(item) + progress, item.state)
        return HttpResponse(status=204) if same else HttpResponseClientRefresh()
    user, problem = user_of(request), None
    if request.method == "POST":
        try:
            made = None
            if "approve" in request.POST:
                approve(item, request.POST.get("digest", ""), by=user)
            elif pressed := [action for name, action in (actions or {}).items() if name in request.POST]:
                made = pressed[0](item, by=user)
            else:
                review.reject(item, request.POST.get("note", ""), user)
            return redirect(made.kind, made.pk) if made else redirect(request.path)
        except FORM_PROBLEMS as refusal:
            problem = refusal
    shown = context()
    if item.thread_id:
        note_read(user, item.source, item.thread_id)
    if item.source in config.sources():
        shown["current_source"] = item.source
    again = user.pk in item.approver_ids and "You have approved this. It needs another person's approval too."
    shown |= {
        "item": item,
        "problem": problem,
        "working": item.state in working,
        "seen": seen_of(item) + progress,
        "obstacle": review.obstacle(item, user) or again,
        "may_reject": review.may_reject(item, user),
        "thread_url": link("thread", item.source, id=item.thread_id),
    }
    return render(request, f"repairs/{item.kind}.html", shown, status=problem.status if problem else 200)
