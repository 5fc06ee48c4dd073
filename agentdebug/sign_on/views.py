"""The two steps of single sign-on: going to the provider, and coming back."""

from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib.auth import login
from django.contrib.auth.signals import user_logged_in
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_GET

from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.access.roles import public
from agentdebug.config import config
from agentdebug.config.sign_on import SignOnConfig
from agentdebug.core.errors import NotFound, Problem
from agentdebug.masking import mask_text
from agentdebug.sign_on import identities, provider
from agentdebug.sign_on.forms import DestinationForm
from agentdebug.sign_on.models import Identity


@receiver(user_logged_in)
def _limit_session(request: HttpRequest, user: User, **_: Any) -> None:
    """Shortens the session of a provider's user, even after a one-time link.

    Otherwise a role would outlast its group by two weeks.
    """
    if (sign_on := config().sign_on) and Identity.objects.filter(user_id=user.pk).exists():
        request.session.set_expiry(timedelta(hours=sign_on.session_hours))


def offer(request: HttpRequest) -> dict[str, Any]:
    """Tells the sign-in page which ways of signing in to offer."""
    sign_on = config().sign_on
    return {"provider_label": sign_on and sign_on.label, "passwords_allowed": not sign_on or sign_on.passwords}


def _configured() -> SignOnConfig:
    if sign_on := config().sign_on:
        return sign_on
    raise NotFound("Single sign-on is not set up. Add a [sign_on] table to agentdebug.toml.")


def _refused(request: HttpRequest, problem: Problem, destination: str = "") -> HttpResponse:
    context = {"problem": mask_text(str(problem)), "next": destination}
    return render(request, "access/sign_in.html", context, status=problem.status)


@public
@require_GET
def begin(request: HttpRequest) -> HttpResponse:
    """Sends the browser to the provider.

    A link leads here, because the content policy lets no form lead to another host, even by a redirect.
    """
    sign_on, destination = _configured(), DestinationForm(request.GET).checked()["next"]
    callback = (settings.PUBLIC_URL or f"{request.scheme}://{request.get_host()}") + reverse("sign-on-callback")
    request.session.clear_expired()  # each attempt leaves one
    try:
        return HttpResponseRedirect(provider.begin(sign_on, request, callback, destination))
    except Problem as problem:
        return _refused(request, problem, destination)


@public
@require_GET
def finish(request: HttpRequest) -> HttpResponse:
    sign_on = _configured()
    claims: provider.Claims = {}
    try:
        claims, destination = provider.finish(sign_on, request)
        user = identities.user_for(sign_on, claims)
    except Problem as problem:
        audit.record("anonymous", "user.sign_in_failed", subject=claims.get("sub"), reason=str(problem))
        return _refused(request, problem)
    login(request, user)
    return HttpResponseRedirect(destination)
