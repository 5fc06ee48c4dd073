"""The ledger's tables and state machine. The dashboard reads and settles through this module too.

operation  prepared -> confirmed | failed | unknown
           unknown  -> confirmed | failed, or prepared again for an idempotent resend
           failed   -> prepared, for another try
           confirmed is final, and a late receipt always gets there
           what a person or a lookup settled can be corrected, until the agent acts on it
attempt    started -> succeeded | rejected | errored | abandoned
"""

import dataclasses
import functools
import time
import uuid
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from .errors import LedgerUnavailable

OPERATIONS, ATTEMPTS, MIGRATIONS = "agentdebug_operations", "agentdebug_attempts", "agentdebug_migrations"
BINDINGS, HOLDS, FENCES = "agentdebug_bindings", "agentdebug_holds", "agentdebug_fences"
STATES = ("prepared", "confirmed", "unknown", "failed")

_VERSIONS = [
    [
        f"""CREATE TABLE {OPERATIONS} (
            id TEXT PRIMARY KEY, tool TEXT NOT NULL, business_key TEXT, state TEXT NOT NULL,
            arguments TEXT NOT NULL, identity TEXT NOT NULL, idempotent INTEGER NOT NULL,
            result TEXT, error TEXT, settled_by TEXT, evidence TEXT,
            thread_id TEXT, checkpoint_id TEXT, node TEXT,
            created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
            deadline DOUBLE PRECISION NOT NULL, typed_result TEXT, abilities TEXT NOT NULL, compensates TEXT,
            owed_in TEXT, UNIQUE (tool, business_key))""",
        f"CREATE INDEX {OPERATIONS}_thread ON {OPERATIONS} (thread_id)",
        f"CREATE INDEX {OPERATIONS}_state ON {OPERATIONS} (state, created_at)",
        f"CREATE INDEX {OPERATIONS}_created ON {OPERATIONS} (created_at)",
        f"CREATE INDEX {OPERATIONS}_owed ON {OPERATIONS} (owed_in) WHERE owed_in IS NOT NULL",
        f"""CREATE TABLE {ATTEMPTS} (
            id TEXT PRIMARY KEY, operation_id TEXT NOT NULL, state TEXT NOT NULL, error TEXT, resend INTEGER NOT NULL,
            thread_id TEXT, checkpoint_id TEXT, node TEXT,
            started_at DOUBLE PRECISION NOT NULL, ended_at DOUBLE PRECISION)""",
        f"CREATE INDEX {ATTEMPTS}_operation ON {ATTEMPTS} (operation_id)",
        f"CREATE INDEX {ATTEMPTS}_thread ON {ATTEMPTS} (thread_id)",
        f"""CREATE TABLE {BINDINGS} (
            scope TEXT NOT NULL, seq INTEGER NOT NULL, slot TEXT NOT NULL, operation_id TEXT NOT NULL,
            born INTEGER NOT NULL, settled_up INTEGER NOT NULL, place TEXT NOT NULL, PRIMARY KEY (scope, seq))""",
        f"CREATE INDEX {BINDINGS}_slot ON {BINDINGS} (slot, seq)",
        f"CREATE INDEX {BINDINGS}_operation ON {BINDINGS} (operation_id)",
        f"""CREATE TABLE {HOLDS} (
            id TEXT PRIMARY KEY, subject TEXT NOT NULL, kind TEXT NOT NULL, reason TEXT NOT NULL, tool TEXT NOT NULL,
            arguments TEXT NOT NULL, candidates TEXT NOT NULL, thread_id TEXT, checkpoint_id TEXT, node TEXT,
            created_at DOUBLE PRECISION NOT NULL, state TEXT NOT NULL, operation_id TEXT, decided_by TEXT,
            evidence TEXT, used INTEGER NOT NULL)""",
        f"CREATE INDEX {HOLDS}_subject ON {HOLDS} (subject)",
        f"CREATE INDEX {HOLDS}_state ON {HOLDS} (state, created_at)",
        f"CREATE TABLE {FENCES} (thread_id TEXT PRIMARY KEY, quarantine TEXT, lease TEXT)",
    ]
]


class Session(Protocol):
    """An open transaction on the ledger's database. Placeholders are written `?`."""

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Any]: ...

    def table(self, name: str) -> str: ...


@dataclasses.dataclass(frozen=True)
class Site:
    """The thread, checkpoint and node from which a call was made. Outside a graph, they are None."""

    thread_id: str | None = None
    checkpoint_id: str | None = None  # of the root graph
    node: str | None = None


