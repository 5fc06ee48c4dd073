"""What the ledger's API takes and returns."""

from typing import Any, Literal

from pydantic import Field

from agentdebug.approvals.schemas import ProposalReply
from agentdebug.web.schemas import Body, Masked, MaskedText, Reply

_Seconds = int | float | Masked  # since 1970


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

    id: MaskedText
    operation_id: MaskedText
    state: MaskedText = Field(description="started, succeeded, rejected, errored, abandoned or unknown")
    error: MaskedText | None
    resend: int | Masked = Field(description="1 if the attempt was made while the outcome was unknown")
    thread_id: MaskedText | None
    checkpoint_id: MaskedText | None
    node: MaskedText | None
    started_at: _Seconds
    ended_at: _Seconds | None


class OperationReply(Reply):
    """One side effect. The keys that are not required are left out where they do not apply."""

    id: str
    tool: MaskedText | None
    business_key: MaskedText | None
    state: MaskedText = Field(description="prepared, unknown, confirmed or failed")
    arguments: Any
    idempotent: bool
    result: Any
    error: MaskedText | None
    settled_by: MaskedText | None
    evidence: MaskedText | None
    checkpoint_id: MaskedText | None
    node: MaskedText | None
    created_at: _Seconds
    updated_at: _Seconds
    deadline: _Seconds
    abilities: list[str] | Masked = Field(description="`lookup` and `compensate`, if the agent's code has them")
    compensates: MaskedText | None = Field(description="The id of the operation that this one undoes")
    caveat: MaskedText = Field(
        default="", description="Why a recorded operation is unknown, or may have happened twice"
    )
    recorded: bool = Field(default=False, description="True if it comes from the source's own history")
    attempts: list[OperationAttemptReply] | Masked = Field(default=[], description="Left out of lists")
    thread_id: str | None
    settled: bool


class HeldCallReply(Reply):
    """A call that the ledger did not send, because a person has to decide what it is."""

    id: MaskedText
    kind: MaskedText = Field(description="place, key or approval")
    reason: MaskedText
    tool: MaskedText
    arguments: Any
    candidates: list[str] = Field(description="The ids of the operations that the call may repeat")
    thread_id: str | None
    checkpoint_id: MaskedText | None
    node: MaskedText | None
    created_at: _Seconds
    state: str = Field(description="held, same, new or dismissed")
    operation_id: MaskedText | None = Field(description="The operation that the call was decided to be the same as")
    decided_by: MaskedText | None
    evidence: MaskedText | None


class SettlementReply(ProposalReply):
    """A settlement of an operation, a lookup, or a decision about a held call. Its `reason` is the evidence."""

    operation_id: str = Field(description="The id of the operation or of the held call")
    outcome: str = Field(description="confirmed, failed, unknown, lookup, same, new or dismissed")


class CompensationReply(ProposalReply):
    """A proposal to undo a confirmed operation."""

    operation_id: str
    details: str = Field(description="The traceback and output of a compensation that failed")
