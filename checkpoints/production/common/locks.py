"""Takes locks on a source's tables. Each lock lasts until the transaction ends."""

from agentdebug.core.databases import PostgresSession, Session

_PAST_DEADLOCK_TIMEOUT = (
    "SELECT set_config('lock_timeout', (setting::bigint + 2000)::text, true)"
    " FROM pg_settings WHERE name = 'deadlock_timeout'"
)


def prepare_to_lock(session: PostgresSession, tables: str) -> None:
    """Makes the wait for a lock on these tables brief, and keeps a frozen worker from holding that lock.

    The application's queries queue behind our request for a lock, so the wait must be short. That is too short for
    autovacuum, which gives way only after `deadlock_timeout`. So this first waits for autovacuum, in a mode that holds
    up no reader or writer.
    """
    session.rows("SET LOCAL idle_in_transaction_session_timeout = '3s'")
    session.rows(_PAST_DEADLOCK_TIMEOUT)
    session.rows(f"LOCK TABLE {tables} IN SHARE UPDATE EXCLUSIVE MODE")
    session.rows("SET LOCAL lock_timeout = '500ms'")


def keep_writers_out(session: Session) -> None:
    """Locks a PostgreSQL source against other writers. A SQLite transaction that may write already does that."""
    if isinstance(session, PostgresSession):
        tables = ", ".join(map(session.table, ("checkpoints", "checkpoint_writes")))
        prepare_to_lock(session, tables)
        session.rows(f"LOCK TABLE {tables} IN SHARE ROW EXCLUSIVE MODE")
