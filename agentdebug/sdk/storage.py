"""Transactions on the ledger's database, with whichever driver the agent's environment has."""

import os
import re
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from . import tables
from .errors import LedgerUnavailable

_WAIT_SECONDS = 20


class Storage:
    def __init__(self, url: str) -> None:
        scheme = re.match(r"postgres(?:ql)?(?:\+\w+)?://", url)
        self._postgres = f"postgresql://{url[scheme.end() :]}" if scheme else None
        self._path = os.path.abspath(os.path.expanduser(url.removeprefix("sqlite:///")))
        self._local = threading.local()

    def table(self, name: str) -> str:
        return name

    def rows(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        cursor = self._local.connection.execute(sql.replace("?", "%s") if self._postgres else sql, params)
        return list(cursor.fetchall()) if cursor.description else []

    @contextmanager
    def transaction(self, lock: str) -> Iterator["Storage"]:
        """Committed durably on the way out. Transactions with the same `lock` take turns."""
        try:
            self._begin(lock)
            yield self
            self.rows("COMMIT")
        except Exception as error:
            self._disconnect()
            # A driver's message may quote the address, and so the password.
            raise LedgerUnavailable(f"The ledger cannot be used ({type(error).__name__}).") from None
        except BaseException:
            self._disconnect()
            raise

    def _begin(self, lock: str) -> None:
        if getattr(self._local, "pid", None) == os.getpid():
            with suppress(Exception):  # else the server has dropped an idle connection
                return self._start(lock)
            self._disconnect()
        self._local.connection, self._local.pid = self._connect(), os.getpid()
        self._start("migrations")
        tables.migrate(self)
        self.rows("COMMIT")
        return self._start(lock)

    def _start(self, lock: str) -> None:
        if self._postgres:
            key = zlib.crc32(f"agentdebug {lock}".encode())
            self.rows(f"BEGIN; SET LOCAL statement_timeout = '{_WAIT_SECONDS}s'; SELECT pg_advisory_xact_lock({key})")
        else:
            self.rows("BEGIN IMMEDIATE")

    def _connect(self) -> Any:
        if self._postgres:
            import psycopg  # there wherever PostgresSaver is

            return psycopg.connect(self._postgres, autocommit=True, prepare_threshold=None, connect_timeout=10)
        connection = sqlite3.connect(self._path, timeout=_WAIT_SECONDS, isolation_level=None)
        connection.execute("PRAGMA synchronous = FULL")
        return connection

    def _disconnect(self) -> None:
        if getattr(self._local, "pid", None) == os.getpid():
            self._local.pid = None
            with suppress(Exception):
                self._local.connection.close()
