from typing import Any

from django.http import HttpRequest, StreamingHttpResponse
from ninja import Query, Router, Schema, Status
from ninja.security import HttpBearer

from agentdebug.access import accounts, audit, audit_views, visibility
from agentdebug.access import grants as access_grants
from agentdebug.access.models import NO_ROLE, Grant, User
from agentdebug.access.roles import requires, user_of
from agentdebug.web.schemas import Body, Limit, Offset

router = Router(tags=["access and audit"])


class TokenAuth(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        return accounts.token_owner(token)


class AuditSearch(Schema):
    q: str = ""
    actor: str = ""
    action: str = ""
    source: str = ""
    thread_id: str = ""
    since: str = ""
    until: str = ""


class NewUser(Body):
    name: str
    role: str


class UserChange(Body):
    role: str | None = None
    active: bool | None = None


class NewToken(Body):
    user: str
    lasts: str = ""


class NewGrant(Body):
    user: str
    role: str
    source: str = ""
    thread_id: str | None = None
    metadata: dict[str, str] = {}
    permissions: list[str] = []
    lasts: str = ""


@router.get("/audit")
@requires("viewer")
def audit_entries(
    request: HttpRequest, search: Query[AuditSearch], before: Offset = 0, limit: Limit = 50
) -> list[dict[str, Any]]:
    """Newest first. `q` is a user, a thread id, the start of an action, or text of the details."""
    return audit.entries(audit.Search(**search.model_dump()), before, limit, by=user_of(request))


@router.get("/audit/export")
@requires("viewer")
def export_audit(request: HttpRequest, search: Query[AuditSearch]) -> StreamingHttpResponse:
    """JSON lines, oldest first, each with its MAC."""
    return audit_views.download(audit.Search(**search.model_dump()), user_of(request))


@router.get("/audit/verify")
@requires("viewer")
def verify_audit(request: HttpRequest, anchor: str | None = None) -> dict[str, Any]:
    return vars(audit.verify(anchor))


@router.get("/account")
@requires(NO_ROLE)
def get_account(request: HttpRequest) -> dict[str, Any]:
    """The token's owner, with their grants and tokens."""
    return _whole(user_of(request))


def _whole(user: User) -> dict[str, Any]:
    grants = [access_grants.describe(held) for held in visibility.grants(user)]
    return {**accounts.describe(user), "grants": grants, "tokens": accounts.tokens_of(user)}


@router.get("/users")
@requires("admin")
def list_users(request: HttpRequest, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
    return [accounts.describe(user) for user in User.objects.order_by("name")[offset : offset + limit]]


@router.post("/users", response={201: dict[str, Any]})
@requires("admin")
def add_user(request: HttpRequest, body: NewUser) -> Any:
    """`role` is none, viewer, operator, approver or admin."""
    return Status(201, _whole(accounts.add_user(body.name, body.role, None, by=user_of(request))))


@router.get("/users/{name}")
@requires("admin")
def get_user(request: HttpRequest, name: str) -> dict[str, Any]:
    return _whole(accounts.find_user(name))


@router.post("/users/{name}")
@requires("admin")
def change_user(request: HttpRequest, name: str, body: UserChange) -> dict[str, Any]:
    accounts.change_user(user := accounts.find_user(name), role=body.role, active=body.active, by=user_of(request))
    return _whole(user)


@router.post("/users/{name}/link", response={201: dict[str, Any]})
@requires("admin")
def issue_link(request: HttpRequest, name: str) -> Any:
    """A sign-in link that works once."""
    return Status(201, {"link": accounts.sign_in_link(accounts.find_user(name), by=user_of(request))})


@router.post("/tokens", response={201: dict[str, Any]})
@requires("admin")
def issue_token(request: HttpRequest, body: NewToken) -> Any:
    """`lasts` is an age, by default 90d. The token cannot be read again."""
    token = accounts.issue("token", accounts.find_user(body.user), by=user_of(request), lasts=body.lasts)
    return Status(201, {"token": token})


@router.post("/tokens/{int:token_id}/revoke")
@requires(NO_ROLE)
def revoke_token(request: HttpRequest, token_id: int) -> dict[str, Any]:
    """Your own, or with the admin role anyone's."""
    accounts.revoke_token(token_id, by=user_of(request))
    return {"id": token_id, "revoked": True}


@router.get("/grants")
@requires("admin")
def list_grants(request: HttpRequest, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
    found = Grant.objects.select_related("user").order_by("-pk")[offset : offset + limit]
    return [access_grants.describe(held) for held in found]


@router.post("/grants", response={201: dict[str, Any]})
@requires("admin")
def give_grant(request: HttpRequest, body: NewGrant) -> Any:
    """For a source, one `thread_id`, or threads with this `metadata`. `permissions` are reveal and memory."""
    given = body.model_dump()
    user = accounts.find_user(given.pop("user"))
    return Status(201, access_grants.describe(access_grants.grant(user, **given, by=user_of(request))))


@router.post("/grants/{int:grant_id}/revoke")
@requires("admin")
def revoke_grant(request: HttpRequest, grant_id: int) -> dict[str, Any]:
    access_grants.revoke(grant_id, by=user_of(request))
    return {"id": grant_id, "revoked": True}
