"""Tells the SDK, through the ledger, which threads are quarantined and which resume may still send."""

from contextlib import suppress

from agentdebug.config import SourceConfig
from agentdebug.core.addresses import SqliteAddress
from agentdebug.core.databases import connect
from agentdebug.core.errors import Problem
from agentdebug.runner.protocol.jobs import LedgerIdentity
from agentdebug.sdk import tables
from ledger import operations

_REVOKED = "revoked"
# Two ways to tell one database from another. A replica shares the first, but a server may deny it.
_CLUSTER = "SELECT system_identifier::text || '/' || current_database() FROM pg_control_system()"
_SERVER = "SELECT extract(epoch FROM pg_postmaster_start_time())::text || '/' || current_database()"
_MAY_ASK_CLUSTER = "SELECT has_function_privilege('public', 'pg_control_system()', 'execute')"


def grant(source: SourceConfig, thread_id: str, lease: str) -> None:
    """Lets only the holder of `lease` send for the thread. A read-only ledger gets no fence, and the resume goes on."""
    with suppress(Problem), operations.opened(source, write=True) as session:
        if session:
            tables.set_fence(session, thread_id, "lease", lease)


def description(source: SourceConfig) -> LedgerIdentity:
    """Describes the source's ledger, so that a runner can tell whether the agent writes to the same one."""
    found: LedgerIdentity = {
        "name": "none",
        "file": "",
        "database": "",
        "latest": "",
        "own_table": bool(source.ledger_query),
    }
    if source.ledger_query or not source.may_have_ledger:
        return found
    address = source.ledger_address(write=False)
    if isinstance(address, SqliteAddress):
        return {**found, "name": str(address), "file": str(address.path)}
    with connect(address) as server, operations.opened(source) as session:
        query = _CLUSTER if server.rows(_MAY_ASK_CLUSTER)[0][0] else _SERVER
        found |= {"name": str(address), "database": server.rows(query)[0][0], "query": query}
        latest = tables.operations(session, "ORDER BY created_at DESC LIMIT 1") if session else []
    return {**found, "latest": latest[0].id if latest else ""}


def revoke(source: SourceConfig, thread_id: str) -> None:
    grant(source, thread_id, _REVOKED)


def quarantine_of(source: SourceConfig, thread_id: str) -> str | None:
    with operations.opened(source) as session:
        return tables.fence(session, thread_id)[0] if session else None


def give_up_waiting(source: SourceConfig, thread_id: str, since: float) -> None:
    with suppress(Problem), operations.opened(source, write=True) as session:
        if session:
            tables.give_up_waiting(session, thread_id, since)


def set_quarantine(source: SourceConfig, thread_id: str, reason: str | None) -> bool:
    """Sets or lifts a thread's quarantine. Returns False if there is no ledger to tell the SDK of it."""
    with operations.opened(source, write=True) as session:
        if session:
            tables.set_fence(session, thread_id, "quarantine", reason and reason.replace("\0", ""))
        return session is not None


def quarantined(source: SourceConfig) -> dict[str, str] | None:
    """Returns the reason for each quarantine by thread, or None if there is no ledger."""
    with operations.opened(source) as session:
        if session is None:
            return None
        return dict(
            session.rows(
                f"SELECT thread_id, quarantine FROM {session.table(tables.FENCES)} WHERE quarantine IS NOT NULL"
            )
        )
