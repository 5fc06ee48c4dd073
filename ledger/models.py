"""Our records of what people ask of the ledger. The SDK owns the tables of the ledger itself."""

from django.db import models

from agentdebug.access.records import state_field
from agentdebug.approvals.models import Proposal
from agentdebug.core.fields import AnyText, JsonText
from ledger.states import COMPENSATION_TRANSITIONS, SETTLEMENT_TRANSITIONS, CompensationState, SettlementState


class Settlement(Proposal):
    """A person's word on an operation or a held call. Its `reason` is the evidence.

    A settlement that lets a call be sent is proposed and approved. Any other is queued at once. A worker applies both.
    """

    transitions = SETTLEMENT_TRANSITIONS

    state = state_field(SettlementState)
    operation_id = models.TextField(db_index=True)  # or the id of the held call
    seen = models.CharField(max_length=32, default="")  # how the call stood, so that a later change shows
    outcome = models.CharField(max_length=20)  # a state, a decision, or `lookup`
    result = JsonText(default=None, null=True)  # for the decision `same`: the operation

    @property
    def signatures(self) -> str:
        return ", approved by ".join(user.name for user in (self.created_by, *self.approvers))


class Compensation(Proposal):
    """A proposal to undo a confirmed operation."""

    transitions = COMPENSATION_TRANSITIONS

    state = state_field(CompensationState)
    operation_id = models.CharField(max_length=100, db_index=True)
    details = AnyText(default="")
