"""Finds the operations that a source's own history records. Each id names its thread, so no search is needed."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from agentdebug.sdk.tables import STATES, Attempt, Operation

Supplier = Callable[[Sequence[str] | None], list[Operation]]
"""Gives the operations of these threads, or of all."""

_ID = re.compile(r"[0-9a-f]{12}-(.*)")


@dataclass
class Recorded(Operation):
    """An operation that comes from a source's own history, with its attempts."""

    attempts: list[Attempt] = field(default_factory=list)
    caveat: str = ""  # why its outcome is unknown, or why it may have happened twice
    running: bool = False  # the source may still attempt it


def operation_id(thread_id: str, key: str) -> str:
    """Returns an id that names the thread. It has no slash or percent sign, which would not survive in a URL path."""
    escaped = quote(thread_id, safe="", errors="surrogatepass").replace("~", "%7E").replace("%", "~")
    return f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:12]}-{escaped}"


def thread_of(operation_id: str) -> str | None:
    found = _ID.fullmatch(operation_id)
    return found and unquote(found[1].replace("~", "%"))


def in_order(found: Iterable[Operation], state: str) -> list[Operation]:
    """Sorts newest first. Unsettled operations are a queue, so they come oldest first."""
    return sorted(found, key=lambda op: (op.created_at if state == "unsettled" else -op.created_at, op.id))


def search(supplier: Supplier, state: str, query: str) -> list[Operation]:
    """Returns the matching operations in the ledger's order. A thread that is not listed is still found by its id."""
    found = {operation.id: operation for operation in supplier(None)}
    if query:
        found |= {operation.id: operation for operation in supplier([query, *filter(None, [thread_of(query)])])}
    wanted = {"": STATES, "unsettled": ("prepared", "unknown")}.get(state, (state,))
    matching = [
        op
        for op in found.values()
        if op.state in wanted and query in ("", op.id, op.business_key, op.tool, op.thread_id)
    ]
    return in_order(matching, state)


def find(supplier: Supplier, id_: str) -> tuple[Operation, list[Attempt]] | None:
    thread_id = thread_of(id_)
    for operation in supplier(None if thread_id is None else [thread_id]):
        if operation.id == id_:
            return operation, operation.attempts if isinstance(operation, Recorded) else []
    return None
