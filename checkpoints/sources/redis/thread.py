"""Reads one thread from Redis, as rows like those of the other savers. States are fetched only when asked for."""

import base64
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from checkpoints.history.reader import batched
from checkpoints.history.steps import ERROR
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob, Body, Header, Ref, StoredCheckpoint, StoredRows, StoredWrite
from checkpoints.history.values import opaque
from checkpoints.sources.base.encoder import converted, from_redis, pack
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.sources.redis.keys import EMPTY_TEXT, Keyspace, ThreadKeys, plain_id, stored_id

_ABOUT = ("thread_id", "checkpoint_ns", "checkpoint_id", "parent_checkpoint_id", "metadata", "has_writes")
_BODIES_AT_ONCE = 16
_EXPIRED = opaque("expired", "Its key has just expired.")


class RedisThread(MemoryRows):
    def __init__(self, keyspace: Keyspace, thread_id: str, keys: ThreadKeys, decoder: Decoder) -> None:
        self._keyspace = keyspace
        self._key_of: dict[Ref, bytes] = {}
        rows, had_writes = StoredRows(), set()
        listed = sorted(keys.checkpoints)
        answers = keyspace.ask([("JSON.GET", key, *(f"$.{name}" for name in _ABOUT)) for key in listed])
        for key, answer in zip(listed, answers, strict=True):
            about = {path[2:]: found[0] for path, found in _document(answer).items() if found}
            if (ref := _ref(about)).thread_id == thread_id and ref.id:
                self._key_of[ref] = key
                had_writes |= {ref} if about.get("has_writes") else set()
                parent = plain_id(str(about.get("parent_checkpoint_id") or ""))
                parent_id = None if parent in ("", ref.id) else parent
                rows.checkpoints.append(StoredCheckpoint(ref.ns, ref.id, parent_id, _metadata(about), "msgpack", b""))

        registries = keyspace.ask([("ZRANGE", _registry(ref), 0, -1) for ref in self._key_of])
        registered = {key: ref for ref, found in zip(self._key_of, registries, strict=True) for key in found or ()}
        listed = sorted(keys.writes | registered.keys())
        self._lost: Counter[Ref] = Counter()
        for key, answer in zip(listed, keyspace.ask([("JSON.GET", key, "$") for key in listed]), strict=True):
            if (ref := _ref(document := _document(answer))) in self._key_of:
                rows.writes.append(_write(ref, document))
                had_writes.discard(ref)
            elif not document and key in registered:
                self._lost[registered[key]] += 1
        self._lost.update(had_writes)
        super().__init__(thread_id, "whole", rows, decoder)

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
        for batch in batched([ref for ref in refs if ref in self._key_of], _BODIES_AT_ONCE):
            answers = self._keyspace.ask([("JSON.GET", self._key_of[ref], "$") for ref in batch])
            for ref, answer in zip(batch, answers, strict=True):
                document = _document(answer)
                # A shallow saver's key may hold a newer checkpoint by now.
                yield ref, _checkpoint(document.get("checkpoint")) if _ref(document) == ref else None


def _document(text: bytes | None) -> dict[str, Any]:
    try:
        document = json.loads(text or b"{}")
    except (ValueError, RecursionError):
        return {}
    document = document[0] if type(document) is list and document else document  # the matches of one path
    return document if type(document) is dict else {}


def _ref(document: dict[str, Any]) -> Ref:
    return Ref(*(plain_id(str(document.get(name, ""))) for name in _ABOUT[:3]))


def _registry(ref: Ref) -> bytes:
    return b":".join([b"write_keys_zset", stored_id(ref.thread_id), stored_id(ref.ns or EMPTY_TEXT), stored_id(ref.id)])


def _metadata(about: dict[str, Any]) -> str:
    metadata = about.get("metadata") or {}
    return metadata if type(metadata) is str else json.dumps(metadata)


def _checkpoint(stored: Any) -> Blob:
    if type(stored) is not dict or "channel_values" not in stored:
        return Blob("the layout of RedisSaver before 0.1")
    kept = {key: part for key, part in stored.items() if key != "type" and (key != "pending_sends" or part)}
    return Blob("msgpack", pack(converted(kept, from_redis)))


def _write(ref: Ref, document: dict[str, Any]) -> StoredWrite:
    task_id, path, channel, kind, text = (
        str(document.get(name) or "") for name in ("task_id", "task_path", "channel", "type", "blob")
    )
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        data = text.encode(errors="backslashreplace")
    if kind == "json":
        kind, data = _repacked(channel, data)
    idx = document.get("idx")
    return StoredWrite(ref.ns, ref.id, task_id, path, idx if type(idx) is int else 0, channel, kind or "null", data)


def _repacked(channel: str, data: bytes) -> tuple[str, bytes]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return "json", data  # the decoder will call it damaged
    match value:
        case {"type": "constructor", "id": [*_, str(name)], "kwargs": dict(fields)} if channel == ERROR:
            kept = ", ".join(f"{key}={part!r}" for key, part in fields.items() if key != "__notes__")
            value = f"{name}({kept or '<the Redis saver does not keep the message>'})"
    return "msgpack", pack(converted(value, from_redis))
