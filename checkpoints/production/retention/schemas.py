"""What the API takes and returns about prunes and holds."""

from datetime import datetime
from typing import Self

from pydantic import Field

from agentdebug.approvals.schemas import ProposalReply
from agentdebug.masking import mask_text
from agentdebug.web.schemas import Body, Reply
from checkpoints.production.models import Hold


class PruneRequest(Body):
    source: str
    older_than: str
    reason: str
    keep_last: int = 0
    every: str = ""


class PruneAmountReply(Reply):
    threads: int
    checkpoints: int
    bytes: int


class PrunePlanReply(PruneAmountReply):
    kept: dict[str, int] = Field(description="How many threads the plan leaves, for each reason.")


class PruneSummaryReply(ProposalReply):
    erases: bool | None = Field(description="It is true for the erasure of one thread, and otherwise null.")
    older_than: str | None
    keep_last: int | None
    every: str | None
    thread_id: str | None
    policy: int | None = Field(description="The standing policy that made this prune.")
    next_run: datetime | None = Field(description="It is set while this prune is a standing policy.")
    plan: PrunePlanReply | None


class PruneReply(PruneSummaryReply):
    deleted: PruneAmountReply
    spared: dict[str, int] = Field(description="How many threads of the plan were left after all, for each reason.")


class PruneThreadReply(Reply):
    thread_id: str
    updated_at: float = Field(description="When the thread was last active, in seconds since 1970.")
    checkpoints: int
    bytes: int
    outcome: str | None = Field(description="It is `deleted`, the reason why the thread was spared, or null.")


class RetentionHoldReply(Reply):
    id: int
    state: str
    source: str
    thread_id: str
    created_at: datetime
    reason: str
    by: str

    @classmethod
    def of(cls, hold: Hold) -> Self:
        plain = {name: getattr(hold, name) for name in ("id", "state", "source", "thread_id", "created_at")}
        return cls(**plain, reason=mask_text(hold.reason), by=hold.created_by.name)
