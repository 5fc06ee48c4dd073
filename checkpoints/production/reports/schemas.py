"""The recovery report, as the API returns it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from agentdebug.access.schemas import AuditEntryReply
from agentdebug.web.schemas import Masked, MaskedText, Reply
from checkpoints.production.common.schemas import Texts
from checkpoints.production.repairs.schemas import RepairReply
from checkpoints.production.resumes.schemas import ResumeReply, ResumeStepReply
from ledger.schemas import OperationReply


class ReportFindingReply(Reply):
    thread_id: MaskedText
    namespace: MaskedText
    checkpoint_id: MaskedText
    step: int | Masked | None = None
    check: MaskedText
    severity: MaskedText
    message: MaskedText
    node: MaskedText
    evidence: Texts
    advice: MaskedText


class ReportStateReply(Reply):
    checkpoint_id: str
    step: int | None
    status: str
    next: Texts
    values: Any
    caveats: dict[str, str] = Field({}, description="Present if a state key is not known for sure.")


class ReportFinalStateReply(ReportStateReply):
    findings: list[ReportFindingReply]


class ReportStepReply(ResumeStepReply):
    resume: int


class ReportDoneReply(Reply):
    kind: Literal["repair", "resume"]
    id: int


class ReportInvariantReply(Reply):
    name: str
    holds: bool | None = Field(description="It is null until the sandbox has checked the thread's head.")
    message: str | None


class ReportReply(Reply):
    source: str
    thread_id: str
    made_at: datetime
    made_by: str
    revision: str | None = Field(description="The revision of the agent's code today.")
    fault: list[ReportFindingReply]
    state_before: ReportStateReply | None = Field(description="It is null if that checkpoint has been deleted.")
    ledger: list[OperationReply] | None = Field(description="It is null if the source has no ledger.")
    repairs: list[RepairReply]
    resumes: list[ResumeReply]
    done: list[ReportDoneReply] = Field(description="The repairs that were written, and the resumes that began to run.")
    actions: list[AuditEntryReply]
    resumed_steps: list[ReportStepReply]
    final_state: ReportFinalStateReply
    invariants: list[ReportInvariantReply]
    quarantine: str | None = Field(description="The reason, if the thread is quarantined.")
    audit_head: str
