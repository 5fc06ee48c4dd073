"""Turns rows into the commands with which the thread's own saver would have stored them."""

import base64
import json
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from agentdebug.core.errors import Conflict
from checkpoints.history.storage.redis_json import REDIS
from checkpoints.history.storage.rows import NULL_TASK, Ref, StoredCheckpoint, StoredRows, StoredWrite
from checkpoints.production.common.redis.floats import spelt_exactly
from checkpoints.production.common.redis.transactions import Command
from checkpoints.sources.redis.keys import Keyspace
from checkpoints.sources.redis.names import EMPTY_ID, EMPTY_TEXT, Saver
from checkpoints.sources.redis.thread import fields_at

_MAX_DEPTH = 126  # the JSON module takes one level more, which is the document's own
_ANCESTORS_ASKED = 5
_ABOUT = ("checkpoint_id", "parent_checkpoint_id", "checkpoint_ts", "metadata")
_KEY_TYPES = {"JSON.SET": b"ReJSON-RL", "ZADD": b"zset", "SET": b"string"}


class Documents:
    """Writes like the saver of one thread, whose kind and time to live are told from the thread's head."""

    def __init__(self, keyspace: Keyspace, thread_id: str) -> None:
        self._keyspace, self._names, self._thread_id = keyspace, keyspace.names, thread_id
        (pointed,) = keyspace.ask([("GET", self._names.pointer(thread_id, ""))])
        key = pointed or self._names.only_checkpoint(thread_id, "")
        (head,) = fields_at(keyspace, [key], _ABOUT)
        if "checkpoint_id" not in head:
            raise Conflict("The thread has expired or has been deleted, so nothing more was written to it.")
        self._saver = Saver.FULL if pointed else Saver.of_shallow(head)
        self._seconds = self._time_to_live(key, head)

    def _time_to_live(self, key: bytes, about: dict[str, Any]) -> int | None:
        """Returns the seconds that the saver gives a key, which is a checkpoint's age plus the time that it has left.

        A saver may renew the head whenever it reads it, so the least of a few checkpoints is taken.
        """
        (head_left,) = (left,) = self._keyspace.ask([("PTTL", key)])
        if head_left < 0:
            return None
        spans = []
        for _ in range(_ANCESTORS_ASKED):
            if left < 0 or type(about.get("checkpoint_ts")) not in (int, float):
                break
            spans.append(left + time.time() * 1000 - about["checkpoint_ts"])
            key = self._names.checkpoint(Saver.FULL, Ref(self._thread_id, "", str(about.get("parent_checkpoint_id"))))
            (about,), (left,) = fields_at(self._keyspace, [key], _ABOUT), self._keyspace.ask([("PTTL", key)])
        return int(max(round(min(spans, default=0) / 1000), -(-head_left // 1000), 1))

    def commands(self, rows: StoredRows) -> list[Command]:
        """Returns the commands that store the rows. Raises `Conflict` if one would fail, as Redis takes none back."""
        with_writes = {self._ref(write.ns, write.checkpoint_id) for write in rows.writes}
        commands = [
            *(command for row in rows.checkpoints for command in self._checkpoint(row, with_writes)),
            *self._writes(rows.writes),
        ]
        if self._saver is Saver.FULL:
            # A task's writes can overtake their checkpoint, which is then marked when it comes.
            keys = [self._names.checkpoint(Saver.FULL, ref) for ref in with_writes]
            exist = self._keyspace.ask([("EXISTS", key) for key in keys])
            marks = [("JSON.SET", key, "$.has_writes", "true") for key, there in zip(keys, exist, strict=True) if there]
        else:
            marks = []
        stored = [command for command in commands if command[0] in _KEY_TYPES]
        for command, kind in zip(stored, self._keyspace.ask([("TYPE", c[1]) for c in stored]), strict=True):
            if kind not in (b"none", _KEY_TYPES[command[0]]):
                raise Conflict("A key that the saver needs holds something else, so nothing was written.")
        expiring = dict.fromkeys(command[1] for command in stored) if self._seconds else ()
        return [*commands, *(("EXPIRE", key, self._seconds) for key in expiring), *marks]

    def _ref(self, ns: str, checkpoint_id: str) -> Ref:
        return Ref(self._thread_id, ns, checkpoint_id)

    def _place(self, ref: Ref) -> dict[str, str]:
        return {
            "thread_id": ref.thread_id or EMPTY_ID,
            "checkpoint_ns": ref.ns if self._saver is Saver.ASYNC_SHALLOW else ref.ns or EMPTY_TEXT,
            "checkpoint_id": ref.id,
        }

    def _checkpoint(self, row: StoredCheckpoint, with_writes: set[Ref]) -> Iterator[Command]:
        ref, metadata, state = self._ref(row.ns, row.id), json.loads(row.metadata), _state_of(row)
        is_repair = "agentdebug_repair" in metadata
        document = {
            **self._place(ref),
            "run_id": str(metadata.get("run_id") or ""),
            "checkpoint_ts": time.time() * 1000,
            "checkpoint": spelt_exactly(self._keyspace, state) if is_repair else msgspec.Raw(row.data),
            "metadata": metadata if self._saver is Saver.SHALLOW else row.metadata,
            **({name: metadata[name] for name in ("source", "step")} if {"source", "step"} <= metadata.keys() else {}),
        }
        key = self._names.checkpoint(self._saver, ref)
        if self._saver is Saver.FULL:
            (listed,) = self._keyspace.ask([("EXISTS", self._names.registry(Saver.FULL, ref))])
            document |= {"parent_checkpoint_id": row.parent_id or "", "has_writes": bool(listed) or ref in with_writes}
        elif is_repair:
            yield from self._without_old_writes(ref, str(metadata["agentdebug_replaces"]))
        yield "JSON.SET", key, "$", msgspec.json.encode(document)
        if self._saver is Saver.FULL:
            yield "SET", self._names.pointer(ref.thread_id, ref.ns), key

    def _without_old_writes(self, ref: Ref, replaced_id: str) -> Iterator[Command]:
        """Removes the writes that go with the checkpoint which a repair replaces. The repair's record keeps them.

        A shallow saver would load them with the repair: an old update would undo it, and an old question be open twice.
        """
        registry = self._names.registry(self._saver, ref)
        own = f"{self._names.checkpoint_write_prefix}:".encode()  # savers with other prefixes share the list
        (listed,) = self._keyspace.ask([("ZRANGE", registry, 0, -1)])
        for key in (key for key in listed or () if key.startswith(own)):
            _, checkpoint_id, task_id, _ = key.decode(errors="replace").rsplit(":", 3)
            if checkpoint_id == replaced_id or task_id == NULL_TASK:
                yield from (("ZREM", registry, key), ("DEL", key))

    def _writes(self, writes: list[StoredWrite]) -> Iterator[Command]:
        for (ns, checkpoint_id, task_id), own in groupby(writes, lambda w: (w.ns, w.checkpoint_id, w.task_id)):
            ref = self._ref(ns, checkpoint_id)
            for position, write in enumerate(own):
                document = {
                    **self._place(ref),
                    "task_id": task_id,
                    "task_path": write.task_path,
                    "idx": write.idx,
                    "channel": write.channel,
                    "type": "json" if write.type == REDIS else write.type,
                    "blob": base64.b64encode(write.data).decode(),
                }
                key = self._names.write(ref, task_id, write.idx)
                yield "JSON.SET", key, "$", msgspec.json.encode(document)
                yield "ZADD", self._names.registry(self._saver, ref), position, key


def _state_of(row: StoredCheckpoint) -> Any:
    try:
        state = msgspec.json.decode(row.data, type=dict) if row.type == REDIS else None
    except (RecursionError, msgspec.DecodeError):
        state = None
    if state is None:
        raise Conflict("The new checkpoint is not the JSON that the Redis saver stores, so it was not written.")
    level: list[Any] = [state]
    for _ in range(_MAX_DEPTH):
        parts = (part for item in level for part in (item.values() if type(item) is dict else item))
        level = [part for part in parts if type(part) in (dict, list)]
    if level:
        raise Conflict(f"Redis stores no value that is nested over {_MAX_DEPTH} levels deep, so nothing was written.")
    return state
