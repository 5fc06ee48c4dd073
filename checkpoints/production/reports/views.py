"""The page of the recovery report."""

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render

from agentdebug.access import places
from agentdebug.access.audit_views import row_of
from agentdebug.access.roles import requires, user_of
from agentdebug.web.shortcuts import link
from checkpoints.production.reports import recovery


@requires("viewer", on=places.thread)
def report_page(request: HttpRequest, source: str) -> HttpResponse:
    thread_id, since = request.GET.get("id", ""), request.GET.get("since", "").strip()
    report = recovery.report(source, thread_id, since, by=user_of(request))
    if request.GET.get("format") == "json":
        headers = {"Content-Disposition": 'attachment; filename="recovery-report.json"'}
        return JsonResponse(report, json_dumps_params={"indent": 2}, headers=headers)
    context = {"report": report, "actions": list(map(row_of, report["actions"])), "since": since}
    context["json_url"] = link("report", source, id=thread_id, since=since, format="json")
    return render(request, "repairs/report.html", context)
