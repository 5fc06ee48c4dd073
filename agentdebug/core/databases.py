"""Connects to the agent's SQLite and PostgreSQL databases, for one transaction at a time. Queries have a deadline."""

import atexit
import sqlite3
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.pq import TransactionStatus

from agentdebug.core.addresses import Address, PostgresAddress, SqliteAddress
from agentdebug.core.errors import BadInput, Rejected, Unavailable

DEADLINE_SECONDS = 20.0
_CONNECT_SECONDS = 5
_IDLE_CONNECTIONS = 4
_SQLITE_REFUSALS = ("SQLITE_READONLY", "SQLITE_ERROR", "SQLITE_CORRUPT", "SQLITE_CONSTRAINT")
# Whatever the server's default, a check under a lock sees all that came before it. A frozen worker loses its locks.
_BEGIN_WRITING = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'"
_MMAP_BYTES = 2**40  # SQLite lowers it to what it was built for


class SqliteSession:
    """An open transaction on a SQLite file."""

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

    def names(self, sql: str) -> list[str]:
        """Runs a query, and returns the names of its columns."""
        return [column[0].lower() for column in self.stream(sql).description]

    def table(self, name: str) -> str:
        return name

    def columns(self, table: str) -> set[str]:
        """Returns the names of a table's columns. The set is empty if there is no such table."""
        return {name for (name,) in self.rows("SELECT name FROM pragma_table_info(?)", [table])}


class PostgresSession:
    """An open transaction on a PostgreSQL database. SQL is written with `?` placeholders, as for SQLite."""

    def __init__(self, connection: "_Connection", schema: str | None) -> None:
        self.connection = connection
        self.schema = schema

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        if any(isinstance(param, str) and "\0" in param for param in params) and sql.startswith("SELECT"):
            return []  # PostgreSQL's text cannot hold NUL, so nothing matches
        # A list is sent in binary, as its text form has to be escaped item by item.
        placed = sql.replace("%", "%%").replace("?::text[]", "%b::text[]").replace("?", "%s")
        cursor = self.connection.execute(placed.encode(), params, binary=True)
        return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []

    def close_afterwards(self) -> None:
        """Keeps the connection from being used again. libpq holds on to a buffer as large as the largest row."""
        self.connection.reusable = False

    def names(self, sql: str) -> list[str]:
        """Runs a query, and returns the names of its columns."""
        return [column.name for column in self.connection.execute(sql.encode()).description or ()]

    def table(self, name: str) -> str:
        """Returns a table's name as it is written in a query, with the session's schema."""
        if self.schema is None:
            return name
        # Spelt with escapes, so that no character of the name means anything to the query.
        escaped = "".join(c if c.isascii() and c.isalnum() else f"\\+{ord(c):06x}" for c in self.schema)
        return f'U&"{escaped}".{name}'

    def columns(self, table: str) -> set[str]:
        return self.schemas_with(table).get(self.schema or "public", set())

    def schemas_with(self, table: str) -> dict[str, set[str]]:
        """Returns each schema that has a table of this name, with that table's columns.

        `xmin` is among them if the rows' versions can be read. That is not so in a view or a foreign table, or for a
        role that was granted single columns.
        """
        seen = {} if self.connection.tables_seen is None else self.connection.tables_seen
        if table not in seen:
            seen[table] = self.rows(  # as a join, it takes longer to plan than to run
                "SELECT (SELECT nspname::text FROM pg_namespace WHERE oid = c.relnamespace),"
                " ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid"
                " AND (attnum > 0 OR attname = 'xmin' AND relkind <> 'f' AND has_table_privilege(c.oid, 'SELECT')))"
                " FROM pg_class c WHERE relname = ? AND relkind IN ('r', 'p', 'v', 'f')",
                [table],
            )
        return {schema: set(columns) for schema, columns in seen[table]}


Session = SqliteSession | PostgresSession


def connect(address: Address, *, write: bool = False, deadline: float | None = None) -> AbstractContextManager[Session]:
    """Opens one transaction, which is read-only unless `write` is set.

    An error of the database comes out as a `Problem` that names the cause. `deadline` is the seconds that each query
    may take.
    """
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
        kind = Rejected if name.startswith(_SQLITE_REFUSALS) else Unavailable
        raise kind(f"{path} cannot be {'written' if write else 'read'}: {error}.") from None


def _open_sqlite(path: Path, write: bool) -> tuple[sqlite3.Connection, int | None]:
    """Returns a connection inside a transaction, and the file's time stamp if it had to be opened as immutable."""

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


