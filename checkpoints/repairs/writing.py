"""The only code that writes to a user's checkpoint store. It adds rows, as LangGraph's savers would."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from agentdebug.config import aes_key
from agentdebug.databases import Session, connect
from agentdebug.errors import Conflict
from agentdebug.fields import key_of
from checkpoints.history.decoding import Decoder
from checkpoints.history.reader import Reader
from checkpoints.history.rows import StoredRows
from checkpoints.repairs.models import Intervention
from checkpoints.sources.postgres import PostgresRows
from checkpoints.sources.sqlite import SqliteRows
from checkpoints.sources.stores import Store, rows_of
from checkpoints.threads.registry import store_named

_LOCK_WAIT = "500ms"  # every writer of the store queues behind our request for the lock


def store_key(store: Store) -> str:
    return key_of(store.identity)


def writable(name: str) -> Store:
    store = store_named(name)
    if store.capabilities.repair:
        raise Conflict(store.capabilities.repair)
    with store.read() as reader:
        if isinstance(reader.rows, PostgresRows) and reader.rows.shallow:
            raise Conflict(
                "A shallow saver keeps one checkpoint a thread, so nothing can be added without overwriting it."
            )
    return store


def store_for(intervention: Intervention) -> Store:
    store = writable(intervention.source)
    if store_key(store) != intervention.store:
        raise Conflict(f"The source {intervention.source!r} is now another database than when this was proposed.")
    return store


@dataclass(frozen=True)
class Writer:
    reader: Reader
    _session: Session
    _rows: SqliteRows | PostgresRows

    def add(self, thread_id: str, rows: StoredRows) -> None:
        store, query = self._rows, self._session.rows
        place = "thread_id, checkpoint_ns, checkpoint_id"
        for checkpoint in rows.checkpoints:
            key = [thread_id, checkpoint.ns, checkpoint.id, checkpoint.parent_id]
            insert = f"INSERT INTO {store.checkpoints_table} ({place}, parent_checkpoint_id"
            if isinstance(store, PostgresRows):
                values = [checkpoint.data.decode(), checkpoint.metadata]
                query(
                    f"{insert}, checkpoint, metadata) VALUES (?, ?, ?, ?, ?::text::jsonb, ?::text::jsonb)", key + values
                )
            else:
                stored = [checkpoint.type, checkpoint.data, checkpoint.metadata.encode()]
                query(f"{insert}, type, checkpoint, metadata) VALUES (?, ?, ?, ?, ?, ?, ?)", [*key, *stored])
        for blob in rows.blobs:
            assert isinstance(store, PostgresRows)
            query(
                f"INSERT INTO {store.blobs_table} (thread_id, checkpoint_ns, channel, version, type, blob)"
                " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                [thread_id, blob.ns, blob.channel, blob.version, blob.type, blob.data],
            )
        data = "blob" if isinstance(store, PostgresRows) else "value"
        for write in rows.writes:
            columns = {
                "task_id": write.task_id,
                "idx": write.idx,
                "channel": write.channel,
                "type": write.type,
                data: write.data,
            }
            columns |= {"task_path": write.task_path} if store.task_path == "task_path" else {}
            # A task's latest error, question or answers replace the earlier. A result is written once.
            replace = f"UPDATE SET channel = excluded.channel, type = excluded.type, {data} = excluded.{data}"
            query(
                f"INSERT INTO {store.writes_table} ({place}, {', '.join(columns)}) VALUES (?, ?,"
                f" ?{', ?' * len(columns)})"
                f" ON CONFLICT ({place}, task_id, idx) DO {replace if write.idx < 0 else 'NOTHING'}",
                [thread_id, write.ns, write.checkpoint_id, *columns.values()],
            )


@contextmanager
def writing(store: Store, *, exclusive: bool = False) -> Iterator[Writer]:
    """One transaction. While an `exclusive` one lasts nobody else can write, so run no agent code in it."""
    address, decoder = store.config.address(write=True), Decoder(aes_key())
    with connect(address, write=True) as session:
        rows = rows_of(session, address, decoder)
        if exclusive and isinstance(rows, PostgresRows):
            session.rows(f"SET LOCAL lock_timeout = '{_LOCK_WAIT}'")
            session.rows(f"LOCK TABLE {rows.checkpoints_table}, {rows.writes_table} IN SHARE ROW EXCLUSIVE MODE")
        yield Writer(Reader(rows, decoder), session, rows)
