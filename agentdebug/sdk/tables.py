"""The ledger's tables and state machine. The dashboard reads and settles through this module too.

operation  prepared -> confirmed | failed | unknown
           unknown  -> confirmed | failed, or prepared again for an idempotent resend
           failed   -> prepared, for another try
           confirmed is final, and a late receipt always gets there
attempt    started -> succeeded | rejected | errored | abandoned
"""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from typing import Any, Protocol

OPERATIONS, ATTEMPTS, MIGRATIONS = "agentdebug_operations", "agentdebug_attempts", "agentdebug_migrations"
STATES = ("prepared", "confirmed", "unknown", "failed")

_VERSIONS = [
    [
        f"""CREATE TABLE {OPERATIONS} (
            id TEXT PRIMARY KEY, tool TEXT NOT NULL, business_key TEXT, state TEXT NOT NULL,
            arguments TEXT NOT NULL, identity TEXT NOT NULL, idempotent INTEGER NOT NULL,
            result TEXT, error TEXT, settled_by TEXT, evidence TEXT,
            thread_id TEXT, checkpoint_id TEXT, node TEXT,
            created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
            deadline DOUBLE PRECISION NOT NULL, UNIQUE (tool, business_key))""",
        f"CREATE INDEX {OPERATIONS}_thread ON {OPERATIONS} (thread_id)",
        f"CREATE INDEX {OPERATIONS}_state ON {OPERATIONS} (state, created_at)",
        f"CREATE INDEX {OPERATIONS}_created ON {OPERATIONS} (created_at)",
        f"""CREATE TABLE {ATTEMPTS} (
            id TEXT PRIMARY KEY, operation_id TEXT NOT NULL, state TEXT NOT NULL, error TEXT, resend INTEGER NOT NULL,
            thread_id TEXT, checkpoint_id TEXT, node TEXT,
            started_at DOUBLE PRECISION NOT NULL, ended_at DOUBLE PRECISION)""",
        f"CREATE INDEX {ATTEMPTS}_operation ON {ATTEMPTS} (operation_id)",
        f"CREATE INDEX {ATTEMPTS}_thread ON {ATTEMPTS} (thread_id)",
    ]
]


class Session(Protocol):
    """An open transaction. Placeholders are written `?`."""

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Any]: ...

    def table(self, name: str) -> str: ...


@dataclasses.dataclass(frozen=True)
class Site:
    """Where in a graph a call was made. All None outside one."""

    thread_id: str | None = None
    checkpoint_id: str | None = None  # of the root graph
    node: str | None = None


@dataclasses.dataclass
class Operation:
    id: str
    tool: str
    business_key: str | None
    state: str
    arguments: str  # JSON, as is the result
    identity: str
    idempotent: int
    result: str | None
    error: str | None
    settled_by: str | None
    evidence: str | None
    thread_id: str | None
    checkpoint_id: str | None
    node: str | None
    created_at: float
    updated_at: float
    deadline: float

    @property
    def status(self) -> str:
        """The state, counting that a killed process cannot say so: past its deadline a call is unknown."""
        return "unknown" if self.state == "prepared" and self.deadline < time.time() else self.state

    @property
    def settled(self) -> bool:
        return self.state in ("confirmed", "failed")


@dataclasses.dataclass
class Attempt:
    id: str
    operation_id: str
    state: str
    error: str | None
    resend: int  # made while the outcome was unknown
    thread_id: str | None
    checkpoint_id: str | None
    node: str | None
    started_at: float
    ended_at: float | None


def migrate(session: Session) -> None:
    session.rows(f"CREATE TABLE IF NOT EXISTS {MIGRATIONS} (version INTEGER PRIMARY KEY)")
    applied = len(session.rows(f"SELECT version FROM {MIGRATIONS}"))
    for version, statements in enumerate(_VERSIONS[applied:], applied + 1):
        for statement in statements:
            session.rows(statement)
        session.rows(f"INSERT INTO {MIGRATIONS} VALUES (?)", [version])


def _columns(kind: Any) -> str:
    return ", ".join(field.name for field in dataclasses.fields(kind))


def _insert(session: Session, table: str, row: Operation | Attempt) -> None:
    values = dataclasses.astuple(row)
    session.rows(
        f"INSERT INTO {session.table(table)} ({_columns(row)}) VALUES ({', '.join('?' * len(values))})", values
    )


