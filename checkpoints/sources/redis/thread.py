"""Reads one thread from Redis, as rows that hold the saver's own JSON. States are fetched only when asked for."""

import base64
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from checkpoints.history.reader import batched
from checkpoints.history.steps import ERROR
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.redis_json import REDIS
from checkpoints.history.storage.rows import (
    NULL_TASK,
    Blob,
    Body,
    Header,
    Ref,
    StoredCheckpoint,
    StoredRows,
    StoredWrite,
)
from checkpoints.history.values import opaque
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.sources.base.protocols import Tally
from checkpoints.sources.redis.keys import Keyspace, ThreadKeys
from checkpoints.sources.redis.names import Saver, plain_id

_ABOUT = ("thread_id", "checkpoint_ns", "checkpoint_id", "parent_checkpoint_id", "metadata", "has_writes")
_BODIES_AT_ONCE = 16
_EXPIRED = opaque("expired", "Its key has just expired.")


class _Document(msgspec.Struct):
    checkpoint_id: str
    checkpoint: msgspec.Raw


class _State(msgspec.Struct):
    channel_values: msgspec.Raw


class RedisThread(MemoryRows):
    """The rows of one thread. `savers` says which saver wrote each checkpoint that is in Redis."""

    def __init__(self, keyspace: Keyspace, thread_id: str, keys: ThreadKeys, decoder: Decoder) -> None:
        self._keyspace, self.thread_id, self.keys = keyspace, thread_id, keys
        self._key_of: dict[Ref, bytes] = {}
        self.savers: dict[Ref, Saver] = {}
        self._lost: set[Ref] = set()
        rows = StoredRows()
        listed = sorted(keys.checkpoints)
        for key, about in zip(listed, fields_at(keyspace, listed, _ABOUT), strict=True):
            if (ref := ref_of(about)).thread_id == thread_id and ref.id:
                self._key_of[ref] = key
                is_full = key == keyspace.names.checkpoint(Saver.FULL, ref)
                self.savers[ref] = Saver.FULL if is_full else Saver.of_shallow(about)
                self._lost |= {ref} if about.get("has_writes") else set()
                parent = plain_id(str(about.get("parent_checkpoint_id") or ""))
                parent_id = None if parent in ("", ref.id) else parent
                rows.checkpoints.append(StoredCheckpoint(ref.ns, ref.id, parent_id, _metadata(about), REDIS, b""))
        rows.writes = self._read_writes(keys)
        super().__init__(thread_id, "redis", rows, decoder)
        self.tally = Tally(len(rows.checkpoints), len(rows.writes))

    def _read_writes(self, keys: ThreadKeys) -> list[StoredWrite]:
        """Returns the writes that the saver would load with each checkpoint, and notes where some have expired."""
        keyspace, names = self._keyspace, self._keyspace.names
        lists = keyspace.ask([("ZRANGE", names.registry(saver, ref), 0, -1) for ref, saver in self.savers.items()])
        registered = {key: ref for ref, found in zip(self.savers, lists, strict=True) for key in found or ()}
        self.listed_writes = set(registered)
        listed = [*registered, *sorted(keys.writes - registered.keys())]
        writes: dict[tuple[Ref, str, int], StoredWrite] = {}
        expired = set()
        for key, answer in zip(listed, keyspace.ask([("JSON.GET", key, "$") for key in listed]), strict=True):
            document, owner = _document(answer), registered.get(key)
            ref = ref_of(document)
            # A shallow saver loads all that it has ever listed. What a caller wrote has no task, so it applies again.
            if owner and self.savers[owner] is not Saver.FULL and document.get("task_id") == NULL_TASK:
                ref = owner
            if ref in self._key_of:
                write = _write(ref, document)
                writes[ref, write.task_id, write.idx] = write
                self._lost.discard(ref)
            elif owner and not document and f":{owner.id}:".encode() in key:
                expired.add(owner)
        self._lost |= expired
        return list(writes.values())

    def add_history(self, rows: StoredRows, parents: dict[Ref, str]) -> None:
        """Adds checkpoints that Redis no longer has, and gives `parents` to those that it stores without one."""
        earlier = MemoryRows(self.thread_id, self.layout, rows, self._decoder)
        for ref in earlier._checkpoints.keys() - self._checkpoints.keys():
            self._checkpoints[ref] = earlier._checkpoints[ref]
            self._writes |= {ref: earlier._writes[ref]} if ref in earlier._writes else {}
        for ref, parent_id in parents.items():
            self._checkpoints[ref] = replace(self._checkpoints[ref], parent_id=parent_id)

    def heads(self) -> dict[str, Ref]:
        """Returns the newest checkpoint that Redis has of each namespace."""
        return {ref.ns: ref for ref in sorted(self.savers)}

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        found = super().headers(refs)
        for header in found:
            header.writes_lost = header.ref in self._lost
        return found

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        for ref, blob in self._states(refs):
            yield self._decoder.body(ref, blob) if blob else Body(ref, unreadable=_EXPIRED)

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        checkpoints = [
            replace(self._checkpoints[ref], type=blob.type, data=blob.data) for ref, blob in self._states(refs) if blob
        ]
        return StoredRows(checkpoints, [], [write for ref in refs for write in self._writes.get(ref, ())])

    def _states(self, refs: Sequence[Ref]) -> Iterator[tuple[Ref, Blob | None]]:
        for batch in batched([ref for ref in refs if ref in self._checkpoints], _BODIES_AT_ONCE):
            there = [ref for ref in batch if ref in self._key_of]
            answers = self._keyspace.ask([("JSON.GET", self._key_of[ref], "$") for ref in there])
            fetched = {ref: _checkpoint(ref, answer) for ref, answer in zip(there, answers, strict=True)}
            for ref in batch:
                row = self._checkpoints[ref]
                yield ref, fetched.get(ref, Blob(row.type, row.data))


