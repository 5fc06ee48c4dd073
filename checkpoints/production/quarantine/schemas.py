"""What the API takes and returns about quarantines and the database fence."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from agentdebug.web.schemas import Body, Reply
from checkpoints.production.common.schemas import ThreadRequest
from checkpoints.production.models import FenceChange


class FenceRequest(Body):
    install: bool = True


class ReleaseRequest(ThreadRequest):
    reason: str = ""


class QuarantineReply(Reply):
    """A quarantine that the application set through the SDK has no `id`, `message` or `created_at`."""

    id: int | None = None
    state: str
    source: str
    thread_id: str
    reaches: list[Literal["sdk", "fence"]] = Field(description="The layers that have been told of the quarantine.")
    message: str = ""
    created_at: datetime | None = None
    reason: str
    by: str


class QuarantineStatusReply(Reply):
    """If the thread is not quarantined, `quarantined` is the only key."""

    quarantined: bool
    id: int | None = None
    state: str = ""
    source: str = ""
    thread_id: str = ""
    reaches: list[Literal["sdk", "fence"]] = []
    message: str = ""
    created_at: datetime | None = None
    reason: str = ""
    by: str = ""


class ProtectionReply(Reply):
    source: str
    level: Literal["detection", "sdk", "fence"]
    sdk: bool = Field(description="Whether the source has a ledger.")
    fence: bool = Field(description="Whether the database fence is installed.")
    lock: bool = Field(description="Whether other writers are kept out while a repair is applied.")
    why_no_lock: str | None
    why_no_fence: str | None
    writes: bool = Field(description="Whether agentdebug may write to the source.")
    quarantined: list[QuarantineReply]


class FenceChangeReply(Reply):
    id: int
    state: str
    message: str

    @classmethod
    def of(cls, change: FenceChange) -> Self:
        return cls(id=change.pk, state=change.state, message=change.message)
