"""The health page, and the addresses that a probe and Prometheus read."""

from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.api import TokenAuth
from agentdebug.access.models import User
from agentdebug.access.roles import public, require, requires, user_of
from agentdebug.core.errors import Denied
from agentdebug.health import page, report, source_stats
from agentdebug.health.forms import HealthQuery
from agentdebug.health.metrics import exposition
from agentdebug.health.worker_stats import workload
from agentdebug.runs.leases import OUTAGES


@public
def healthz(request: HttpRequest) -> HttpResponse:
    """Answers 200 if agentdebug's own database answers. A source that is down does not count."""
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except OUTAGES:
        return HttpResponse("The database does not answer.\n", "text/plain", status=503)
    return HttpResponse("ok\n", "text/plain")


@requires("viewer", on=places.anywhere)
def health_page(request: HttpRequest) -> HttpResponse:
    query = HealthQuery(request.GET).checked()
    user, days = user_of(request), query["days"]
    names = report.sources_for(user)
    name = query["source"] or next(iter(names), None)
    if name and name not in names:
        require(user, "viewer", "see a source's health", places.Place(name))
        config.source(name)  # says which there are
    source = source_stats.of_source(name) if name else None
    work = workload() if report.sees_workload(user) else None
    context = {"names": names, "days": days, "periods": page.PERIODS, "warnings": list(page.warnings(source, work))}
    context |= (page.of_source(source, days) if source else {}) | (page.of_workload(work) if work else {})
    return render(request, "health/health.html", context)


@public
def metrics(request: HttpRequest) -> HttpResponse:
    """Serves Prometheus metrics to a token or a session. A scraper without either gets 401, not the sign-in page."""
    user = TokenAuth()(request) if "Authorization" in request.headers else request.user
    if not isinstance(user, User):
        text = "Send a token as `Authorization: Bearer TOKEN`. `agentdebug user add --token` makes one.\n"
        return HttpResponse(text, "text/plain", status=401, headers={"WWW-Authenticate": "Bearer"})
    try:
        return HttpResponse(exposition(report.report(user)), "text/plain; version=0.0.4; charset=utf-8")
    except Denied as denied:
        return HttpResponse(f"{denied}\n", "text/plain", status=denied.status)