class _Connection(psycopg.Connection[Any]):
    patience = DEADLINE_SECONDS
    reusable = True
    tables_seen: dict[str, list[Any]] | None = None  # by a read transaction, whose snapshot stands still

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        """Waits for the server's answer, but not much longer than the query's deadline.

        The server's own deadline is no help where it is frozen, or where a pooler keeps us queued.
        """
        return super().wait(_until(time.monotonic() + self.patience + _CONNECT_SECONDS, gen), *arguments, **options)


class _NoAnswer(Exception):
    pass


def _until(deadline: float, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Passes psycopg's exchange with the server through, and raises `_NoAnswer` after the deadline.

    This works because psycopg resumes an exchange ten times a second, whether or not the server has answered.
    """
    ready = None
    while True:
        try:
            ready = yield exchange.send(ready)
        except StopIteration as end:
            return end.value
        if not ready and time.monotonic() > deadline:
            raise _NoAnswer


class _Reading(threading.local):
    """Holds the connections on which this thread has a read transaction open, by server."""

    def __init__(self) -> None:
        self.connections: dict[tuple[tuple[str, str], ...], _Connection] = {}


_reading = _Reading()


@cache
def _idle(address: PostgresAddress) -> list[_Connection]:
    """Returns the pool of idle connections to a database."""
    connections: list[_Connection] = []
    atexit.register(lambda: [connection.close() for connection in connections])  # type: ignore[func-returns-value]
    return connections


@contextmanager
def _postgres(address: PostgresAddress, write: bool, deadline: float) -> Iterator[PostgresSession]:
    # A read inside a read shares its connection. Pages that each waited for a second one would drain a pooler.
    outer = None if write else _reading.connections.get(address.options)
    try:
        with _savepoint(outer) if outer else _transaction(address, write, deadline) as connection:
            yield PostgresSession(connection, address.schema)
    except (psycopg.errors.QueryCanceled, _NoAnswer):
        raise Unavailable(f"A query on {address} took more than {deadline:g} s and was stopped.") from None
    except psycopg.Error as error:
        reason = address.without_password(str(error).strip().partition("\n")[0])
        reason = reason.rpartition("failed: ")[2].removeprefix("FATAL:").strip()
        kind = Unavailable if isinstance(error, psycopg.OperationalError | psycopg.InterfaceError) else Rejected
        raise kind(f"{address} cannot be {'written' if write else 'read'}: {reason.rstrip('.')}.") from None


@contextmanager
def _savepoint(connection: _Connection) -> Iterator[_Connection]:
    connection.execute("SAVEPOINT inner_read")
    try:
        yield connection
    finally:
        if connection.info.transaction_status == TransactionStatus.INERROR:
            connection.execute("ROLLBACK TO inner_read")


@contextmanager
def _transaction(address: PostgresAddress, write: bool, deadline: float) -> Iterator[_Connection]:
    # Settings are local to the transaction: through PgBouncer, a session's would reach other clients.
    begin = _BEGIN_WRITING if write else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    begin += f"; SET LOCAL statement_timeout = {int(deadline * 1000)}; SET LOCAL jit = off"
    begin += "; SET LOCAL max_parallel_workers_per_gather = 0"
    connection = _begin(address, begin, deadline)
    connection.tables_seen = None if write else {}
    reading = {} if write else _reading.connections
    reading[address.options] = connection
    try:
        yield connection
        connection.execute("COMMIT")
    finally:
        del reading[address.options]
        _release(address, connection)


def _begin(address: PostgresAddress, begin: str, deadline: float) -> _Connection:
    def begun(connection: _Connection) -> _Connection:
        connection.patience = deadline
        try:
            connection.execute(begin.encode())
        except BaseException:
            connection.close()
            raise
        return connection

    with suppress(IndexError):
        while True:
            with suppress(psycopg.Error):  # the server has restarted since
                return begun(_idle(address).pop())
    defaults = {
        "connect_timeout": _CONNECT_SECONDS,
        "application_name": "agentdebug",
        "client_encoding": "utf8",  # from a SQL_ASCII database, text would come as bytes
        "tcp_user_timeout": int(DEADLINE_SECONDS * 1000),
        "keepalives_idle": 10,
    }
    conninfo = make_conninfo("", **{**defaults, **dict(address.options)})  # type: ignore[arg-type]
    return begun(_Connection.connect(conninfo, autocommit=True, prepare_threshold=None))


def _release(address: PostgresAddress, connection: _Connection) -> None:
    with suppress(psycopg.Error, _NoAnswer):
        if connection.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            connection.execute("ROLLBACK")
        is_idle = connection.info.transaction_status == TransactionStatus.IDLE
        if is_idle and connection.reusable and len(_idle(address)) < _IDLE_CONNECTIONS:
            _idle(address).append(connection)
            return
    connection.close()
