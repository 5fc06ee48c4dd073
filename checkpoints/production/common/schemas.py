"""The parts that several of this app's requests and replies share.

A field with a default is absent from some replies, so this app's routers set `exclude_unset`.
"""

from typing import TypeAlias

from pydantic import Field

from agentdebug.approvals.schemas import ProposalReply
from agentdebug.web.schemas import Body, Masked, MaskedText

Texts: TypeAlias = list[MaskedText] | Masked


class ThreadRequest(Body):
    source: str
    thread_id: str


class ThreadWithReason(ThreadRequest):
    reason: str


class InterventionReply(ProposalReply):
    """These are the keys that every repair and every resume has."""

    thread_id: str
    details: str = Field(description="The traceback and output, if the agent's code failed.")
    head: str = Field(description="The thread's head when this was proposed.")
    containment: str | None = Field(description="How well the sandbox contained the check.")
    revision: str | None = Field(description="The revision of the agent's code that was checked.")
    batch: int | None
