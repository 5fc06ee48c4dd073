from typing import Any

from django.http import HttpRequest
from ninja import Router
from ninja.security import HttpBearer

from agentdebug.access import accounts, audit
from agentdebug.access.models import User
from agentdebug.parameters import Limit, Offset

router = Router(tags=["audit"])


class TokenAuth(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        return accounts.token_owner(token)


@router.get("/audit")
def audit_entries(request: HttpRequest, q: str = "", before: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
    """Newest first. `q` is a user, a thread id, or the start of an action."""
    return audit.entries(q, before, limit)
