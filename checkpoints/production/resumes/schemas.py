"""What the API takes and returns about resumes."""

from typing import Any

from pydantic import Field

from agentdebug.web.schemas import Masked, MaskedText, Reply
from checkpoints.production.common.schemas import InterventionReply, Texts, ThreadRequest


class ResumeRequest(ThreadRequest):
    answers: dict[str, Any] = {}
    context: dict[str, Any] | None = None
    reason: str = ""
    head: str | None = None


class ResumeQuestionReply(Reply):
    id: Any = Field(description="The interrupt's id as it was stored: text, or null for an old LangGraph.")
    node: MaskedText
    value: Any
    answer_schema: Any = Field(None, alias="schema")  # pydantic has its own use for that name
    line: MaskedText = ""


class ResumeReasonReply(Reply):
    verdict: MaskedText = Field(description="It is `safe`, `cannot_tell` or `blocked`.")
    title: MaskedText
    text: MaskedText
    operation_id: MaskedText | None = Field(description="The operation or held call that has to be settled first.")
    about: MaskedText = Field("", description="It is `code`, `context` or empty.")


class ResumeEffectReply(Reply):
    id: MaskedText
    tool: MaskedText | None
    node: MaskedText | None
    state: MaskedText


class ResumePreflightReply(Reply):
    """The preflight says whether a resume is safe.

    The one that a resume keeps lacks some keys if an earlier release stored it, and all if its key is missing.
    """

    head_id: MaskedText = ""
    will_run: Texts = []
    questions: list[ResumeQuestionReply] | Masked = []
    reasons: list[ResumeReasonReply] | Masked = []
    effects: list[ResumeEffectReply] | Masked = []
    verdict: MaskedText = Field("", description="It is the worst verdict among the reasons.")
    context: dict[str, Any] | None = Field(None, description="Present once the sandbox has checked the resume.")
    context_seal: MaskedText = Field("", description="A digest of the context, which changes with any of its fields.")


class ResumeStepReply(Reply):
    checkpoint_id: MaskedText
    step: int | Masked | None
    nodes: Texts


class ResumeReply(InterventionReply):
    answers: dict[str, Any]
    context: dict[str, Any] | None
    preflight: ResumePreflightReply | Masked
    steps: list[ResumeStepReply] | Masked = Field(description="The checkpoints that the resume made, oldest first.")
    runs_as: str
    cancelled_by: str | None
