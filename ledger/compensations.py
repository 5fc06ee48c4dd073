"""Undoes a confirmed operation. That is an effect like any other, so it takes an approval and is sent once."""

from typing import Any

from django.db import transaction

from agentdebug.access.models import User
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.core.errors import Conflict, Problem
from agentdebug.core.fields import key_of
from agentdebug.launcher.client import RunnerRefused
from agentdebug.masking import mask_text
from agentdebug.runner.protocol.messages import StartingMessage
from agentdebug.runs.leases import Claim
from agentdebug.runs.queue import enqueue
from agentdebug.sdk.tables import Operation
from ledger import operations, reconciliation
from ledger.models import Compensation
from ledger.owners import place_of_call
from ledger.states import CompensationState

WORKING = (CompensationState.APPROVED, CompensationState.RUNNING)
_UNDER_WAY = "A worker is busy with this operation. Try again when it has finished."


def _undoable(source_name: str, operation_id: str) -> Operation:
    source = reconciliation.writable(source_name)
    operation, _ = operations.find(source, operation_id)
    if operation.state != "confirmed":
        raise Conflict(f"Only a confirmed operation can be compensated, and this one is {operation.status}.")
    reconciliation.must_be_able(source, operation, "compensate")
    if (earlier := operations.compensation_of(source, operation)) and earlier.state != "failed":
        raise Conflict(f"This operation has been compensated already, by {earlier.id}, which is {earlier.status}.")
    return operation


def _digest(compensation: Compensation, operation: Operation) -> str:
    return review.digest_of(
        "compensation", compensation.pk, compensation.reason, operation.id, operation.arguments, operation.result
    )


def propose(source_name: str, operation_id: str, reason: str, *, by: User) -> Compensation:
    require(by, "operator", "propose a compensation", place_of_call(source_name, operation_id, by))
    operation = _undoable(source_name, operation_id)
    review.require_reason(reason)
    with transaction.atomic():
        compensation = Compensation.objects.create(
            source=source_name,
            thread_id=operation.thread_id or "",
            state=CompensationState.NEW,
            created_by=by,
            operation_id=operation.id,
            reason=mask_text(reason.strip()),
        )
        compensation.audit(by, "requested", operation=operation.id, reason=compensation.reason)
        review.open_review(compensation, CompensationState.NEW, _digest(compensation, operation))
    return compensation


def approve(compensation: Compensation, digest: str, *, by: User) -> None:
    def check() -> None:
        _undoable(compensation.source, compensation.operation_id)

    lock = key_of("operation", compensation.operation_id)
    review.approve(
        compensation,
        digest,
        by,
        check,
        lambda: enqueue("compensate", compensation.pk, lock, _UNDER_WAY, compensation.source),
    )


def perform(subject: str, claim: Claim) -> None:
    """Sends an approved compensation. If this runs again, the ledger keeps it from being sent twice."""
    compensation = Compensation.find(subject)
    source = reconciliation.writable(compensation.source)
    operation, _ = operations.find(source, compensation.operation_id)
    if _digest(compensation, operation) != compensation.digest:
        raise Conflict("The operation is no longer the one that was approved. Propose the compensation again.")

    def starting(_: StartingMessage) -> None:
        if compensation.state == CompensationState.APPROVED:
            review.must_still_hold(compensation)
        else:  # another worker has started it in time
            review.recheck_people(compensation)
        with claim.transaction():
            compensation.move([CompensationState.APPROVED], CompensationState.RUNNING)

    try:
        reconciliation.run(source, operation, "compensate", claim, starting)
    except RunnerRefused as refusal:
        with claim.finishing():
            give_up(subject, refusal)
        return
    with claim.finishing():
        compensation.move(WORKING, CompensationState.APPLIED)


def give_up(subject: str, problem: Problem) -> None:
    compensation = Compensation.find(subject)
    why: dict[str, Any] = {"message": str(problem), "details": getattr(problem, "details", "")}
    if not compensation.move([CompensationState.RUNNING], CompensationState.FAILED, **why):
        compensation.move([CompensationState.APPROVED], CompensationState.REFUSED, **why)


def describe(compensation: Compensation) -> dict[str, Any]:
    review.expire_if_due(compensation)
    return {**review.describe(compensation), "operation_id": compensation.operation_id, "details": compensation.details}
