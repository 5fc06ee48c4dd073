"""The API's routes for users, grants, tokens and the audit log, and its check of tokens."""

from typing import Any

from django.http import HttpRequest, StreamingHttpResponse
from ninja import Query, Router, Status
from ninja.security import HttpBearer

from agentdebug.access import accounts, audit, audit_views, grants, schemas
from agentdebug.access.models import NO_ROLE, Credential, Grant, User
from agentdebug.access.roles import requires, user_of
from agentdebug.web.schemas import Limit, Offset

router = Router(tags=["access and audit"])


class TokenAuth(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        return accounts.token_owner(token)


@router.get("/audit", response=list[schemas.AuditEntryReply], exclude_unset=True)
@requires("viewer")
def audit_entries(
    request: HttpRequest, search: Query[schemas.AuditSearch], before: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    """Lists audit entries, newest first. `q` is a user, a thread id, the start of an action, or text of the details."""
    return audit.entries(audit.Search(**search.model_dump()), before, limit, by=user_of(request))


@router.get("/audit/export")
@requires("viewer")
def export_audit(request: HttpRequest, search: Query[schemas.AuditSearch]) -> StreamingHttpResponse:
    """Downloads audit entries as JSON lines, oldest first. Each line has the MAC that signs it."""
    return audit_views.download(audit.Search(**search.model_dump()), user_of(request))


@router.get("/audit/verify", response=schemas.AuditVerificationReply)
@requires("viewer")
def verify_audit(request: HttpRequest, anchor: str | None = None) -> dict[str, Any]:
    """Checks that no entry was altered. Pass an earlier `head` as `anchor` to detect a log that was cut short."""
    return vars(audit.verify(anchor))


@router.get("/account", response=schemas.AccountReply)
@requires(NO_ROLE)
def get_account(request: HttpRequest) -> schemas.AccountReply:
    """Returns the token's owner, with their grants and tokens."""
    return schemas.AccountReply.of(user_of(request))


@router.get("/users", response=list[schemas.UserReply])
@requires("admin")
def list_users(request: HttpRequest, offset: Offset = 0, limit: Limit = 50) -> list[schemas.UserReply]:
    """Lists users by name."""
    return [schemas.UserReply.of(user) for user in User.objects.order_by("name")[offset : offset + limit]]


@router.post("/users", response={201: schemas.AccountReply})
@requires("admin")
def add_user(request: HttpRequest, body: schemas.NewUser) -> Status[schemas.AccountReply]:
    """Adds a user without a password. `role` is none, viewer, operator, approver or admin."""
    return Status(201, schemas.AccountReply.of(accounts.add_user(body.name, body.role, None, by=user_of(request))))


@router.get("/users/{name}", response=schemas.AccountReply)
@requires("admin")
def get_user(request: HttpRequest, name: str) -> schemas.AccountReply:
    """Returns a user with their grants and tokens."""
    return schemas.AccountReply.of(accounts.find_user(name))


@router.post("/users/{name}", response=schemas.AccountReply)
@requires("admin")
def change_user(request: HttpRequest, name: str, body: schemas.UserChange) -> schemas.AccountReply:
    """Changes another user's role. With `active` false, it locks the user out."""
    accounts.change_user(user := accounts.find_user(name), role=body.role, active=body.active, by=user_of(request))
    return schemas.AccountReply.of(user)


@router.post("/users/{name}/link", response={201: schemas.SignInLinkReply})
@requires("admin")
def issue_link(request: HttpRequest, name: str) -> Status[dict[str, str]]:
    """Makes a sign-in link that works once."""
    return Status(201, {"link": accounts.sign_in_link(accounts.find_user(name), by=user_of(request))})


@router.post("/tokens", response={201: schemas.NewTokenReply})
@requires("admin")
def issue_token(request: HttpRequest, body: schemas.NewToken) -> Status[dict[str, str]]:
    """Issues an API token, which cannot be read again. `lasts` is an age, by default 90d."""
    token = accounts.issue(Credential.Kind.TOKEN, accounts.find_user(body.user), by=user_of(request), lasts=body.lasts)
    return Status(201, {"token": token})


@router.post("/tokens/{int:token_id}/revoke", response=schemas.RevocationReply)
@requires(NO_ROLE)
def revoke_token(request: HttpRequest, token_id: int) -> dict[str, Any]:
    """Revokes one of your own tokens. An administrator may revoke anyone's."""
    accounts.revoke_token(token_id, by=user_of(request))
    return {"id": token_id, "revoked": True}


@router.get("/grants", response=list[schemas.GrantReply])
@requires("admin")
def list_grants(request: HttpRequest, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
    """Lists the grants of all users, newest first. Expired grants are included."""
    found = Grant.objects.select_related("user").order_by("-pk")[offset : offset + limit]
    return [grants.describe(held) for held in found]


@router.post("/grants", response={201: schemas.GrantReply})
@requires("admin")
def give_grant(request: HttpRequest, body: schemas.NewGrant) -> Status[dict[str, Any]]:
    """Gives a role on a source, a `thread_id`, or threads with this `metadata`. `permissions` are reveal and memory."""
    given = body.model_dump()
    user = accounts.find_user(given.pop("user"))
    return Status(201, grants.describe(grants.grant(user, **given, by=user_of(request))))


@router.post("/grants/{int:grant_id}/revoke", response=schemas.RevocationReply)
@requires("admin")
def revoke_grant(request: HttpRequest, grant_id: int) -> dict[str, Any]:
    """Revokes a grant, from the user's next request on."""
    grants.revoke(grant_id, by=user_of(request))
    return {"id": grant_id, "revoked": True}
