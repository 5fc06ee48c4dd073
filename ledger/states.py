"""The states of settlements and compensations, and which may follow each."""

from collections.abc import Collection, Mapping

from django.db import models


class SettlementState(models.TextChoices):
    NEW = "new"  # only inside the transaction that proposes it
    PROPOSED = "proposed"
    APPROVED = "approved"
    QUEUED = "queued"  # where a settlement starts if it needs no approval
    APPLIED = "applied"
    REFUSED = "refused"
    REJECTED = "rejected"
    EXPIRED = "expired"
    CANCELLED = "cancelled"  # a later settlement took its place


SETTLEMENT_TRANSITIONS: Mapping[str, Collection[str]] = {
    SettlementState.NEW: {SettlementState.PROPOSED},
    SettlementState.PROPOSED: {
        SettlementState.APPROVED,
        SettlementState.REFUSED,
        SettlementState.REJECTED,
        SettlementState.EXPIRED,
        SettlementState.CANCELLED,
    },
    SettlementState.APPROVED: {SettlementState.APPLIED, SettlementState.REFUSED},
    SettlementState.QUEUED: {SettlementState.APPLIED, SettlementState.REFUSED},
}


class CompensationState(models.TextChoices):
    NEW = "new"  # only inside the transaction that proposes it
    PROPOSED = "proposed"
    APPROVED = "approved"
    RUNNING = "running"
    APPLIED = "applied"
    FAILED = "failed"  # the agent's code had started, so something may have been sent
    REFUSED = "refused"  # nothing was sent
    REJECTED = "rejected"
    EXPIRED = "expired"


COMPENSATION_TRANSITIONS: Mapping[str, Collection[str]] = {
    CompensationState.NEW: {CompensationState.PROPOSED},
    CompensationState.PROPOSED: {CompensationState.APPROVED, CompensationState.REJECTED, CompensationState.EXPIRED},
    CompensationState.APPROVED: {CompensationState.RUNNING, CompensationState.APPLIED, CompensationState.REFUSED},
    CompensationState.RUNNING: {CompensationState.APPLIED, CompensationState.FAILED},
}
