"""The pages of quarantine and of a source's protection."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRefresh

from agentdebug.access import places
from agentdebug.access.roles import may, requires, user_of
from agentdebug.core.errors import BadInput
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link, target_of
from checkpoints.production.common.forms import ThreadQuery
from checkpoints.production.models import FenceChange, FenceChangeState
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.quarantine.forms import FenceForm, QuarantineForm
from checkpoints.threads.registry import store_named


@requires("operator", on=places.thread)
@require_POST
def quarantine_thread(request: HttpRequest, source: str) -> HttpResponse:
    thread_id = ThreadQuery(request.GET).checked()["id"]
    given = QuarantineForm(request.POST).checked()
    if given["action"] == "release":
        if not given["reason"].strip():
            raise BadInput("Say why the thread may run again. The audit log will show it.")
        quarantines.release(source, thread_id, given["reason"], by=user_of(request))
    else:
        quarantines.quarantine(source, thread_id, given["reason"], by=user_of(request))
    return redirect(link("thread", source, id=thread_id))


@requires("viewer", on=places.source)
def protection_page(request: HttpRequest, source: str) -> HttpResponse:
    store, change = store_named(source), FenceChange.latest(source).first()
    if target_of(request) is not None:
        waiting = change and change.state == FenceChangeState.QUEUED
        return HttpResponse(status=204) if waiting else HttpResponseClientRefresh()
    form = FenceForm(posted(request))
    if form.is_valid():
        with form.refusals():
            quarantines.change_fence(source, form.cleaned_data["action"] == "install", by=user_of(request))
            return redirect(request.path)
    context = {**quarantines.protection(store), "quarantined": quarantines.of_source(store), "change": change}
    context |= {"form": form, "may_change": may(request, "admin")}
    return render(request, "repairs/protection.html", context, status=form.http_status)


@requires("viewer", on=places.thread)
def protection_badge(request: HttpRequest, source: str) -> HttpResponse:
    """Shows the level of protection as a fragment, for the pages on which people decide."""
    return render(request, "repairs/_protection.html", quarantines.protection(store_named(source)))
