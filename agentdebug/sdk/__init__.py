"""The operation ledger, which keeps an agent from repeating a side effect after a crash, a retry or a rollback.

The ledger records each call before it is sent, and its result afterwards. When the call is made again, it gets the
recorded result. If nobody knows whether the first call went through, the second is held until a person decides.

    from agentdebug.sdk import Ledger

    ledger = Ledger("/srv/agent/threads.sqlite")

    @tool
    @ledger.operation(key="order", idempotent=True)
    def refund(order: str, cents: int, *, operation_id: str) -> dict:
        "Refund an order."
        return payments.refund(order, cents, idempotency_key=operation_id)

Start reading at `ledger.py`. From there a call goes through `guards.py`, `admission.py` and `tables.py`.
"""

from .errors import Held, LedgerUnavailable, Refused
from .guards import current_operation_id
from .ledger import Ledger

__all__ = ["Held", "Ledger", "LedgerUnavailable", "Refused", "current_operation_id"]
