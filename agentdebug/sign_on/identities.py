"""Finds the user that a provider's claims stand for, and gives them the roles that their groups have today."""

import logging
import re
from itertools import count

from django.db import IntegrityError, transaction
from django.utils import timezone

from agentdebug import config
from agentdebug.access import accounts, audit, grants
from agentdebug.access.models import NO_ROLE, ROLES, User, name_key
from agentdebug.access.roles import has_access
from agentdebug.config.sign_on import SignOnConfig
from agentdebug.core.errors import Conflict, Denied
from agentdebug.core.fields import key_of
from agentdebug.sign_on.models import Identity
from agentdebug.sign_on.provider import Claims, claim

ORIGIN = "oidc"
_NO_GROUP = "None of your groups at the provider has a role here. Ask an administrator."
_TOO_MANY_GROUPS = (
    "You are in too many groups for the provider to send them, so your roles could not be checked and were left as"
    " they are. Ask an administrator to have it send only the groups that are assigned to this application."
)
_GOOGLE = "https://accounts.google.com"
logger = logging.getLogger(__name__)


def user_for(sign_on: SignOnConfig, claims: Claims) -> User:
    """Returns the user for these claims, with their roles brought up to date.

    Roles are taken away even if that leaves none to sign in with, so that sessions and tokens lose them too.
    """
    rights = _rights(sign_on, claims)
    key = key_of(claims["iss"], claims["sub"])
    known = Identity.objects.select_related("user").filter(key=key).first()
    if known is None and not rights:
        raise Denied(_why_none(sign_on, claims))
    try:
        with transaction.atomic():
            user = known.user if known else _added(sign_on, claims, key)
            _give(user, rights)
    except IntegrityError:
        raise Conflict("Another sign-in took this name at the same moment. Try again.") from None
    if not accounts.may_sign_in(user):
        raise Denied("Your account here has been disabled. Ask an administrator.")
    if not rights and not has_access(user):
        raise Denied(_why_none(sign_on, claims))
    user.vouched_at = timezone.now()
    user.save(update_fields=["vouched_at"])
    return user


def _rights(sign_on: SignOnConfig, claims: Claims) -> list[tuple[str, str]]:
    for name in {entry.source for entry in sign_on.roles} - {"", *config.sources()}:
        logger.warning("[sign_on] gives a role on %r, and there is no such source.", name)
    groups = claim(claims, sign_on.groups_claim)
    if groups is None and _were_left_out(sign_on, claims) and any(entry.group for entry in sign_on.roles):
        raise Denied(_TOO_MANY_GROUPS)
    groups = groups if type(groups) in (list, dict) else [groups]
    email, domain = _proven_email(claims), str(claims.get("hd") or "").lower()
    return sorted(
        {
            (entry.role, entry.source)
            for entry in sign_on.roles
            if (entry.group and entry.group in groups)
            or (entry.email and entry.email.lower() == email)
            or (entry.domain and entry.domain.lower() == domain)
        }
    )


def _were_left_out(sign_on: SignOnConfig, claims: Claims) -> bool:
    """Tells whether the provider sent a note in place of the groups, as Entra ID does above 200 groups."""
    elsewhere = claims.get("_claim_names")
    named = type(elsewhere) is dict and sign_on.groups_claim in elsewhere
    return named or (sign_on.groups_claim == "groups" and claims.get("hasgroups") in (True, "true"))


def _proven_email(claims: Claims) -> str:
    """Returns the verified address, or an empty text.

    A private Google account does not count, because it keeps a work address after its owner has left that work.
    """
    email = str(claims.get("email") or "").lower()
    is_private = claims["iss"] == _GOOGLE and not claims.get("hd") and not email.endswith("@gmail.com")
    return email if claims.get("email_verified") in (True, "true") and not is_private else ""


def _why_none(sign_on: SignOnConfig, claims: Claims) -> str:
    if sign_on.roles and not any(entry.group for entry in sign_on.roles):
        return "No role here is for your verified address or your domain. Ask an administrator."
    if claim(claims, sign_on.groups_claim) is None:
        return (
            f"The provider did not send your groups as {sign_on.groups_claim!r}. Ask an administrator."
            " For a provider without groups, such as Google, they can give roles by email or domain."
        )
    return _NO_GROUP


def _added(sign_on: SignOnConfig, claims: Claims, key: str) -> User:
    """Adds a user under a name that is still free.

    An existing user is never reused, or whoever can choose their name at the provider could take that account.
    """
    offered = (claim(claims, name) for name in (sign_on.name_claim, "email", "sub"))
    wanted = re.sub(r"[^\w.@+-]", "-", next(name for name in offered if name and type(name) is str))[:140]
    names = (wanted if number == 1 else f"{wanted}-{number}" for number in count(1))
    name = next(name for name in names if not accounts.is_reserved(name) and not User.objects.named_like(name))
    user = User.objects.create(
        name=name, name_key=name_key(name), role=NO_ROLE, password="!", vouched_at=timezone.now()
    )
    Identity.objects.create(user=user, key=key, issuer=claims["iss"], subject=claims["sub"])
    audit.record(user, "user.added", user=name, issuer=claims["iss"], subject=claims["sub"])
    return user


def _give(user: User, rights: list[tuple[str, str]]) -> None:
    everywhere = [right for right, source in rights if right in ROLES and not source]
    role = max(everywhere, key=ROLES.index, default=NO_ROLE)
    if role != user.role:
        audit.record(user, "user.role_set", user=user.name, role=role, was=user.role, origin=ORIGIN)
        user.role = role
        user.save(update_fields=["role"])
    grants.replace_granted(user, ORIGIN, [(right, source) for right, source in rights if source or right not in ROLES])
