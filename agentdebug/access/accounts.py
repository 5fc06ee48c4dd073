"""Users, their API tokens and their one-time sign-in links."""

import getpass
import hashlib
import re
import secrets
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib.auth.backends import ModelBackend
from django.db import IntegrityError, transaction
from django.utils import timezone

from agentdebug import home
from agentdebug.access import audit
from agentdebug.access.models import Credential, User
from agentdebug.access.roles import require
from agentdebug.errors import BadInput, NotFound

LINK_LIFETIME = timedelta(hours=24)
DEMO_ROLES = ("operator", "approver")


def may_sign_in(user: User) -> bool:
    return user.is_active and (settings.DEMO or not user.demo)


class Backend(ModelBackend):
    def user_can_authenticate(self, user: Any) -> bool:
        return may_sign_in(user)


def _built_in(name: str, **fields: Any) -> User:
    """The brackets keep these names apart from any that `add_user` accepts."""
    return User.objects.get_or_create(name=name, defaults={**fields, "password": "!"})[0]


def shell_user() -> User:
    """Whoever has the shell has the config, and so is an administrator."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        name = "unknown"
    return _built_in(f"{name} (shell)", role="admin")


def demo_user(role: str) -> User:
    return _built_in(f"{role} (demo)", role=role, demo=True)


def find_user(name: str) -> User:
    if user := User.objects.filter(name=name).first():
        return user
    raise NotFound(f"There is no user {name!r}.")


def add_user(name: str, role: str, password: str | None, *, by: User) -> User:
    require(by, "admin", "add a user")
    if not re.fullmatch(r"[\w.@+-]{1,150}", name) or name == audit.WORKER:
        raise BadInput(f"{name!r} cannot name a user. Use letters, digits and . @ + - _")
    user = User(name=name, role=role)
    user.set_password(password)
    try:
        with transaction.atomic():
            user.save()
            audit.record(by, "user.added", user=name, role=role)
    except IntegrityError:
        raise BadInput(f"There is already a user {name!r}.") from None
    return user


def issue(kind: str, user: User, *, by: User) -> str:
    """A new `token` or `link` secret. It cannot be read again."""
    require(by, "admin", f"issue a {kind}")
    secret = f"adb_{secrets.token_urlsafe(32)}"
    expires_at = timezone.now() + LINK_LIFETIME if kind == "link" else None
    with transaction.atomic():
        Credential.objects.create(user=user, kind=kind, digest=_digest(secret), expires_at=expires_at)
        audit.record(by, f"{kind}.issued", user=user.name)
    return secret


def sign_in_link(user: User, *, by: User) -> str:
    served = home.directory() / "port"
    base = settings.PUBLIC_URL or f"http://127.0.0.1:{served.read_text() if served.exists() else home.DEFAULT_PORT}"
    return f"{base}/sign-in/{issue('link', user, by=by)}"


def token_owner(secret: str) -> User | None:
    token = Credential.objects.select_related("user").filter(kind="token", digest=_digest(secret)).first()
    return token.user if token and may_sign_in(token.user) else None


def redeem_link(secret: str) -> User | None:
    links = Credential.objects.filter(kind="link", digest=_digest(secret), expires_at__gt=timezone.now())
    link = links.select_related("user").first()
    return link.user if link and links.delete()[0] and may_sign_in(link.user) else None


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
