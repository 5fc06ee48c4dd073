"""Gives the ledger the operations that a source's own history records, such as a workflow's activities.

That history is not ours to change. So what a person has settled about it is kept in our database, and laid over it.
"""

import json
from dataclasses import replace

from django.conf import settings
from django.utils.module_loading import import_string

from agentdebug.config import SourceConfig
from agentdebug.sdk.tables import Operation
from ledger.models import Settlement
from ledger.recorded import Supplier
from ledger.states import SettlementState


def supplier_of(source: SourceConfig) -> Supplier | None:
    """Returns what reads the source's own operations. Returns None if it has none, or if a query replaces them."""
    supplier: Supplier | None = None if source.ledger_query else import_string(settings.RECORDED_OPERATIONS)(source)
    return supplier and (lambda thread_ids: _as_settled(source, supplier(thread_ids)))


def _as_settled(source: SourceConfig, found: list[Operation]) -> list[Operation]:
    """Gives each unknown operation its latest settlement. Once the history knows the outcome, that counts instead."""
    if all(operation.settled for operation in found):
        return found
    applied = Settlement.objects.filter(source=source.name, state=SettlementState.APPLIED).order_by("pk")
    latest = {settlement.operation_id: settlement for settlement in applied}
    return [op if op.settled or op.id not in latest else _with(op, latest[op.id]) for op in found]


def _with(operation: Operation, settlement: Settlement) -> Operation:
    return replace(
        operation,
        state=settlement.outcome,
        result=json.dumps(settlement.result) if settlement.outcome == "confirmed" else None,
        settled_by=settlement.signatures,
        evidence=settlement.reason,
        updated_at=settlement.updated_at.timestamp(),
    )
