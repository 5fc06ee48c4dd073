"""Installs the trigger that refuses a checkpoint of a quarantined thread, or one that would hide a repair.

Pending writes still pass. They are the results of nodes that have run, and losing one would repeat its effect.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from agentdebug.core.databases import PostgresSession, Session, connect
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import Conflict
from checkpoints.history.storage.decoder import Decoder
from checkpoints.production.common import locks
from checkpoints.sources.sql.adapters import rows_of
from checkpoints.sources.sql.postgres import PostgresRows
from checkpoints.sources.sql.sqlite import SqliteRows
from checkpoints.sources.stores import Store

TABLE, TRIGGER = "agentdebug_quarantined", "agentdebug_fence"
_QUARANTINED = "agentdebug: this thread is quarantined"
_LATE = "agentdebug: this thread was repaired since this run loaded it"


@contextmanager
def connected(store: Store, *, write: bool = False) -> Iterator[tuple[Session, SqliteRows | PostgresRows]]:
    address = store.config.address(write=write)
    with connect(address, write=write) as session:
        yield session, rows_of(session, address, Decoder(aes_key()))


def _is_installed(session: Session) -> bool:
    if isinstance(session, PostgresSession):
        sql = (
            "SELECT 1 FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid JOIN pg_namespace n"
            " ON n.oid = c.relnamespace WHERE t.tgname = ? AND t.tgenabled <> 'D' AND n.nspname = ?"
        )
        return bool(session.rows(sql, [TRIGGER, session.schema]))
    return bool(session.rows("SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND name = ?", [TRIGGER]))


def is_installed(store: Store) -> bool:
    if store.adapter.capabilities.fence:
        return False
    with connected(store) as (session, _):
        return _is_installed(session)


def _conditions(session: Session, of: str) -> tuple[str, str]:
    """Returns the SQL for "the new row is quarantined" and "it is late". `of` is the SQL for a key of the metadata."""
    checkpoints = session.table("checkpoints")
    since = (
        f"FROM {checkpoints} c WHERE c.thread_id = NEW.thread_id AND c.checkpoint_ns = NEW.checkpoint_ns"
        " AND c.checkpoint_id > NEW.parent_checkpoint_id"  # nothing, for a run that goes on from the head
    )
    replaces = of.format(row="c", key="agentdebug_replaces")
    # A run whose checkpoint was refused goes on to write that one's child, so nothing may branch off below a repair
    # that is the head.
    late = (
        f"EXISTS (SELECT 1 {since} AND {replaces} = NEW.parent_checkpoint_id)"
        f" OR (SELECT {replaces} IS NOT NULL AND c.checkpoint_id <> NEW.parent_checkpoint_id"
        f" {since.partition(' AND c.checkpoint_id')[0]} ORDER BY c.checkpoint_id DESC LIMIT 1)"
    )
    return f"EXISTS (SELECT 1 FROM {session.table(TABLE)} q WHERE q.thread_id = NEW.thread_id)", late


def install(store: Store) -> None:
    with connected(store, write=True) as (session, rows):
        if isinstance(rows, PostgresRows) and rows.shallow:
            raise Conflict("A shallow saver's checkpoints have no parents, so the fence cannot judge them.")
        _drop_trigger(session)
        session.rows(f"CREATE TABLE IF NOT EXISTS {session.table(TABLE)} (thread_id TEXT PRIMARY KEY)")
        if isinstance(session, PostgresSession):
            quarantined, late = _conditions(session, "{row}.metadata->>'{key}'")
            # As its owner, so that the application's role needs no right on our table.
            session.rows(
                f"CREATE FUNCTION {session.table(TRIGGER)}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER"
                " SET search_path = pg_catalog, pg_temp AS $fence$ BEGIN"
                " IF NEW.metadata->>'agentdebug_repair' IS NOT NULL THEN RETURN NEW; END IF;"
                f" IF {quarantined} THEN RAISE EXCEPTION '{_QUARANTINED}'; END IF;"
                f" IF {late} THEN RAISE EXCEPTION '{_LATE}'; END IF;"
                " RETURN NEW; END $fence$"
            )
            session.rows(
                f"CREATE TRIGGER {TRIGGER} BEFORE INSERT ON {rows.checkpoints_table}"
                f" FOR EACH ROW EXECUTE FUNCTION {session.table(TRIGGER)}()"
            )
        else:
            text = "CAST({row}.metadata AS TEXT)"
            of = f"CASE WHEN json_valid({text}) THEN json_extract({text}, '$.{{key}}') END"
            quarantined, late = _conditions(session, of)
            session.rows(
                f"CREATE TRIGGER {TRIGGER} BEFORE INSERT ON checkpoints"
                f" WHEN {of.format(row='NEW', key='agentdebug_repair')} IS NULL BEGIN"
                f" SELECT RAISE(ABORT, '{_QUARANTINED}') WHERE {quarantined};"
                f" SELECT RAISE(ABORT, '{_LATE}') WHERE {late}; END"
            )


def _drop_trigger(session: Session) -> None:
    if isinstance(session, PostgresSession):
        locks.prepare_to_lock(session, session.table("checkpoints"))
        session.rows(f"DROP FUNCTION IF EXISTS {session.table(TRIGGER)}() CASCADE")
    else:
        session.rows(f"DROP TRIGGER IF EXISTS {TRIGGER}")


def remove(store: Store) -> None:
    with connected(store, write=True) as (session, _):
        _drop_trigger(session)
        session.rows(f"DROP TABLE IF EXISTS {session.table(TABLE)}")


def set_quarantine(store: Store, thread_id: str, quarantined: bool) -> bool:
    """Tells the fence whether the thread is quarantined. Returns False if there is no fence."""
    if store.capabilities.fence:
        return False
    with connected(store, write=True) as (session, _):
        if installed := _is_installed(session):
            add = f"INSERT INTO {session.table(TABLE)} VALUES (?) ON CONFLICT DO NOTHING"
            session.rows(add if quarantined else f"DELETE FROM {session.table(TABLE)} WHERE thread_id = ?", [thread_id])
        return installed
