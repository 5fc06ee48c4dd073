"""A person decides what became of an operation whose outcome was never recorded."""

import json
from typing import Any

from django.db import transaction

from agentdebug import config
from agentdebug.access.models import User
from agentdebug.access.roles import require
from agentdebug.errors import BadInput, Conflict
from agentdebug.fields import key_of
from agentdebug.runs.queueing import Claim, Kind, enqueue, register
from agentdebug.sdk import tables
from ledger import operations
from ledger.models import Settlement


def settle(source_name: str, operation_id: str, outcome: str, result: Any, evidence: str, *, by: User) -> Settlement:
    require(by, "operator", "settle an operation")
    source = config.source(source_name)
    if not source.allow_writes:
        raise Conflict("This source is read-only. Enable writes with --allow-writes.")
    if outcome not in ("confirmed", "failed"):
        raise BadInput("Say whether the operation happened (confirmed) or did not (failed).")
    if not evidence.strip():
        raise BadInput("Say how you know: what did the provider's records show?")
    operation, _ = operations.find(source, operation_id)
    if operation.settled:
        raise Conflict(f"This operation is already {operation.state}.")
    if outcome == "failed" and operation.status == "prepared":
        raise Conflict("This call may still be on its way. It can be marked as failed once it shows as unknown.")
    with transaction.atomic():
        settlement = Settlement.objects.create(
            source=source_name,
            thread_id=operation.thread_id or "",
            state="queued",
            created_by=by,
            operation_id=operation_id,
            seen_deadline=operation.deadline,
            outcome=outcome,
            result=result,
            evidence=evidence.strip(),
        )
        settlement.audit(by, "requested", operation=operation_id, outcome=outcome, evidence=evidence.strip())
        enqueue("settle", settlement.pk, key_of("operation", operation_id), "Someone is settling it already.")
    return settlement


def _apply(subject: str, claim: Claim) -> None:
    settlement = Settlement.find(subject)
    result = json.dumps(settlement.result) if settlement.outcome == "confirmed" else None
    by, evidence = settlement.created_by.name, settlement.evidence.replace("\0", "")
    with operations.opened(config.source(settlement.source), write=True) as session:
        if session is None:
            raise Conflict("The ledger's tables are gone.")
        (operation,) = tables.operations(session, "WHERE id = ?", [settlement.operation_id])
        done_before = (operation.state, operation.settled_by, operation.evidence) == (settlement.outcome, by, evidence)
        operation.deadline = settlement.seen_deadline
        if not done_before and not tables.settle(session, operation, settlement.outcome, result, by, evidence):
            raise Conflict("The operation changed in the meantime, and was left as it is.")
    with claim.finishing():
        settlement.move(["queued"], "applied")


def _give_up(subject: str, reason: str) -> None:
    Settlement.find(subject).move(["queued"], "refused", message=reason)


register("settle", Kind("production", _apply, _give_up))
