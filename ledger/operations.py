"""Reads a source's operation ledger."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.config import SourceConfig
from agentdebug.core.addresses import SqliteAddress
from agentdebug.core.databases import PostgresSession, Session, connect
from agentdebug.core.errors import BadInput, NotFound
from agentdebug.masking import mask, repeats
from agentdebug.masking.secret_values import secrets_in
from agentdebug.sdk import holds, tables
from agentdebug.sdk.holds import Hold
from agentdebug.sdk.tables import Attempt, Operation
from ledger import custom_table, recorded
from ledger.supplied import supplier_of

FILTERS = ("unsettled", "confirmed", "failed")
_MAX_HOLDS = 5_000
_THREADS_A_QUERY = 500
_UNSETTLED = "state IN ('prepared', 'unknown')"


@contextmanager
def opened(source: SourceConfig, *, write: bool = False) -> Iterator[Session | None]:
    """Yields a session on the SDK's tables, or None if no agent has recorded an operation there."""
    if source.ledger_query or not source.may_have_ledger:
        yield None
        return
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


def _select(source: SourceConfig, clause: str, params: list[Any]) -> list[Operation] | None:
    """Returns the operations that `clause` selects, or None if there is no ledger."""
    if source.ledger_query:
        return custom_table.select(source, clause, params)
    with opened(source) as session:
        return tables.operations(session, clause, params) if session else None


def of_thread(source: SourceConfig, thread_id: str) -> list[Operation] | None:
    """Returns the operations that the thread started or tried again, oldest first, or None if there is no ledger."""
    if source.ledger_query or supplier_of(source):
        return of_threads(source, [thread_id])
    with opened(source) as session:
        if session is None:
            return None
        tried = f"SELECT operation_id FROM {session.table(tables.ATTEMPTS)} WHERE thread_id = ?"
        return tables.operations(session, f"WHERE id IN ({tried}) ORDER BY created_at", [thread_id])


def of_threads(source: SourceConfig, thread_ids: Sequence[str]) -> list[Operation]:
    """Returns the operations that these threads started, oldest first."""
    own = supplier(thread_ids) if (supplier := _unguarded(source)) else []
    return sorted([*own, *_in_tables(source, thread_ids)], key=lambda operation: operation.created_at)


def _unguarded(source: SourceConfig) -> recorded.Supplier | None:
    """Returns what reads the source's own operations, less those of tools that the SDK guards in that thread."""
    if (supplier := supplier_of(source)) is None or not source.ledger:
        return supplier

    def others(thread_ids: Sequence[str] | None) -> list[Operation]:
        own = supplier(thread_ids)
        threads = sorted({operation.thread_id or "" for operation in own})
        parts = (threads[n : n + _THREADS_A_QUERY] for n in range(0, len(threads), _THREADS_A_QUERY))
        guarded = {(operation.thread_id, operation.tool) for part in parts for operation in _in_tables(source, part)}
        return [operation for operation in own if (operation.thread_id, operation.tool) not in guarded]

    return others


def _in_tables(source: SourceConfig, thread_ids: Sequence[str]) -> list[Operation]:
    named = [thread_id for thread_id in thread_ids if "\0" not in thread_id]
    clause = f"WHERE thread_id IN ({', '.join('?' * len(named)) or 'NULL'}) ORDER BY created_at"
    return _select(source, clause, named) or []


def compensation_of(source: SourceConfig, operation: Operation) -> Operation | None:
    found = _select(source, "WHERE tool = ? AND business_key = ?", [f"undo {operation.tool}", operation.id])
    return found[0] if found else None


def open_holds(source: SourceConfig, thread_id: str | None = None) -> list[Hold]:
    """Returns the held calls that nobody has decided, oldest first."""
    only, params = ("", []) if thread_id is None else ("AND thread_id = ?", [thread_id])
    with opened(source) as session:
        return (
            holds.select(session, f"WHERE state = 'open' {only} ORDER BY created_at LIMIT {_MAX_HOLDS}", params)
            if session
            else []
        )


def find_hold(source: SourceConfig, hold_id: str) -> Hold:
    with opened(source) as session:
        for hold in holds.select(session, "WHERE id = ?", [hold_id]) if session else ():
            return hold
    raise NotFound(f"The ledger of {source.name!r} has no held call {hold_id!r}.")


