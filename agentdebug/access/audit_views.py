"""The audit log's page and its download."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.shortcuts import render

from agentdebug.access import audit
from agentdebug.access.forms import AuditQuery
from agentdebug.access.models import User
from agentdebug.access.roles import requires, user_of
from agentdebug.web.shortcuts import link

_PAGE = 50


@requires("viewer")
def audit_log(request: HttpRequest) -> HttpResponse:
    form = AuditQuery(request.GET)
    if not form.is_valid():
        return render(request, "access/audit.html", {"form": form}, status=form.http_status)
    search = form.search()
    entries = audit.entries(search, form.cleaned_data["before"], _PAGE + 1, by=user_of(request))
    context = {
        "form": form,
        "export": link("audit-export", **asdict(search)),
        "entries": [row_of(entry) for entry in entries[:_PAGE]],
        "older": len(entries) > _PAGE and link("audit", **asdict(search), before=entries[_PAGE - 1]["seq"]),
        "verification": form.cleaned_data["verify"] and audit.verify(),
    }
    return render(request, "access/audit.html", context)


def row_of(entry: dict[str, Any]) -> dict[str, Any]:
    own = ("seq", "time", "actor", "action", "source", "thread_id")
    row = {key: entry.get(key) for key in own}
    url = link("thread", row["source"], id=row["thread_id"]) if row["source"] and row["thread_id"] else None
    details = [(key, value) for key, value in entry.items() if key not in own or (key == "source" and not url)]
    details = [(key, value) for key, value in details if value not in ([], {})]
    return {**row, "time": datetime.fromisoformat(str(row["time"])), "url": url, "details": details}


@requires("viewer")
def audit_export(request: HttpRequest) -> StreamingHttpResponse:
    return download(AuditQuery(request.GET).search(), user_of(request))


def download(search: audit.Search, user: User) -> StreamingHttpResponse:
    headers = {"Content-Disposition": 'attachment; filename="audit.jsonl"'}
    return StreamingHttpResponse(audit.export(search, by=user), "application/x-ndjson", headers=headers)