@dataclasses.dataclass
class Operation:
    """A row of the table of operations: one side effect, however often it was attempted."""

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
    typed_result: str | None = None  # where JSON alone would lose the result's types
    abilities: str = ""  # `lookup` and `compensate`, as its function has them
    compensates: str | None = None
    owed_in: str | None = None  # its scope, for as long as the agent has not been given its outcome

    @property
    def status(self) -> str:
        """Returns the state to show. An overdue `prepared` is `unknown`, as a killed process cannot say so."""
        return "unknown" if self.state == "prepared" and not self.is_awaited else self.state

    @property
    def is_awaited(self) -> bool:
        """Returns whether the last attempt may still report back: it has not raised or passed its deadline."""
        return self.error is None and self.deadline >= time.time()

    @property
    def settled(self) -> bool:
        return self.state in ("confirmed", "failed")


@dataclasses.dataclass
class Attempt:
    """A row of the table of attempts: one time that an operation was sent."""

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
    """Creates or upgrades the ledger's tables. Raises if they are of a newer version than this SDK."""
    session.rows(f"CREATE TABLE IF NOT EXISTS {MIGRATIONS} (version INTEGER PRIMARY KEY)")
    applied = len(session.rows(f"SELECT version FROM {MIGRATIONS}"))
    if applied > len(_VERSIONS):
        raise LedgerUnavailable("The ledger's tables are of a newer version than this SDK. Upgrade it.")
    for version, statements in enumerate(_VERSIONS[applied:], applied + 1):
        for statement in statements:
            session.rows(statement)
        session.rows(f"INSERT INTO {MIGRATIONS} VALUES (?)", [version])


@functools.cache
def columns(kind: Any) -> str:
    return ", ".join(field.name for field in dataclasses.fields(kind))


def insert(session: Session, table: str, row: Any) -> None:
    values, kind = list(vars(row).values()), row.__class__
    session.rows(
        f"INSERT INTO {session.table(table)} ({columns(kind)}) VALUES ({', '.join('?' * len(values))})", values
    )


def operations(session: Session, clause: str, params: Sequence[Any] = ()) -> list[Operation]:
    found = session.rows(f"SELECT {columns(Operation)} FROM {session.table(OPERATIONS)} {clause}", params)
    return [Operation(*row) for row in found]


def attempts(session: Session, operation_id: str) -> list[Attempt]:
    sql = f"SELECT {columns(Attempt)} FROM {session.table(ATTEMPTS)} WHERE operation_id = ? ORDER BY started_at"
    return [Attempt(*row) for row in session.rows(sql, [operation_id])]


def create(session: Session, timeout: float, **given: Any) -> Operation:
    now = time.time()
    outcome: dict[str, Any] = dict.fromkeys(("result", "error", "settled_by", "evidence"))
    times: dict[str, Any] = {"created_at": now, "updated_at": now, "deadline": now + timeout}
    operation = Operation(id=f"op-{uuid.uuid4().hex}", state="prepared", **outcome, **times, **given)
    insert(session, OPERATIONS, operation)
    return operation


def _update(session: Session, operation_id: str, only: str, **changes: Any) -> None:
    assigned = ", ".join(f"{name} = ?" for name in changes)
    sql = f"UPDATE {session.table(OPERATIONS)} SET {assigned} WHERE id = ? AND {only}"
    session.rows(sql, [*changes.values(), operation_id])


def replace_arguments(session: Session, operation_id: str, arguments: str, identity: str, scope: str) -> None:
    """Gives a failed operation the arguments of its next try. That is safe, as it definitely did nothing."""
    _update(session, operation_id, "state = 'failed'", arguments=arguments, identity=identity, owed_in=scope)


def delivered(session: Session, operation_id: str) -> None:
    """Notes that the agent has been given the operation's outcome. From then on, nobody can correct it."""
    _update(session, operation_id, "owed_in IS NOT NULL", owed_in=None)


def move_to(session: Session, operation_id: str, site: Site) -> None:
    """Files the operation under the step that called for it last. Its attempts keep their own steps."""
    _update(session, operation_id, "1 = 1", checkpoint_id=site.checkpoint_id, node=site.node)


def start_attempt(session: Session, operation_id: str, site: Site, timeout: float, *, first: bool, resend: bool) -> str:
    """Records that the operation is about to be sent, and returns the attempt's id. Older open ones end."""
    now = time.time()
    if not first:
        _abandon_attempts(session, operation_id)
        cleared = dict.fromkeys(("error", "settled_by", "evidence"))
        _update(
            session,
            operation_id,
            "state <> 'confirmed'",
            state="prepared",
            **cleared,
            updated_at=now,
            deadline=now + timeout,
        )
    place = site.thread_id, site.checkpoint_id, site.node
    insert(
        session,
        ATTEMPTS,
        attempt := Attempt(uuid.uuid4().hex, operation_id, "started", None, int(resend), *place, now, None),
    )
    return attempt.id


