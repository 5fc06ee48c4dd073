"""The JSON API. Every error is `{"detail": sentence}`."""

from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.urls import re_path
from django.views.decorators.csrf import csrf_exempt
from ninja.errors import AuthenticationError, ValidationError

from agentdebug.access import api as access
from agentdebug.access.roles import public
from agentdebug.core.errors import Problem
from agentdebug.health import api as health
from agentdebug.web.openapi import DescribedApi
from checkpoints.forks import api as forks
from checkpoints.forks.bisections import api as bisections
from checkpoints.memories import api as memories
from checkpoints.objects import api as objects
from checkpoints.production import api as repairs
from checkpoints.production.retention import api as retention
from checkpoints.threads import api as threads
from checkpoints.threads.why import api as why
from ledger import api as ledger

api = DescribedApi(title="agentdebug", version="1", auth=access.TokenAuth(), docs_url=None)
for part in (threads, why, memories, objects, forks, bisections, repairs, retention, ledger, access, health):
    api.add_router("", part.router)


def _error(request: HttpRequest, detail: str, status: int) -> HttpResponse:
    return api.create_response(request, {"detail": detail}, status=status)


@api.exception_handler(Problem)
def _problem(request: HttpRequest, problem: Any) -> HttpResponse:
    return _error(request, str(problem), problem.status)


@api.exception_handler(AuthenticationError)
def _not_signed_in(request: HttpRequest, _: Any) -> HttpResponse:
    return _error(
        request, "Send a token as `Authorization: Bearer TOKEN`. `agentdebug user add --token` makes one.", 401
    )


@api.exception_handler(ValidationError)
def _invalid(request: HttpRequest, error: Any) -> HttpResponse:
    """Without the values, which may be secret."""
    faults = [f"{item['loc'][-1]}: {item['msg']}" for item in error.errors]
    return _error(request, "; ".join(faults) + ".", 422)


@public
@csrf_exempt
def _unknown(request: HttpRequest) -> HttpResponse:
    return _error(request, "There is no such route. /api/v1/openapi.json lists them.", 404)


def urls() -> Any:
    patterns, app_name, namespace = api.urls
    patterns = [*(p for p in patterns if getattr(p, "name", "") != "api-root"), re_path("", _unknown)]
    for pattern in patterns:
        assert pattern.callback
        pattern.callback = login_not_required(pattern.callback)  # the token signs in, not the session
    return patterns, app_name, namespace
