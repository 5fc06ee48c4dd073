"""The pages of quarantine, of a source's protection, and of the recovery report."""

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRefresh

from agentdebug.access import places
from agentdebug.access.audit_views import row_of
from agentdebug.access.roles import may, requires, user_of
from agentdebug.pages import link, target_of
from checkpoints.repairs import notices, quarantining, reporting, reviewing
from checkpoints.repairs.models import FenceChange
from checkpoints.threads.registry import store_named


@requires("viewer", on=places.thread)
def thread_notices(request: HttpRequest, source: str) -> HttpResponse:
    context = notices.of_thread(store_named(source), request.GET.get("id", ""), user_of(request))
    return render(request, "repairs/_notices.html", context)


@requires("operator", on=places.thread)
@require_POST
def quarantine_thread(request: HttpRequest, source: str) -> HttpResponse:
    thread_id = request.GET.get("id", "")
    if "release" in request.POST:
        quarantining.release(source, thread_id, by=user_of(request))
    else:
        quarantining.quarantine(source, thread_id, request.POST.get("reason", ""), by=user_of(request))
    return redirect(link("thread", source, id=thread_id))


@requires("viewer", on=places.source)
def protection_page(request: HttpRequest, source: str) -> HttpResponse:
    store, problem, change = store_named(source), None, FenceChange.latest(source).first()
    if target_of(request) is not None:
        return HttpResponse(status=204) if change and change.state == "queued" else HttpResponseClientRefresh()
    if request.method == "POST":
        try:
            quarantining.change_fence(source, "install" in request.POST, by=user_of(request))
            return redirect(request.path)
        except reviewing.FORM_PROBLEMS as refusal:
            problem = refusal
    context = {**quarantining.protection(store), "quarantined": quarantining.of_source(store), "change": change}
    context |= {"problem": problem, "may_change": may(request, "admin")}
    return render(request, "repairs/protection.html", context, status=problem.status if problem else 200)


@requires("viewer", on=places.thread)
def protection_badge(request: HttpRequest, source: str) -> HttpResponse:
    """A fragment for the pages on which people decide."""
    return render(request, "repairs/_protection.html", quarantining.protection(store_named(source)))


@requires("viewer", on=places.thread)
def report_page(request: HttpRequest, source: str) -> HttpResponse:
    thread_id, since = request.GET.get("id", ""), request.GET.get("since", "").strip()
    report = reporting.report(source, thread_id, since, by=user_of(request))
    if request.GET.get("format") == "json":
        headers = {"Content-Disposition": 'attachment; filename="recovery-report.json"'}
        return JsonResponse(report, json_dumps_params={"indent": 2}, headers=headers)
    context = {"report": report, "actions": list(map(row_of, report["actions"])), "since": since}
    context["json_url"] = link("report", source, id=thread_id, since=since, format="json")
    return render(request, "repairs/report.html", context)
