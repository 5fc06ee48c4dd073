"""Defines what the API says of anything that waits for approval."""

from datetime import datetime

from pydantic import Field

from agentdebug.web.schemas import Reply


class ProposalReply(Reply):
    """Every kind of proposal has these keys."""

    id: int
    state: str
    withdrawn: bool = Field(description="Whether it is `rejected` because its own proposer took it back.")
    digest: str
    source: str
    created_at: datetime
    expires_at: datetime | None
    approvals_needed: int
    reason: str
    message: str
    proposed_by: str
    approved_by: list[str]
    decided_by: str | None
