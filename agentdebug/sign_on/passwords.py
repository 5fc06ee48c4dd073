"""Decides who may sign in with a password, and how often they may get it wrong."""

import math
from ipaddress import ip_network
from typing import Any

from axes.backends import AxesStandaloneBackend
from django.conf import settings
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.crypto import salted_hmac

from agentdebug.access import accounts
from agentdebug.access.models import User
from agentdebug.config import config
from agentdebug.sign_on.forms import DestinationForm
from agentdebug.sign_on.models import Identity


def refusal(user: User) -> str | None:
    """Returns why the user may have no password, or None.

    A password would let in someone whom the provider has since removed.
    """
    sign_on = config().sign_on
    if (sign_on and not sign_on.passwords) or Identity.objects.filter(user_id=user.pk).exists():
        return f"This account signs in through {sign_on.label if sign_on else 'a provider'}, and has no password here."
    return None


class Backend(AxesStandaloneBackend, accounts.Backend):
    def authenticate(self, request: HttpRequest | None, *_: Any, **credentials: Any) -> User | None:
        AxesStandaloneBackend.authenticate(self, request, **credentials)  # raises during a lockout
        user = accounts.Backend.authenticate(self, request, **credentials)
        return user if user and not refusal(user) else None


class OnlyLocalUsers:
    """A password validator that refuses any password for a user of single sign-on."""

    def validate(self, password: str, user: User | None = None) -> None:
        if user and (reason := refusal(user)):
            raise ValidationError(reason)

    def get_help_text(self) -> str:
        return "Accounts from single sign-on have no password."


def throttled_name(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    """Returns a digest of the name that was typed, because it may be a password in the wrong box."""
    name = (credentials or {}).get("username") or (credentials or {}).get("name") or request.POST.get("username", "")
    return salted_hmac("throttled name", str(name).encode(errors="replace"), algorithm="sha256").hexdigest()


def throttled_address(request: HttpRequest) -> str | None:
    """Returns the address by which attempts are counted. One IPv6 client commands a whole /64."""
    address: str = request.META.get("REMOTE_ADDR", "")
    return str(ip_network(f"{address}/64", strict=False)[0]) if ":" in address else address or None


def locked_out(request: HttpRequest, *_: Any) -> HttpResponse:
    seconds = int(settings.AXES_COOLOFF_TIME.total_seconds())
    context = {
        "problem": f"This name has had too many wrong passwords. Try again in {math.ceil(seconds / 60)} minutes.",
        "next": DestinationForm(request.POST).checked()["next"],
    }
    response = render(request, "access/sign_in.html", context, status=429)
    response.headers["Retry-After"] = str(seconds)
    return response