def fields_at(keyspace: Keyspace, keys: Sequence[bytes], names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns two or more fields of the document at each key, without fetching the rest of it."""
    answers = keyspace.ask([("JSON.GET", key, *(f"$.{name}" for name in names)) for key in keys])
    return [{path[2:]: found[0] for path, found in _document(answer).items() if found} for answer in answers]


def ref_of(document: dict[str, Any]) -> Ref:
    """Returns the checkpoint that a document is, or is a write of."""
    return Ref(*(plain_id(str(document.get(name, ""))) for name in _ABOUT[:3]))


def _document(text: bytes | None) -> dict[str, Any]:
    try:
        document = json.loads(text or b"{}")
    except (ValueError, RecursionError):
        return {}
    document = document[0] if type(document) is list and document else document  # the matches of one path
    return document if type(document) is dict else {}


def _metadata(about: dict[str, Any]) -> str:
    metadata = about.get("metadata") or {}
    return metadata if type(metadata) is str else json.dumps(metadata)


def _checkpoint(ref: Ref, answer: bytes | None) -> Blob | None:
    try:
        (document,) = msgspec.json.decode(answer or b"", type=list[_Document])
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    if document.checkpoint_id != ref.id:  # a shallow saver's key may hold a newer checkpoint by now
        return None
    try:
        msgspec.json.decode(document.checkpoint, type=_State)
    except msgspec.DecodeError:
        return Blob("the layout of RedisSaver before 0.1")
    return Blob(REDIS, bytes(document.checkpoint))


def _write(ref: Ref, document: dict[str, Any]) -> StoredWrite:
    task_id, path, channel, kind, text = (
        str(document.get(name) or "") for name in ("task_id", "task_path", "channel", "type", "blob")
    )
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        data = text.encode(errors="backslashreplace")
    if kind == "json":
        error = _error_text(data) if channel == ERROR else None
        kind, data = ("msgpack", msgspec.msgpack.encode(error)) if error else (REDIS, data)
    idx = document.get("idx")
    return StoredWrite(ref.ns, ref.id, task_id, path, idx if type(idx) is int else 0, channel, kind or "null", data)


def _error_text(data: bytes) -> str | None:
    """Returns an error as the text that other savers store. This one stores its class and its attributes."""
    match _document(data):
        case {"type": "constructor", "id": [*_, str(name)], "kwargs": dict(fields)}:
            kept = ", ".join(f"{key}={part!r}" for key, part in fields.items() if key != "__notes__")
            text = f"{name}({kept or '<the Redis saver does not keep the message>'})"
            return text.encode(errors="backslashreplace").decode()
    return None
