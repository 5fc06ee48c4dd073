"""Users, their API tokens and their one-time sign-in links."""

import getpass
import hashlib
import re
import secrets
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.contrib.auth.backends import ModelBackend
from django.db import IntegrityError, transaction
from django.utils import timezone

from agentdebug.access import audit
from agentdebug.access.models import Credential, Role, User, name_key
from agentdebug.access.roles import require
from agentdebug.config import config
from agentdebug.core import home
from agentdebug.core.errors import BadInput, Conflict, NotFound
from agentdebug.core.fields import escaped
from agentdebug.core.parsing import parse_age

LIFETIMES = {Credential.Kind.LINK.value: "24h", Credential.Kind.TOKEN.value: "90d"}
_RESERVED = (audit.WORKER, "anonymous")  # the audit log's names for those who are no user


def may_sign_in(user: User) -> bool:
    return user.is_active and (settings.DEMO or not user.demo)


class Backend(ModelBackend):
    def user_can_authenticate(self, user: Any) -> bool:
        return may_sign_in(user)


def _built_in(name: str, **fields: Any) -> User:
    """Returns a user that agentdebug makes itself. Its name has brackets, which `add_user` does not accept."""
    return User.objects.get_or_create(name=name, defaults={**fields, "password": "!"})[0]


def shell_user() -> User:
    """Returns the user of the command line. Whoever has the shell has the config, and so is an administrator."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        name = "unknown"
    return _built_in(f"{name} (shell)", role=Role.ADMIN)


def demo_user(role: str) -> User:
    return _built_in(f"{role} (demo)", role=role, demo=True)


def find_user(name: str) -> User:
    if user := User.objects.filter(name=escaped(name)).first():
        return user
    alike = User.objects.named_like(name)
    advice = f"Did you mean {alike.name!r}?" if alike else "Check the name, or add the user first."
    raise NotFound(f"There is no user {name!r}. {advice}")


def is_reserved(name: str) -> bool:
    return name_key(name) in map(name_key, _RESERVED)


def add_user(name: str, role: str, password: str | None, *, by: User) -> User:
    require(by, "admin", "add a user")
    if not re.fullmatch(r"[\w.@+-]{1,150}", name):
        raise BadInput(f"{name!r} cannot name a user. Use letters, digits and . @ + - _")
    if is_reserved(name):
        raise BadInput(f"{name!r} cannot name a user, because the audit log uses that name. Choose another.")
    user = User(name=name, name_key=name_key(name), role=_checked(role))
    user.set_password(password)
    try:
        with transaction.atomic():
            user.save()
            audit.record(by, "user.added", user=name, role=role)
    except IntegrityError:
        taken = User.objects.named_like(name) or user
        rule = "" if taken.name == name else ", and names must differ in more than case"
        raise BadInput(f"There is already a user {taken.name!r}{rule}. Choose another name.") from None
    return user


def _checked(role: str) -> str:
    if role not in Role.values:
        raise BadInput(f"The role must be one of: {', '.join(Role.values)}.")
    return role


def change_user(user: User, *, role: str | None = None, active: bool | None = None, by: User) -> None:
    """Changes a user's role, or locks the user out.

    The change holds from their next request, and for what they proposed or approved that is not yet done.
    """
    require(by, "admin", "change a user")
    if user.pk == by.pk:
        raise Conflict("You cannot change your own role or lock yourself out. Ask another administrator.")
    user.role = user.role if role is None else _checked(role)
    user.is_active = user.is_active if active is None else active
    with transaction.atomic():
        user.save(update_fields=["role", "is_active"])
        audit.record(by, "user.changed", user=user.name, role=user.role, active=user.is_active)


def tokens_of(user: User) -> list[dict[str, Any]]:
    found = Credential.objects.filter(user=user, kind=Credential.Kind.TOKEN).select_related("user").order_by("-pk")
    return [{"id": token.pk, "created_at": token.created_at, "expires_at": _end_of(token)} for token in found]


def _end_of(token: Credential) -> datetime:
    """Returns when a token stops working.

    A provider does not say when someone leaves, so the tokens of its users last only as long as a sign-in does.
    """
    if token.user.vouched_at is None:
        return token.expires_at
    hours = sign_on.session_hours if (sign_on := config().sign_on) else 0
    return min(token.expires_at, token.user.vouched_at + timedelta(hours=hours))


def revoke_token(token_id: int, *, by: User) -> None:
    """Revokes a token. Anyone may revoke their own, and an administrator may revoke anyone's."""
    token = Credential.objects.select_related("user").filter(pk=token_id, kind=Credential.Kind.TOKEN).first()
    if token is None or token.user_id != by.pk:
        require(by, "admin", "revoke another's token")
    if token is None:
        raise NotFound(f"There is no token {token_id}. It may have been revoked already.")
    with transaction.atomic():
        audit.record(by, "token.revoked", user=token.user.name, id=token.pk)
        token.delete()


def issue(kind: str, user: User, *, by: User, lasts: str = "") -> str:
    """Makes a `token` or a `link`, and returns its secret. The secret cannot be read again."""
    require(by, "admin", f"issue a {kind}")
    if kind == Credential.Kind.LINK and user.vouched_at and by != shell_user():
        raise Conflict(f"{user.name} signs in through the provider. For a link, run `agentdebug user link`.")
    secret = f"adb_{secrets.token_urlsafe(32)}"
    expires_at = timezone.now() + parse_age(lasts or LIFETIMES[kind], "The time that it lasts")
    with transaction.atomic():
        made = Credential.objects.create(user=user, kind=kind, digest=digest_of(secret), expires_at=expires_at)
        audit.record(by, f"{kind}.issued", user=user.name, id=made.pk)
    return secret


def site_url() -> str:
    served = home.directory() / "port"
    return settings.PUBLIC_URL or f"http://127.0.0.1:{served.read_text() if served.exists() else home.DEFAULT_PORT}"


def sign_in_link(user: User, *, by: User) -> str:
    return f"{site_url()}/sign-in/{issue(Credential.Kind.LINK, user, by=by)}"


def token_owner(secret: str) -> User | None:
    token = (
        Credential.objects.select_related("user").filter(kind=Credential.Kind.TOKEN, digest=digest_of(secret)).first()
    )
    return token.user if token and _end_of(token) > timezone.now() and may_sign_in(token.user) else None


def redeem_link(secret: str) -> User | None:
    links = Credential.objects.filter(
        kind=Credential.Kind.LINK, digest=digest_of(secret), expires_at__gt=timezone.now()
    )
    link = links.select_related("user").first()
    return link.user if link and links.delete()[0] and may_sign_in(link.user) else None


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
