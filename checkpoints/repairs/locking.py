"""Locks on a user's store. Each lasts until the transaction ends."""

from agentdebug.databases import PostgresSession, Session


def wait_briefly(session: PostgresSession) -> None:
    """The application's own queries queue behind our request for a lock, and behind a worker that freezes with it."""
    session.rows("SET LOCAL lock_timeout = '500ms'")
    session.rows("SET LOCAL idle_in_transaction_session_timeout = '3s'")


def keep_writers_out(session: Session) -> None:
    """A SQLite transaction that may write has the file to itself already."""
    if isinstance(session, PostgresSession):
        wait_briefly(session)
        tables = ", ".join(map(session.table, ("checkpoints", "checkpoint_writes")))
        session.rows(f"LOCK TABLE {tables} IN SHARE ROW EXCLUSIVE MODE")