def _end_attempt(session: Session, attempt_id: str, state: str, error: str | None) -> None:
    sql = f"UPDATE {session.table(ATTEMPTS)} SET state = ?, error = ?, ended_at = ? WHERE id = ?"
    session.rows(sql, [state, error, time.time(), attempt_id])


def _confirm(session: Session, operation_id: str, only: str, result: str, typed: str | None, **more: Any) -> None:
    changes = {"result": result, "typed_result": typed, "error": None, "updated_at": time.time(), **more}
    _update(session, operation_id, only, state="confirmed", **changes)


def succeed(session: Session, operation_id: str, attempt_id: str, result: str, typed: str | None) -> None:
    """Records the result that an attempt returned, which confirms its operation."""
    _end_attempt(session, attempt_id, "succeeded", None)
    # A receipt takes the place of what a person supposed.
    only = "(state <> 'confirmed' OR settled_by <> 'lookup')"
    _confirm(session, operation_id, only, result, typed, owed_in=None, settled_by=None, evidence=None)


def confirm_by_lookup(session: Session, operation_id: str, result: str, typed: str | None) -> None:
    said = {"settled_by": "lookup", "evidence": "The provider has it."}
    _confirm(session, operation_id, "state <> 'confirmed'", result, typed, **said)
    _abandon_attempts(session, operation_id)


def fail(session: Session, operation_id: str, attempt_id: str, error: str, refused: bool) -> None:
    """Records that an attempt raised. Its operation becomes failed if the provider refused it, and else unknown."""
    _end_attempt(session, attempt_id, "rejected" if refused else "errored", error)
    if (latest := attempts(session, operation_id)[-1]).id == attempt_id:
        # Refusing a resend says nothing about the earlier attempt, which may have got through.
        outcome = {"state": "failed", "owed_in": None} if refused and not latest.resend else {"state": "unknown"}
        _update(session, operation_id, "state = 'prepared'", **outcome, error=error, updated_at=time.time())


def fence(session: Session, thread_id: str) -> tuple[str | None, str | None]:
    """Returns why the thread is quarantined, and the lease that a resume must hold. Either may be None."""
    found = session.rows(f"SELECT quarantine, lease FROM {session.table(FENCES)} WHERE thread_id = ?", [thread_id])
    return (found[0][0], found[0][1]) if found else (None, None)


def set_fence(session: Session, thread_id: str, part: Literal["quarantine", "lease"], value: str | None) -> None:
    """Sets a thread's quarantine or its lease. None clears it."""
    session.rows(
        f"INSERT INTO {session.table(FENCES)} (thread_id, {part}) VALUES (?, ?)"
        f" ON CONFLICT (thread_id) DO UPDATE SET {part} = excluded.{part}",
        [thread_id, value],
    )


def settle(session: Session, operation: Operation, state: str, result: str | None, by: str, evidence: str) -> bool:
    """Records what a person found out. Returns False if the operation has changed since they looked at it."""
    changed = session.rows(
        f"UPDATE {session.table(OPERATIONS)} SET state = ?, result = ?, typed_result = NULL, settled_by = ?,"
        " evidence = ?, updated_at = ? WHERE id = ? AND updated_at = ? AND owed_in IS NOT NULL RETURNING id",
        [state, result, by, evidence, time.time(), operation.id, operation.updated_at],
    )
    if changed:
        _abandon_attempts(session, operation.id)
    return bool(changed)


def give_up_waiting(session: Session, thread_id: str, since: float) -> None:
    """Makes the calls that the thread has sent `since` and not finished count as unknown at once.

    Call it when the process that sent them is gone, so that nobody has to wait for their deadlines.
    """
    session.rows(
        f"UPDATE {session.table(OPERATIONS)} SET deadline = ? WHERE state = 'prepared' AND updated_at >= ? AND id IN"
        f" (SELECT operation_id FROM {session.table(ATTEMPTS)} WHERE thread_id = ? AND state = 'started')",
        [since, since, thread_id],
    )


def forget_places(session: Session, thread_id: str, before: str | None) -> None:
    """Deletes the bindings of settled operations, so that a later call is not taken for a repeat of them.

    Call it when the checkpoints older than `before` are deleted, or with None when the whole thread is.
    """
    older, params = ("", []) if before is None else (" AND checkpoint_id < ?", [before])
    theirs = (
        f"SELECT id FROM {session.table(OPERATIONS)} WHERE thread_id = ? AND state IN ('confirmed', 'failed'){older}"
    )
    session.rows(f"DELETE FROM {session.table(BINDINGS)} WHERE operation_id IN ({theirs})", [thread_id, *params])


def _abandon_attempts(session: Session, operation_id: str) -> None:
    sql = f"UPDATE {session.table(ATTEMPTS)} SET state = 'abandoned' WHERE operation_id = ? AND state = 'started'"
    session.rows(sql, [operation_id])
