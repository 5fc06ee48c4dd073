"""Who may do what. Use cases call `require`; views name the least role that may open them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

from django.http import HttpRequest, HttpResponse

from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.errors import Denied

View = Callable[..., HttpResponse]


def deny(user: User, attempt: str, reason: str) -> NoReturn:
    audit.record(user, "denied", attempt=attempt)
    raise Denied(reason)


def require(user: User, role: str, attempt: str) -> None:
    if not user.has_role(role):
        deny(user, attempt, f"It takes the {role} role to {attempt}, and {user.name} has the {user.role} role.")


def user_of(request: HttpRequest) -> User:
    user = getattr(request, "auth", None) or request.user
    assert isinstance(user, User)
    return user


def requires(role: str) -> Callable[[View], View]:
    def decorate(view: View) -> View:
        @wraps(view)
        def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            require(user_of(request), role, f"use {request.path}")
            return view(request, *args, **kwargs)

        checked.role = role  # type: ignore[attr-defined]
        return checked

    return decorate
