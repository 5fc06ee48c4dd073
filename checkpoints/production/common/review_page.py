"""Serves the page of anything that waits for approval."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django_htmx.http import HttpResponseClientRefresh

from agentdebug import config
from agentdebug.access.models import User
from agentdebug.access.reads import note_read
from agentdebug.access.roles import user_of
from agentdebug.approvals import review
from agentdebug.approvals.models import Proposal
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.production.common import presence
from checkpoints.production.common.forms import ProposalForm, WatchQuery

Actions = Mapping[str, Callable[..., Proposal | None]]
_NOT_DONE = ("rejected", "refused", "stale", "expired")


def respond(
    request: HttpRequest,
    item: Proposal,
    working: Collection[str],
    approve: Callable[..., None],
    context: Callable[[], dict[str, Any]],
    actions: Actions,
    progress: str = "",
    quarantine: Mapping[str, Any] | None = None,
) -> HttpResponse:
    """Shows the proposal, acts on a button that was pressed, or answers the page's poll.

    `actions` are the buttons beyond Approve and Reject. If an action returns another proposal, its page is opened.
    The `context` may name an `obstacle`, which keeps everyone from approving.
    """
    progress += "-quarantined" if quarantine else ""
    if target_of(request) is not None:
        same = WatchQuery(request.GET).checked()["seen"] in (_version(item, progress), item.state)
        return HttpResponse(status=204) if same else HttpResponseClientRefresh()
    user, form = user_of(request), ProposalForm(posted(request), actions)
    if form.is_valid():
        with form.refusals():
            made = _act(item, form.cleaned_data, approve, actions, user)
            return redirect(made.kind, made.pk) if made else redirect(request.path)
    shown = context()
    if item.thread_id:
        note_read(user, item.source, item.thread_id)
    if item.source in config.sources():
        shown["current_source"] = item.source
    again = user.pk in item.approver_ids and "You have approved this. It needs another person's approval too."
    shown |= {
        "item": item,
        "form": form,
        "working": item.state in working,
        "seen": _version(item, progress),
        "obstacle": review.obstacle(item, user) or again or shown.get("obstacle"),
        "quarantine": quarantine,
        "gone": bool(presence.gone(item.source, [item.thread_id])),
        "came_to_nothing": item.state in _NOT_DONE,
        "may_reject": review.may_reject(item, user),
        "thread_url": link("thread", item.source, id=item.thread_id),
    }
    return render(request, shown.get("template", f"repairs/{item.kind}.html"), shown, status=form.http_status)


def _version(item: Proposal, progress: str) -> str:
    """Returns text that changes whenever the page would."""
    return f"{item.state}-{len(item.approver_ids)}{progress}"


def _act(
    item: Proposal, given: dict[str, str], approve: Callable[..., None], actions: Actions, user: User
) -> Proposal | None:
    match given["action"]:
        case "approve":
            approve(item, given["digest"], by=user)
        case "reject":
            review.reject(item, given["note"], user)
        case other:
            return actions[other](item, by=user)
    return None
