"""The page of the recovery report."""

from collections.abc import Iterator
from typing import Any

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
    proposals = [{**item, "kind": kind} for kind in ("repair", "resume") for item in report[f"{kind}s"]]
    proposals.sort(key=lambda item: item["created_at"])
    done = [item for item in proposals if {"kind": item["kind"], "id": item["id"]} in report["done"]]
    context = {
        "report": report,
        "done": done,
        "not_done": [item for item in proposals if item not in done],
        "blocked": [{**entry, **row_of(entry)} for entry in report["actions"] if entry["action"] == "resume.blocked"],
        "was_quarantined": any(entry["action"].startswith("quarantine.") for entry in report["actions"]),
        "actions": list(map(row_of, _with_withdrawals(report["actions"]))),
        "form": form,
        "json_url": link("report", source, id=thread_id, since=since, format="json"),
    }
    return render(request, "repairs/report.html", context, status=form.http_status)


def _with_withdrawals(entries: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields one entry for a withdrawal. The log has two: `rejected` with the note, and then `withdrawn`."""
    withdrawals = {(e["action"], e.get("id")) for e in entries if e["action"].endswith(".withdrawn")}
    for entry in (entry for entry in entries if not entry["action"].endswith(".withdrawn")):
        action = entry["action"].replace(".rejected", ".withdrawn")
        yield {**entry, "action": action} if (action, entry.get("id")) in withdrawals else entry
