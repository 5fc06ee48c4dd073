"""Gives the ledger the operations that a source's own history records, such as a workflow's activities."""

from django.conf import settings
from django.utils.module_loading import import_string

from agentdebug.config import SourceConfig
from ledger.recorded import Supplier


def supplier_of(source: SourceConfig) -> Supplier | None:
    """Returns what reads the source's own operations. Returns None if it has none, or if the config names a ledger."""
    if source.ledger or source.ledger_query:
        return None
    supplier: Supplier | None = import_string(settings.RECORDED_OPERATIONS)(source)
    return supplier
