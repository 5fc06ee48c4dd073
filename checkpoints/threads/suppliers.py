"""Lets the ledger's pages show the operations that a source records itself."""

from agentdebug.config import SourceConfig
from checkpoints.sources.stores import Store
from ledger.supplied import Supplier


def supplier(source: SourceConfig) -> Supplier | None:
    adapter = Store(source).adapter
    return adapter.operations if adapter.records_operations else None
