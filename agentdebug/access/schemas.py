"""What the API takes and returns about users, grants, tokens and the audit log."""

from datetime import datetime
from typing import Literal, Self

from ninja import Schema
from pydantic import BaseModel, ConfigDict, Field

from agentdebug.access import accounts, grants, visibility
from agentdebug.access.models import User
from agentdebug.web.schemas import Body, Reply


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


class AuditEntryReply(BaseModel):
    """One entry of the audit log. Each action adds keys of its own."""

    # Ninja's Schema, and so `Reply`, would drop the keys that are not named here.
    model_config = ConfigDict(extra="allow")

    seq: int
    time: str = Field(json_schema_extra={"format": "date-time"})
    actor: str
    action: str
    source: str = ""
    thread_id: str = ""


class AuditVerificationReply(Reply):
    entries: int = Field(description="How many entries are intact.")
    head: str = Field(description="Keep this elsewhere, and pass it as `anchor` later.")
    problem: str | None


class GrantReply(Reply):
    id: int
    role: str
    permissions: list[str]
    source: str = Field(description="It is empty for a grant on every source.")
    thread_id: str | None
    metadata: dict[str, str]
    origin: str = Field(description="It is `oidc` for a grant that single sign-on keeps up to date.")
    user: str
    expires_at: str | None = Field(json_schema_extra={"format": "date-time"})


class TokenReply(Reply):
    id: int
    created_at: datetime
    expires_at: datetime


class UserReply(Reply):
    name: str
    role: str
    active: bool
    last_sign_in: datetime | None

    @classmethod
    def of(cls, user: User) -> Self:
        return cls(name=user.name, role=user.role, active=user.is_active, last_sign_in=user.last_login)


class AccountReply(UserReply):
    """A user with their tokens, and with their grants that are in force."""

    grants: list[GrantReply]
    tokens: list[TokenReply]

    @classmethod
    def of(cls, user: User) -> Self:
        return cls(
            **UserReply.of(user).model_dump(),
            grants=[GrantReply(**grants.describe(held)) for held in visibility.grants(user)],
            tokens=[TokenReply(**token) for token in accounts.tokens_of(user)],
        )


class SignInLinkReply(Reply):
    link: str


class NewTokenReply(Reply):
    token: str


class RevocationReply(Reply):
    id: int
    revoked: Literal[True]