def search(source: SourceConfig, state: str, query: str, offset: int, limit: int) -> list[Operation] | None:
    """Returns a page of operations, newest first. Unsettled ones are a queue, so they come oldest first."""
    if state and state not in FILTERS:
        raise BadInput(f"The state must be one of: {', '.join(FILTERS)}.")
    if supplier := _unguarded(source):
        found = [*recorded.search(supplier, state, query), *(_search(source, state, query, 0, offset + limit) or ())]
        return recorded.in_order(found, state)[offset : offset + limit]
    return _search(source, state, query, offset, limit)


def _search(source: SourceConfig, state: str, query: str, offset: int, limit: int) -> list[Operation] | None:
    conditions = [_UNSETTLED if state == "unsettled" else f"state = '{state}'" if state else "1 = 1"]
    if query:
        conditions.append("? IN (id, business_key, tool, thread_id)")
    order = "created_at" if state == "unsettled" else "created_at DESC"
    clause = f"WHERE {' AND '.join(conditions)} ORDER BY {order}, id LIMIT {int(limit)} OFFSET {int(offset)}"
    return _select(source, clause, [query] if query else [])


def find(source: SourceConfig, operation_id: str) -> tuple[Operation, list[Attempt]]:
    if (supplier := supplier_of(source)) and (found := recorded.find(supplier, operation_id)):
        return found
    for operation in _select(source, "WHERE id = ?", [operation_id]) or ():
        with opened(source) as session:
            return operation, tables.attempts(session, operation_id) if session else []
    raise NotFound(f"The ledger of {source.name!r} has no operation {operation_id!r}.")


def describe(source: str, operation: Operation, attempts: Sequence[Attempt] | None = None) -> dict[str, Any]:
    """Returns an operation as pages and the API show it, with its secrets and those of its thread masked."""
    with places.hiding(Place(source, operation.thread_id)):
        return _masked_operation(operation, attempts)


def describe_all(source: str, calls: Sequence[Operation | Hold]) -> list[dict[str, Any]]:
    """Describes operations and held calls, in their order. It reads the secrets of each thread once."""
    secrets_of, described = cache(places.secrets_of), []
    for call in calls:
        with repeats.hiding(partial(secrets_of, Place(source, call.thread_id))):
            described.append(_masked_hold(call) if isinstance(call, Hold) else _masked_operation(call, None))
    return described


def _masked_operation(operation: Operation, attempts: Sequence[Attempt] | None) -> dict[str, Any]:
    own = {"arguments": _plain(operation.arguments), "result": _plain(operation.result)}
    fields = {**asdict(operation), **own, "state": operation.status, "idempotent": bool(operation.idempotent)}
    fields["abilities"] = [name for name in operation.abilities.split(",") if name]
    del fields["identity"], fields["thread_id"], fields["typed_result"], fields["owed_in"]
    with repeats.hiding(partial(secrets_in, own)):
        if fields.pop("attempts", None) is not None:
            del fields["running"]
            # The result is masked as it is in the state, where it stands under its activity's name.
            fields |= {"recorded": True, "result": mask(fields["result"], [operation.tool])}
        fields |= {} if attempts is None else {"attempts": list(map(asdict, attempts))}
        return {**mask(fields), "id": operation.id, "thread_id": operation.thread_id, "settled": operation.settled}


def _masked_hold(hold: Hold) -> dict[str, Any]:
    own = {"arguments": _plain(hold.arguments)}
    fields = {**asdict(hold), **own, "candidates": json.loads(hold.candidates)}
    del fields["subject"], fields["used"]
    with repeats.hiding(partial(secrets_in, own)):
        return {
            **mask(fields),
            "candidates": fields["candidates"],
            "thread_id": hold.thread_id,
            "state": "held" if hold.state == "open" else hold.state,
        }


def _plain(text: str | None) -> Any:
    """Parses stored JSON. A key that starts with $ gets a space before it, so that it cannot pass for one of ours."""

    def unmarked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {f" {key}" if key.startswith("$") else key: value for key, value in pairs}

    return json.loads(text or "null", parse_constant=str, object_pairs_hook=unmarked)
