from typing import Any

from django.http import HttpRequest
from ninja import Query, Router
from ninja.security import HttpBearer

from agentdebug.access import accounts, audit
from agentdebug.access.models import User

router = Router(tags=["audit"])


class TokenAuth(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        return accounts.token_owner(token)


@router.get("/audit")
def audit_entries(
    request: HttpRequest, q: str = "", before: int = Query(0, ge=0, lt=2**62), limit: int = Query(50, ge=1, le=1000)
) -> list[dict[str, Any]]:
    """Newest first. `q` is a user, a thread id, or the start of an action."""
    return audit.entries(q, before, limit)
