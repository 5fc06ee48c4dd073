"""This is the only code that adds checkpoints to a source. It writes rows as LangGraph's savers would."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

from agentdebug.core.addresses import ServerAddress
from agentdebug.core.databases import DEADLINE_SECONDS, Session, connect
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import Conflict
from agentdebug.core.fields import key_of
from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob, StoredRows
from checkpoints.production.common import locks
from checkpoints.production.common.redis import kept
from checkpoints.production.common.redis.watching import watching
from checkpoints.production.common.redis.writer import RedisWriter
from checkpoints.production.common.temporal_writes import TemporalWriter
from checkpoints.production.models import Intervention
from checkpoints.sources.base.encoder import pack
from checkpoints.sources.kinds import kind_of
from checkpoints.sources.mongodb.adapter import MongoDb
from checkpoints.sources.mongodb.rows import MongoRows
from checkpoints.sources.redis.adapter import Redis
from checkpoints.sources.sql.adapters import rows_of
from checkpoints.sources.sql.postgres import PostgresRows
from checkpoints.sources.sql.sqlite import SqliteRows
from checkpoints.sources.stores import Store
from checkpoints.sources.temporal.server import TemporalServer
from checkpoints.threads.registry import store_named


def store_key(store: Store) -> str:
    """Returns a key for the database behind a source. It stays the same if the source is renamed."""
    return key_of(store.identity)


def writable(name: str) -> Store:
    """Returns the source of this name. Raises `Conflict` if no checkpoint can be added to it."""
    store = store_named(name)
    if store.capabilities.repair:
        raise Conflict(store.capabilities.repair)
    with store.read() as reader:
        if isinstance(reader.rows, PostgresRows) and reader.rows.shallow:
            raise Conflict(
                "A shallow saver keeps one checkpoint a thread, so nothing can be added without overwriting it."
            )
    return kept.KeepingStore(store.config) if isinstance(store.adapter, Redis) else store


def store_for(intervention: Intervention) -> Store:
    """Returns the intervention's source. Raises `Conflict` if its name has come to stand for another database."""
    store = writable(intervention.source)
    if store_key(store) != intervention.store:
        raise Conflict(f"The source {intervention.source!r} is now another database than when this was proposed.")
    return store


class Writer(Protocol):
    @property
    def reader(self) -> Reader: ...

    def add(self, thread_id: str, rows: StoredRows) -> None:
        """Adds the rows that are not there yet, so it can be repeated. The root's checkpoint never appears first."""


@dataclass(frozen=True)
class _SqlWriter:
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
                    f"{insert}, checkpoint, metadata) VALUES (?, ?, ?, ?, ?::text::jsonb, ?::text::jsonb)"
                    " ON CONFLICT DO NOTHING",
                    key + values,
                )
            else:
                stored = [checkpoint.type, checkpoint.data, checkpoint.metadata.encode()]
                query(
                    f"{insert}, type, checkpoint, metadata) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                    [*key, *stored],
                )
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


@dataclass(frozen=True)
class _MongoWriter:
    reader: Reader
    _rows: MongoRows

    def add(self, thread_id: str, rows: StoredRows) -> None:
        client = self._rows.checkpoints_collection.database.client
        server = client.admin.command("ismaster")
        if "setName" not in server and server.get("msg") != "isdbgrid":  # one that stands alone has no transactions
            return self._add(thread_id, rows, None)
        collection = self._rows.checkpoints_collection
        settings = {"write_concern": collection.write_concern, "read_preference": collection.read_preference}
        with client.start_session() as session, session.start_transaction(**settings):
            return self._add(thread_id, rows, session)

    def _add(self, thread_id: str, rows: StoredRows, session: Any) -> None:
        """Stores the root's checkpoint last, as nothing looks for its writes or subgraphs until it is there."""
        from pymongo import UpdateOne

        checkpoints, writes = self._rows.checkpoints_collection, self._rows.writes_collection
        new_writes, new_checkpoints = [], []
        root = {"thread_id": thread_id, "checkpoint_ns": ""}
        head = checkpoints.find_one(root, {"created_at": 1}, sort=[("checkpoint_id", -1)], session=session) or {}
        expiring = {"created_at": datetime.now(UTC)} if "created_at" in head else {}  # the saver has a TTL
        for write in rows.writes:
            key = {**root, "checkpoint_ns": write.ns, "checkpoint_id": write.checkpoint_id}
            key |= {"task_id": write.task_id}
            value = {"channel": write.channel, "type": write.type, "value": write.data, **expiring}
            once = {"task_path": write.task_path}
            # A task's latest error, question or answers replace the earlier. A result is written once.
            change = {"$set": value, "$setOnInsert": once} if write.idx < 0 else {"$setOnInsert": value | once}
            new_writes.append(UpdateOne({**key, "idx": write.idx}, change, upsert=True))
        for row in sorted(rows.checkpoints, key=lambda row: (-len(row.ns), row.id)):
            metadata = self._leaves(json.loads(row.metadata), encrypt=row.type.endswith("+aes"))
            stored = {"parent_checkpoint_id": row.parent_id, "type": row.type, "checkpoint": row.data}
            key = {**root, "checkpoint_ns": row.ns, "checkpoint_id": row.id}
            change = {"$setOnInsert": {**stored, "metadata": metadata, **expiring}}
            new_checkpoints.append(UpdateOne(key, change, upsert=True))
        # One request each, so that our own death cannot part a task's writes.
        for collection, changes in ((writes, new_writes), (checkpoints, new_checkpoints)):
            if changes:
                collection.bulk_write(changes, ordered=True, session=session)

    def _leaves(self, value: Any, *, encrypt: bool) -> Any:
        if type(value) is dict:
            return {key: self._leaves(part, encrypt=encrypt) for key, part in value.items()}
        blob = Blob("null") if value is None else Blob("msgpack", pack(value))
        blob = self.reader.decoder.encrypted(blob) if encrypt and aes_key() else blob
        return [blob.type, blob.data]


@contextmanager
def writing(store: Store, *, exclusive: bool = False) -> Iterator[Writer]:
    """Opens one transaction on the source. An `exclusive` one keeps all other writers out, so run no agent code in it.

    A source that cannot be locked keeps nobody out, and stores each `add` at once. Redis then refuses a checkpoint if
    anybody has written to the thread since the writer's reader read it.
    """
    address, decoder = store.config.location(write=True), Decoder(aes_key())
    if isinstance(address, ServerAddress):
        adapter = kind_of(address)(store.config, address)
        if isinstance(adapter, TemporalServer):
            with adapter.open(decoder, DEADLINE_SECONDS) as workflows:
                yield TemporalWriter(Reader(workflows, decoder), workflows.client)
            return
        if isinstance(adapter, Redis):
            with (
                adapter.keyspace(DEADLINE_SECONDS, "written") as keyspace,
                watching(keyspace, decoder, partial(kept.complete, store)) as watched,
            ):
                yield RedisWriter(watched)
            return
        if not isinstance(adapter, MongoDb):
            raise Conflict(adapter.capabilities.repair)
        with adapter.open(decoder, DEADLINE_SECONDS, write=True) as documents:
            yield _MongoWriter(Reader(documents, decoder), documents)
        return
    with connect(address, write=True) as session:
        rows = rows_of(session, address, decoder)
        if exclusive:
            locks.keep_writers_out(session)
        yield _SqlWriter(Reader(rows, decoder), session, rows)
