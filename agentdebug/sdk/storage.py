"""Opens transactions on the ledger's database, with sqlite3 or with the psycopg of the agent's environment."""

import os
import re
import selectors
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from . import tables
from .errors import LedgerUnavailable

_WAIT_SECONDS = 20


def locking(lock: str) -> str:
    """Returns the SQL that takes the PostgreSQL advisory lock of this name until the transaction ends."""
    return f"SELECT pg_advisory_xact_lock({zlib.crc32(f'agentdebug {lock}'.encode())})"


class Storage:
    """The ledger's database, with one connection for each thread. Inside `transaction`, it is a `tables.Session`."""

    def __init__(self, url: str) -> None:
        scheme = re.match(r"postgres(?:ql)?(?:\+\w+)?://", url)
        self._postgres = f"postgresql://{url[scheme.end() :]}" if scheme else None
        self._path = os.path.abspath(os.path.expanduser(url.removeprefix("sqlite:///")))
        self._local = threading.local()
        self.locks_its_file = not scheme

    def table(self, name: str) -> str:
        return name

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        if not self._postgres:
            return list(self._local.connection.execute(sql, params).fetchall())
        # Round trips are most of the cost, so what gives no rows waits for the next statement that does.
        cursor = self._local.cursor
        self._local.waiting.append(cursor.mogrify(sql.replace("?", "%s"), params) if params else sql)
        if not sql.startswith(("SELECT", "COMMIT")):
            return []
        statements, self._local.waiting = "; ".join(self._local.waiting), []
        cursor.execute(statements)
        while cursor.nextset():
            pass
        return list(cursor.fetchall()) if cursor.description else []

    @contextmanager
    def transaction(self, lock: str | None) -> Iterator["Storage"]:
        """Opens a transaction, and commits it durably on the way out.

        Transactions with the same `lock` take turns, and one without a lock is only for reading. Any `Exception` inside
        comes out as `LedgerUnavailable`.
        """
        try:
            self._ready()
            self._start(lock)
            yield self
            self.rows("COMMIT")
        except Exception as error:
            self._disconnect()
            # A driver's message may quote the address, and so the password.
            raise LedgerUnavailable(f"The ledger cannot be used ({type(error).__name__}).") from None
        except BaseException:
            self._disconnect()
            raise

    def _ready(self) -> None:
        """Makes sure that this thread has a live connection. A new connection first migrates the tables."""
        local = self._local
        if getattr(local, "pid", None) == os.getpid():
            # An idle connection has nothing to say, unless the server has dropped it.
            if not (self._postgres and (local.connection.closed or self._has_news(local.connection.fileno()))):
                return
            self._disconnect()
        local.connection, local.pid, local.waiting = self._connect(), os.getpid(), []
        self._start("migrations")
        tables.migrate(self)
        self.rows("COMMIT")

    @staticmethod
    def _has_news(descriptor: int) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(descriptor, selectors.EVENT_READ)
            return bool(selector.select(0))

    def _start(self, lock: str | None) -> None:
        if not self._postgres:
            self.rows("BEGIN IMMEDIATE" if lock else "BEGIN")
            return
        self.rows(f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '{_WAIT_SECONDS}s'")
        if lock:
            self._local.waiting.append(locking(lock))

    def _connect(self) -> Any:
        if self._postgres:
            import psycopg  # there wherever PostgresSaver is

            # From a SQL_ASCII database, text would otherwise come as bytes.
            connection = psycopg.connect(
                self._postgres, autocommit=True, prepare_threshold=None, connect_timeout=10, client_encoding="utf8"
            )
            self._local.cursor = psycopg.ClientCursor(connection)
            return connection
        new = not os.path.exists(self._path)
        file = sqlite3.connect(self._path, timeout=_WAIT_SECONDS, isolation_level=None)
        with suppress(sqlite3.OperationalError):  # another process is making it too
            file.execute("PRAGMA journal_mode = WAL" if new else "SELECT 1")
        file.execute("PRAGMA synchronous = FULL")
        return file

    def _disconnect(self) -> None:
        if getattr(self._local, "pid", None) == os.getpid():
            self._local.pid = None
            with suppress(Exception):
                self._local.connection.close()
