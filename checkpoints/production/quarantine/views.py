"""The pages of quarantine and of a source's protection."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRefresh

from agentdebug.access import places
from agentdebug.access.roles import may, requires, user_of
from agentdebug.web.shortcuts import link, target_of
from checkpoints.production.common import review_page
from checkpoints.production.models import FenceChange, FenceChangeState
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.threads.registry import store_named


@requires("operator", on=places.thread)
@require_POST
def quarantine_thread(request: HttpRequest, source: str) -> HttpResponse:
    thread_id = request.GET.get("id", "")
    if "release" in request.POST:
        quarantines.release(source, thread_id, by=user_of(request))
    else:
        quarantines.quarantine(source, thread_id, request.POST.get("reason", ""), by=user_of(request))
    return redirect(link("thread", source, id=thread_id))


@requires("viewer", on=places.source)
def protection_page(request: HttpRequest, source: str) -> HttpResponse:
    store, problem, change = store_named(source), None, FenceChange.latest(source).first()
    if target_of(request) is not None:
        return (
            HttpResponse(status=204)
            if change and change.state == FenceChangeState.QUEUED
            else HttpResponseClientRefresh()
        )
    if request.method == "POST":
        try:
            quarantines.change_fence(source, "install" in request.POST, by=user_of(request))
            return redirect(request.path)
        except review_page.FORM_PROBLEMS as refusal:
            problem = refusal
    context = {**quarantines.protection(store), "quarantined": quarantines.of_source(store), "change": change}
    context |= {"problem": problem, "may_change": may(request, "admin")}
    return render(request, "repairs/protection.html", context, status=problem.status if problem else 200)


@requires("viewer", on=places.thread)
def protection_badge(request: HttpRequest, source: str) -> HttpResponse:
    """A fragment for the pages on which people decide."""
    return render(request, "repairs/_protection.html", quarantines.protection(store_named(source)))
