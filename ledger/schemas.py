"""What the ledger's API takes and returns."""

from typing import Any, Literal

from pydantic import Field

from agentdebug.approvals.schemas import ProposalReply
from agentdebug.web.schemas import Body, Reply

# A call is masked as a whole. If `[masking] keys` names one of its keys, the value there is `{"$masked": true}`.
_Masked = dict[Literal["$masked"], bool]
_Text = str | _Masked
_Seconds = int | float | _Masked  # since 1970


class SettlementRequest(Body):
    outcome: Literal["confirmed", "failed", "unknown"]
    evidence: str
    result: Any = None


class DecisionRequest(Body):
    decision: Literal["same", "new", "dismissed"]
    evidence: str
    operation_id: str = ""


class CompensationRequest(Body):
    source: str
    operation_id: str
    reason: str


class OperationAttemptReply(Reply):
    """One try at sending an operation."""

    id: _Text
    operation_id: _Text
    state: _Text = Field(description="started, succeeded, rejected, errored, abandoned or unknown")
    error: _Text | None
    resend: int | _Masked = Field(description="1 if the attempt was made while the outcome was unknown")
    thread_id: _Text | None
    checkpoint_id: _Text | None
    node: _Text | None
    started_at: _Seconds
    ended_at: _Seconds | None


class OperationReply(Reply):
    """One side effect. The keys that are not required are left out where they do not apply."""

    id: str
    tool: _Text | None
    business_key: _Text | None
    state: _Text = Field(description="prepared, unknown, confirmed or failed")
    arguments: Any
    idempotent: bool
    result: Any
    error: _Text | None
    settled_by: _Text | None
    evidence: _Text | None
    checkpoint_id: _Text | None
    node: _Text | None
    created_at: _Seconds
    updated_at: _Seconds
    deadline: _Seconds
    abilities: list[str] | _Masked = Field(description="`lookup` and `compensate`, if the agent's code has them")
    compensates: _Text | None = Field(description="The id of the operation that this one undoes")
    caveat: _Text = Field(default="", description="Why a recorded operation is unknown, or may have happened twice")
    recorded: bool = Field(default=False, description="True if it comes from the source's own history")
    attempts: list[OperationAttemptReply] | _Masked = Field(default=[], description="Left out of lists")
    thread_id: str | None
    settled: bool


class HeldCallReply(Reply):
    """A call that the ledger did not send, because a person has to decide what it is."""

    id: _Text
    kind: _Text = Field(description="place, key or approval")
    reason: _Text
    tool: _Text
    arguments: Any
    candidates: list[str] = Field(description="The ids of the operations that the call may repeat")
    thread_id: str | None
    checkpoint_id: _Text | None
    node: _Text | None
    created_at: _Seconds
    state: str = Field(description="held, same, new or dismissed")
    operation_id: _Text | None = Field(description="The operation that the call was decided to be the same as")
    decided_by: _Text | None
    evidence: _Text | None


class SettlementReply(ProposalReply):
    """A settlement of an operation, a lookup, or a decision about a held call. Its `reason` is the evidence."""

    operation_id: str = Field(description="The id of the operation or of the held call")
    outcome: str = Field(description="confirmed, failed, unknown, lookup, same, new or dismissed")


class CompensationReply(ProposalReply):
    """A proposal to undo a confirmed operation."""

    operation_id: str
    details: str = Field(description="The traceback and output of a compensation that failed")
