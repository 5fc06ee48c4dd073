"""Reads a source's operation ledger."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from agentdebug.access.masking import mask
from agentdebug.addresses import SqliteAddress
from agentdebug.config import SourceConfig
from agentdebug.databases import PostgresSession, Session, connect
from agentdebug.errors import BadInput, NotFound
from agentdebug.sdk import tables
from agentdebug.sdk.tables import Attempt, Operation

FILTERS = ("unsettled", "confirmed", "failed")
_UNSETTLED = "state IN ('prepared', 'unknown')"


@contextmanager
def opened(source: SourceConfig, *, write: bool = False) -> Iterator[Session | None]:
    """None where no agent has recorded an operation."""
    address = source.ledger_address(write=write)
    with connect(address, write=write) as session:
        if isinstance(session, PostgresSession):
            schemas = session.schemas_with(tables.OPERATIONS)
            if session.schema not in schemas and len(schemas) > 1:
                raise BadInput(f"{address} has a ledger in several schemas. Add ?schema=NAME to the ledger's URL.")
            session.schema = session.schema if session.schema in schemas else next(iter(schemas), None)
            yield session if schemas else None
        else:
            assert isinstance(address, SqliteAddress)
            yield session if session.columns(tables.OPERATIONS) else None


def of_thread(source: SourceConfig, thread_id: str) -> list[Operation] | None:
    """Those that the thread started or tried again, oldest first. None if there is no ledger."""
    with opened(source) as session:
        if session is None:
            return None
        tried = f"SELECT operation_id FROM {session.table(tables.ATTEMPTS)} WHERE thread_id = ?"
        return tables.operations(session, f"WHERE id IN ({tried}) ORDER BY created_at", [thread_id])


def search(source: SourceConfig, state: str, query: str, offset: int, limit: int) -> list[Operation] | None:
    """Newest first; unsettled ones oldest first, as a queue."""
    if state and state not in FILTERS:
        raise BadInput(f"state must be one of: {', '.join(FILTERS)}.")
    conditions = [_UNSETTLED if state == "unsettled" else f"state = '{state}'" if state else "1 = 1"]
    if query:
        conditions.append("? IN (id, business_key, tool, thread_id)")
    order = "created_at" if state == "unsettled" else "created_at DESC"
    clause = f"WHERE {' AND '.join(conditions)} ORDER BY {order}, id LIMIT {int(limit)} OFFSET {int(offset)}"
    with opened(source) as session:
        return tables.operations(session, clause, [query] if query else []) if session else None


def find(source: SourceConfig, operation_id: str) -> tuple[Operation, list[Attempt]]:
    with opened(source) as session:
        for operation in tables.operations(session, "WHERE id = ?", [operation_id]) if session else ():
            assert session
            return operation, tables.attempts(session, operation_id)
    raise NotFound(f"The ledger of {source.name!r} has no operation {operation_id!r}.")


def describe(operation: Operation) -> dict[str, Any]:
    """Masked, for pages and the API."""
    fields = {**asdict(operation), "state": operation.status, "idempotent": bool(operation.idempotent)}
    fields |= {"arguments": _plain(operation.arguments), "result": _plain(operation.result)}
    del fields["identity"], fields["thread_id"]
    return {**mask(fields), "thread_id": operation.thread_id, "settled": operation.settled}


def describe_attempts(attempts: list[Attempt]) -> list[dict[str, Any]]:
    return [mask(asdict(attempt)) for attempt in attempts]


def _plain(text: str | None) -> Any:
    """Keys that start with $ are the agent's here, and must not pass for one of our forms."""

    def unmarked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {f" {key}" if key.startswith("$") else key: value for key, value in pairs}

    return json.loads(text or "null", parse_constant=str, object_pairs_hook=unmarked)
