"""Connections to databases that are not ours: one transaction at a time, each query with a deadline."""

import atexit
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg.conninfo import make_conninfo

from agentdebug.addresses import Address, PostgresAddress, SqliteAddress
from agentdebug.errors import BadInput, Unavailable

DEADLINE_SECONDS = 20.0
_CONNECT_SECONDS = 5
_IDLE_CONNECTIONS = 4
_MMAP_BYTES = 2**40  # SQLite lowers it to what it was built for


class SqliteSession:
    def __init__(self, connection: sqlite3.Connection, path: Path, deadline: float) -> None:
        self.connection = connection
        self.path = path
        self._deadline = deadline
        self._until = time.monotonic() + deadline
        connection.set_progress_handler(lambda: time.monotonic() > self._until, 20_000)

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        return self.stream(sql, params).fetchall()

    def stream(self, sql: str, params: Sequence[Any] = ()) -> sqlite3.Cursor:
        self._until = time.monotonic() + self._deadline
        return self.connection.execute(sql, params)

    def table(self, name: str) -> str:
        return name

    def columns(self, table: str) -> set[str]:
        return {name for (name,) in self.rows("SELECT name FROM pragma_table_info(?)", [table])}


class PostgresSession:
    """SQL is written with `?` placeholders, as for SQLite."""

    def __init__(self, connection: psycopg.Connection[Any], schema: str | None) -> None:
        self.connection = connection
        self.schema = schema

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        if any(isinstance(param, str) and "\0" in param for param in params) and sql.startswith("SELECT"):
            return []  # PostgreSQL's text cannot hold NUL, so nothing matches
        cursor = self.connection.execute(sql.replace("%", "%%").replace("?", "%s").encode(), params, binary=True)
        return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []

    def table(self, name: str) -> str:
        if self.schema is None:
            return name
        # Spelt with escapes, so that no character of the name means anything to the query.
        escaped = "".join(c if c.isascii() and c.isalnum() else f"\\+{ord(c):06x}" for c in self.schema)
        return f'U&"{escaped}".{name}'

    def columns(self, table: str) -> set[str]:
        return self.schemas_with(table).get(self.schema or "public", set())

    def schemas_with(self, table: str) -> dict[str, set[str]]:
        """The columns of each table of this name, by schema."""
        found = self.rows(
            "SELECT n.nspname::text, array_agg(a.attname::text) FROM pg_class c"
            " JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_attribute a ON a.attrelid = c.oid"
            " WHERE c.relname = ? AND c.relkind IN ('r', 'p', 'v', 'f') AND a.attnum > 0 GROUP BY 1",
            [table],
        )
        return {schema: set(columns) for schema, columns in found}


Session = SqliteSession | PostgresSession


def connect(address: Address, *, write: bool = False, deadline: float | None = None) -> AbstractContextManager[Session]:
    """One transaction, read-only unless `write`. Database errors come out as problems that name the cause."""
    if isinstance(address, SqliteAddress):
        return _sqlite(address.path, write, deadline or DEADLINE_SECONDS)
    return _postgres(address, write, deadline or DEADLINE_SECONDS)


@contextmanager
def _sqlite(path: Path, write: bool, deadline: float) -> Iterator[SqliteSession]:
    if not path.is_file():
        raise BadInput(f"{path} is a folder, not a SQLite file." if path.is_dir() else f"There is no file {path}.")
    try:
        connection, frozen = _open_sqlite(path, write)
        with closing(connection):
            yield SqliteSession(connection, path, deadline)
            connection.set_progress_handler(None, 0)
            connection.commit()
        if frozen and frozen != path.stat().st_mtime_ns:
            raise Unavailable(f"{path} changed while it was read. Try again.")
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_NOTADB":
            raise BadInput(f"{path} is not a SQLite database.") from None
        if name == "SQLITE_INTERRUPT":
            raise Unavailable(f"A query on {path} took more than {deadline:g} s and was stopped.") from None
        raise Unavailable(f"{path} cannot be {'written' if write else 'read'}: {error}.") from None


def _open_sqlite(path: Path, write: bool) -> tuple[sqlite3.Connection, int | None]:
    """The connection, and the file's time stamp if it had to be opened as unchanging."""

    def attempt(options: str) -> sqlite3.Connection:
        uri = f"file:{quote(str(path))}?{options}"
        connection = sqlite3.connect(uri, uri=True, timeout=_CONNECT_SECONDS, isolation_level=None)
        connection.text_factory = lambda data: data.decode(errors="replace")
        try:
            connection.execute(f"PRAGMA mmap_size = {0 if write else _MMAP_BYTES}")
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    try:
        return attempt("mode=rw" if write else "mode=ro"), None
    except sqlite3.OperationalError as error:
        # A read-only folder has no room for WAL's index. Without a log, the file alone is the whole truth.
        log = Path(f"{path}-wal")
        no_room = error.sqlite_errorname.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY"))
        if write or not no_room or (log.exists() and log.stat().st_size):
            raise
    stamp = path.stat().st_mtime_ns
    return attempt("immutable=1"), stamp


@cache
def _idle(address: PostgresAddress) -> list[psycopg.Connection[Any]]:
    connections: list[psycopg.Connection[Any]] = []
    atexit.register(lambda: [connection.close() for connection in connections])  # type: ignore[func-returns-value]
    return connections


@contextmanager
def _postgres(address: PostgresAddress, write: bool, deadline: float) -> Iterator[PostgresSession]:
    # Settings are local to the transaction: through PgBouncer, a session's would reach other clients.
    begin = "BEGIN" if write else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    begin += f"; SET LOCAL statement_timeout = {int(deadline * 1000)}; SET LOCAL jit = off"
    begin += "; SET LOCAL max_parallel_workers_per_gather = 0"
    connection = None
    try:
        connection = _begin(address, begin)
        yield PostgresSession(connection, address.schema)
        connection.execute("COMMIT")
    except psycopg.errors.QueryCanceled:
        raise Unavailable(f"A query on {address} took more than {deadline:g} s and was stopped.") from None
    except psycopg.Error as error:
        reason = address.without_password(str(error).strip().partition("\n")[0])
        reason = reason.rpartition("failed: ")[2].removeprefix("FATAL:").strip()
        raise Unavailable(f"{address} cannot be {'written' if write else 'read'}: {reason.rstrip('.')}.") from None
    finally:
        if connection is not None:
            _release(address, connection)


def _begin(address: PostgresAddress, begin: str) -> psycopg.Connection[Any]:
    with suppress(IndexError):
        while True:
            connection = _idle(address).pop()
            try:
                connection.execute(begin.encode())
                return connection
            except psycopg.Error:  # the server has restarted since
                connection.close()
    defaults = {
        "connect_timeout": _CONNECT_SECONDS,
        "application_name": "agentdebug",
        "tcp_user_timeout": int(DEADLINE_SECONDS * 1000),
        "keepalives_idle": 10,
    }
    conninfo = make_conninfo("", **{**defaults, **dict(address.options)})  # type: ignore[arg-type]
    connection = psycopg.connect(conninfo, autocommit=True, prepare_threshold=None)
    connection.execute(begin.encode())
    return connection


def _release(address: PostgresAddress, connection: psycopg.Connection[Any]) -> None:
    with suppress(psycopg.Error):
        if connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            connection.execute("ROLLBACK")
        if len(_idle(address)) < _IDLE_CONNECTIONS:
            _idle(address).append(connection)
            return
    connection.close()
