"""The page of the recovery report."""

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render

from agentdebug.access import places
from agentdebug.access.audit_views import row_of
from agentdebug.access.roles import requires, user_of
from agentdebug.web.shortcuts import link
from checkpoints.production.reports import recovery
from checkpoints.production.reports.forms import ReportQuery


@requires("viewer", on=places.thread)
def report_page(request: HttpRequest, source: str) -> HttpResponse:
    """If `since` cannot be read, the page says so above the whole report, and the download is refused."""
    form = ReportQuery(request.GET)
    as_json = form["format"].value() == "json"
    given = form.checked() if form.is_valid() or as_json else form.cleaned_data
    thread_id, since = given["id"], given.get("since", "")
    report = recovery.report(source, thread_id, since, by=user_of(request))
    if as_json:
        headers = {"Content-Disposition": 'attachment; filename="recovery-report.json"'}
        return JsonResponse(report, json_dumps_params={"indent": 2}, headers=headers)
    context = {"report": report, "actions": list(map(row_of, report["actions"])), "form": form}
    context["json_url"] = link("report", source, id=thread_id, since=since, format="json")
    return render(request, "repairs/report.html", context, status=form.http_status)
