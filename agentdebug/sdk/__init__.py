"""The operation ledger: records a side effect before it is sent, so that it is never sent twice blindly."""

from .errors import Held, LedgerUnavailable, Refused
from .guards import current_operation_id
from .ledger import Ledger

__all__ = ["Held", "Ledger", "LedgerUnavailable", "Refused", "current_operation_id"]