def operations(session: Session, clause: str, params: Sequence[Any] = ()) -> list[Operation]:
    found = session.rows(f"SELECT {_columns(Operation)} FROM {session.table(OPERATIONS)} {clause}", params)
    return [Operation(*row) for row in found]


def attempts(session: Session, operation_id: str) -> list[Attempt]:
    sql = f"SELECT {_columns(Attempt)} FROM {session.table(ATTEMPTS)} WHERE operation_id = ? ORDER BY started_at"
    return [Attempt(*row) for row in session.rows(sql, [operation_id])]


def create(
    session: Session, tool: str, key: str, arguments: str, identity: str, idempotent: bool, site: Site
) -> Operation:
    now = time.time()
    outcome = (None, None, None, None)
    operation = Operation(
        f"op-{uuid.uuid4().hex}", tool, key, "prepared", arguments, identity, int(idempotent),
        *outcome, site.thread_id, site.checkpoint_id, site.node, now, now, now,
    )  # fmt: skip
    _insert(session, OPERATIONS, operation)
    return operation


def replace_arguments(session: Session, operation_id: str, arguments: str, identity: str) -> None:
    """For another try at an operation that definitely did nothing."""
    sql = f"UPDATE {session.table(OPERATIONS)} SET arguments = ?, identity = ? WHERE id = ? AND state = 'failed'"
    session.rows(sql, [arguments, identity, operation_id])


def start_attempt(session: Session, operation_id: str, site: Site, timeout: float, *, resend: bool) -> str:
    now = time.time()
    _abandon_attempts(session, operation_id)
    session.rows(
        f"UPDATE {session.table(OPERATIONS)} SET state = 'prepared', error = NULL, settled_by = NULL,"
        " evidence = NULL, updated_at = ?, deadline = ? WHERE id = ? AND state <> 'confirmed'",
        [now, now + timeout, operation_id],
    )
    attempt = Attempt(
        uuid.uuid4().hex,
        operation_id,
        "started",
        None,
        int(resend),
        site.thread_id,
        site.checkpoint_id,
        site.node,
        now,
        None,
    )
    _insert(session, ATTEMPTS, attempt)
    return attempt.id


def end_attempt(session: Session, operation_id: str, attempt_id: str, state: str, detail: str) -> None:
    """`detail` is the result if the attempt succeeded, otherwise its error."""
    now, table = time.time(), session.table(OPERATIONS)
    error = None if state == "succeeded" else detail
    session.rows(
        f"UPDATE {session.table(ATTEMPTS)} SET state = ?, error = ?, ended_at = ? WHERE id = ?",
        [state, error, now, attempt_id],
    )
    if state == "succeeded":
        sql = (
            f"UPDATE {table} SET state = 'confirmed', result = ?, error = NULL, updated_at = ?"
            " WHERE id = ? AND state <> 'confirmed'"
        )
        session.rows(sql, [detail, now, operation_id])
        return
    history = attempts(session, operation_id)
    if history[-1].id == attempt_id:
        # Refusing a resend says nothing about the earlier attempt, which may have got through.
        certain = state == "rejected" and not history[-1].resend
        sql = f"UPDATE {table} SET state = ?, error = ?, updated_at = ? WHERE id = ? AND state = 'prepared'"
        session.rows(sql, ["failed" if certain else "unknown", error, now, operation_id])


def settle(session: Session, operation: Operation, state: str, result: str | None, by: str, evidence: str) -> bool:
    """Records what a person found out. False if the operation has changed since they looked at it."""
    changed = session.rows(
        f"UPDATE {session.table(OPERATIONS)} SET state = ?, result = ?, settled_by = ?, evidence = ?, updated_at = ?"
        " WHERE id = ? AND state IN ('prepared', 'unknown') AND deadline = ? RETURNING id",
        [state, result, by, evidence, time.time(), operation.id, operation.deadline],
    )
    if changed:
        _abandon_attempts(session, operation.id)
    return bool(changed)


def _abandon_attempts(session: Session, operation_id: str) -> None:
    sql = f"UPDATE {session.table(ATTEMPTS)} SET state = 'abandoned' WHERE operation_id = ? AND state = 'started'"
    session.rows(sql, [operation_id])
