"""Gives and revokes grants."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from django.db import transaction
from django.utils import timezone

from agentdebug import config
from agentdebug.access import audit
from agentdebug.access.models import NO_ROLE, PERMISSIONS, ROLES, Grant, User
from agentdebug.access.roles import require
from agentdebug.core.errors import BadInput, NotFound
from agentdebug.core.parsing import parse_age

DEFAULT_LIFETIME = "8h"


def grant(
    user: User,
    role: str,
    source: str = "",
    *,
    thread_id: str | None = None,
    metadata: Mapping[str, str] | None = None,
    permissions: Sequence[str] = (),
    lasts: str = "",
    by: User,
) -> Grant:
    """Gives a grant. A grant on some threads always expires, and one on a whole source only if `lasts` is given."""
    require(by, "admin", "give a grant")
    if role not in ROLES:
        raise BadInput(f"The role must be one of: {', '.join(ROLES)}.")
    if set(permissions) - set(PERMISSIONS):
        raise BadInput(f"Each permission must be one of: {', '.join(PERMISSIONS)}.")
    if thread_id is not None and metadata:
        raise BadInput("A grant is for one thread or for given metadata, not both. Leave one of them out.")
    made = Grant(user=user, role=role, source=source, thread_id=thread_id, metadata=dict(metadata or {}))
    made.permissions = sorted(set(permissions))
    if not source and not made.whole_source:
        raise BadInput("Name the source that the threads are in.")
    if source:
        config.source(source)
    if lasts := lasts.strip() or ("" if made.whole_source else DEFAULT_LIFETIME):
        made.expires_at = timezone.now() + parse_age(lasts, "The time that it lasts")
    with transaction.atomic():
        made.save()
        _audit(by, "grant.given", made)
    return made


def revoke(grant_id: int, *, by: User) -> None:
    require(by, "admin", "revoke a grant")
    with transaction.atomic():
        if not (found := Grant.objects.filter(pk=grant_id).first()):
            raise NotFound(f"There is no grant {grant_id}. It may have been revoked already.")
        _audit(by, "grant.revoked", found)
        found.delete()


def replace_granted(user: User, origin: str, wanted: Iterable[tuple[str, str]]) -> None:
    """Makes these roles and permissions, each with its source, all that the user has from `origin`."""
    missing = set(wanted)
    with transaction.atomic():
        for held in Grant.objects.filter(user=user, origin=origin):
            if (given := (next(iter(held.permissions), held.role), held.source)) in missing:
                missing.remove(given)
            else:
                _audit(origin, "grant.revoked", held)
                held.delete()
        for right, source in sorted(missing):
            gives = {"role": NO_ROLE, "permissions": [right]} if right in PERMISSIONS else {"role": right}
            _audit(origin, "grant.given", Grant.objects.create(user=user, source=source, origin=origin, **gives))


def describe(held: Grant) -> dict[str, Any]:
    plain = ("id", "role", "permissions", "source", "thread_id", "metadata", "origin")
    expires_at = held.expires_at and held.expires_at.isoformat()
    return {**{name: getattr(held, name) for name in plain}, "user": held.user.name, "expires_at": expires_at}


def _audit(actor: User | str, action: str, held: Grant) -> None:
    audit.record(actor, action, **{name: value for name, value in describe(held).items() if value})
