"""Decides who may do what. Use cases call `require`, and every route names its rule with `requires` or `public`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn, TypeVar, cast

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse

from agentdebug.access import attempts, audit, places, visibility
from agentdebug.access.models import NO_ROLE, PERMISSIONS, User
from agentdebug.access.places import Locator, Place
from agentdebug.core.errors import Denied, NotFound
from agentdebug.masking import repeats

View = Callable[..., HttpResponse]
Route = TypeVar("Route", bound=Callable[..., Any])
PUBLIC = "public"


def deny(user: User, attempt: str, reason: str, on: Place | None = None, **details: str) -> NoReturn:
    where = {"source": on.source, "thread_id": on.thread_id} if on and on is not places.ANYWHERE else {}
    audit.record(user, "denied", attempt=attempt, **where, **details)
    raise Denied(reason)


def allowed(user: User, right: str, on: Place | None = None) -> bool:
    """Tells whether the user has a right, which is a role or a permission. Without a place, grants do not count."""
    return _lacking(user, right, on) is None


def _lacking(user: User, right: str, on: Place | None) -> str | None:
    if not (user.has_role(right) or (on is not None and visibility.covers(visibility.grants(user, right), on))):
        return right
    if on is None or user.has_role("admin"):
        return None
    try:
        source, _, also = places.original(on)
    except NotFound:
        return None
    return next((more for more in also if not allowed(user, more, Place(source))), None)


def require(user: User, role: str, attempt: str, on: Place | None = None) -> None:
    """Raises `Denied`, and audits that, unless the user has the right. `attempt` says what they tried to do."""
    if right := _lacking(user, role, on):
        _refuse(user, right, attempt, on)


def _refuse(user: User, right: str, attempt: str, on: Place | None, **details: str) -> NoReturn:
    needed = f"the {right} permission or the admin role" if right in PERMISSIONS else f"the {right} role"
    has = "no role" if user.role == NO_ROLE else f"the {user.role} role"
    granted = " and no grant that covers this" if visibility.grants(user) else ""
    deny(user, attempt, f"It takes {needed} to {attempt}, and {user.name} has {has}{granted}.", on, **details)


def has_access(user: User) -> bool:
    """Tells whether a role or a grant lets the user see any thread. Without that, even the inbox refuses them."""
    return allowed(user, "viewer", places.ANYWHERE)


def user_of(request: HttpRequest) -> User:
    user = getattr(request, "auth", None) or request.user
    assert isinstance(user, User)
    return user


def requires(role: str, on: Locator | None = None) -> Callable[[Route], Route]:
    """Guards a route with a right. `on` finds the place of the request, so that a grant can give the right."""

    def decorate(view: Route) -> Route:
        @wraps(view)
        def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            request.locate = partial(_located, on, request, kwargs)  # type: ignore[attr-defined]
            if not (user := user_of(request)).has_role(role):
                place = place_of(request)
                if right := _lacking(user, role, place):
                    _refuse(user, right, attempts.of(view), place, url=request.path)
            # A view that writes may mask inside a transaction, which must not wait for the source.
            with repeats.hiding(lambda: places.secrets_of(place_of(request)), at_once=request.method != "GET"):
                return view(request, *args, **kwargs)

        checked.role = role  # type: ignore[attr-defined]
        return cast(Route, checked)

    return decorate


def _located(on: Locator | None, request: HttpRequest, given: dict[str, Any]) -> Place | None:
    """Returns the place of a request, or None if it does not exist.

    No grant covers None, so a stranger is not told whether the place exists.
    """
    try:
        return on(request, given) if on else None
    except NotFound:
        return None


def place_of(request: HttpRequest) -> Place | None:
    """Returns the place that the request is about, by its route's rule."""
    place: Place | None = getattr(request, "locate", lambda: None)()
    return place


def may(request: HttpRequest, right: str) -> bool:
    user = user_of(request)
    return user.has_role(right) or (bool(visibility.grants(user, right)) and allowed(user, right, place_of(request)))


def public(view: Route) -> Route:
    view.role = PUBLIC  # type: ignore[attr-defined]
    return login_not_required(view)
