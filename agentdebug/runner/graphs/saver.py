"""Provides a checkpointer over the rows that came from the worker."""

import json
import math
import random
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    CheckpointTuple,
    get_checkpoint_metadata,
)

from ..protocol.jobs import ThreadFacts
from ..protocol.rows import BlobRow, CheckpointRow, Packed, Rows, WriteRow, packed, unpacked
from .redis_format import RedisFormat

Config = Any


def no_rows() -> Rows:
    return {"checkpoints": [], "blobs": [], "writes": []}


class RowSaver(BaseCheckpointSaver[Any]):
    """Keeps checkpoints in memory as rows, and hands each new row to `emit`."""

    def __init__(self, job: ThreadFacts, rows: Rows, serde: Any, emit: Callable[[Rows], object] | None = None) -> None:
        super().__init__(serde=serde)
        self.emit = emit
        self._split = job["layout"] == "split"
        self.redis = serde if isinstance(serde, RedisFormat) else None
        self._counts_versions = False  # as MongoDB's saver does, which could not carry on from a version in text
        self._lock = threading.RLock()
        self.checkpoints: dict[str, dict[str, CheckpointRow]] = {}
        self._blobs: dict[tuple[str, str, str], BlobRow] = {}
        self._writes: dict[tuple[str, str], dict[tuple[str, int], WriteRow]] = {}
        self._keep(rows)
        # Savers that never wrote values inline would not read them there.
        self._inline = self._split and any(b'"channel_values"' in unpacked(row)[1] for row in rows["checkpoints"])

    def _keep(self, rows: Rows) -> None:
        for row in rows["checkpoints"]:
            self.checkpoints.setdefault(row["ns"], {})[row["id"]] = row
        for blob in rows["blobs"]:
            self._blobs[blob["ns"], blob["channel"], blob["version"]] = blob
        for write in rows["writes"]:
            self._writes.setdefault((write["ns"], write["checkpoint_id"]), {})[write["task_id"], write["idx"]] = write

    def add(
        self, checkpoints: Iterable[CheckpointRow] = (), blobs: Iterable[BlobRow] = (), writes: Iterable[WriteRow] = ()
    ) -> None:
        """Keeps new rows, once `emit` has taken them."""
        rows: Rows = {"checkpoints": [*checkpoints], "blobs": [*blobs], "writes": [*writes]}
        with self._lock:
            if self.emit:
                self.emit(rows)
            self._keep(rows)

    def write_rows(self, ns: str, checkpoint_id: str) -> list[WriteRow]:
        with self._lock:
            rows = self._writes.get((ns, checkpoint_id), {}).values()
            return sorted(rows, key=lambda row: (row["task_path"], row["task_id"], row["idx"]))

    def rows(self) -> Rows:
        return {
            "checkpoints": [row for rows in self.checkpoints.values() for row in rows.values()],
            "blobs": [*self._blobs.values()],
            "writes": [row for rows in self._writes.values() for row in rows.values()],
        }

    def load(self, row: Packed) -> Any:
        return self.serde.loads_typed(unpacked(row))

    def get_tuple(self, config: Config) -> CheckpointTuple | None:
        where = config["configurable"]
        ns = where.get("checkpoint_ns", "")
        with self._lock:
            known = self.checkpoints.get(ns, {})
            row = known.get(where.get("checkpoint_id") or max(known, default=""))
        if row is None:
            return None
        if self.redis:
            checkpoint = self.redis.load_checkpoint(unpacked(row))
        else:
            checkpoint = json.loads(unpacked(row)[1]) if self._split else self.load(row)
        values = checkpoint["channel_values"] = checkpoint.get("channel_values") or {}
        for channel, version in checkpoint["channel_versions"].items():
            self._counts_versions |= type(version) is int
            blob = self._blobs.get((ns, channel, str(version)))
            if blob and blob["type"] != "empty":
                values[channel] = self.load(blob)

        def at(checkpoint_id: str) -> Config:
            place = {"thread_id": where["thread_id"], "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
            return {"configurable": place}

        rows = self.write_rows(ns, row["id"])
        if self.redis:  # it lists every task's first write before any second, and a DeltaChannel is rebuilt in order
            rows.sort(key=lambda row: (max(row["idx"], 0), row["task_id"]))
        load: Callable[[tuple[str, bytes]], Any] = self.redis.load_write if self.redis else self.serde.loads_typed
        writes = [(write["task_id"], write["channel"], load(unpacked(write))) for write in rows]
        parent = at(row["parent_id"]) if row["parent_id"] else None
        return CheckpointTuple(at(row["id"]), checkpoint, json.loads(row["metadata"]), parent, writes)

    def put(self, config: Config, checkpoint: Any, metadata: Any, new_versions: Any) -> Config:
        where = config["configurable"]
        ns = where.get("checkpoint_ns", "")
        blobs: list[BlobRow] = []
        if self._split:
            inline = {}
            for channel, value in checkpoint["channel_values"].items():
                version = str(checkpoint["channel_versions"].get(channel, ""))
                if self._inline and _fits_jsonb(value):
                    inline[channel] = value
                elif version and (ns, channel, version) not in self._blobs:
                    stored = packed(self.serde.dumps_typed(value))
                    blobs.append({"ns": ns, "channel": channel, "version": version, **stored})
                if type(value).__name__ == "_DeltaSnapshot":
                    inline[channel] = True  # the marker by which PostgresSaver finds a snapshot
            header = {key: part for key, part in checkpoint.items() if key != "channel_values"}
            body = ("json", json.dumps({**header, "channel_values": inline} if self._inline else header).encode())
        elif self.redis:
            known = self.checkpoints.get(ns, {})
            parent = known.get(where.get("checkpoint_id")) if metadata.get("source") == "update" else None
            edited = known.get(checkpoint["id"], parent)
            body = self.redis.dump_checkpoint(checkpoint, unpacked(edited) if edited else None)
        else:
            body = self.serde.dumps_typed(checkpoint)
        row: CheckpointRow = {
            "ns": ns,
            "id": checkpoint["id"],
            "parent_id": where.get("checkpoint_id"),
            "metadata": self._metadata(config, metadata),
            **packed(body),
        }
        self.add(checkpoints=[row], blobs=blobs)
        return {"configurable": {"thread_id": where["thread_id"], "checkpoint_ns": ns, "checkpoint_id": row["id"]}}

    def _metadata(self, config: Config, metadata: Any) -> str:
        if self.redis:
            return self.redis.dump_metadata(config, metadata)
        return json.dumps(get_checkpoint_metadata(config, metadata))

    def put_writes(self, config: Config, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = "") -> None:
        where = config["configurable"]
        ns, checkpoint_id = where.get("checkpoint_ns", ""), where["checkpoint_id"]
        # As in the real savers: errors, questions and answers replace, anything else is written once. In Redis all do.
        replacing = bool(self.redis) or all(channel in WRITES_IDX_MAP for channel, _ in writes)
        rows: list[WriteRow] = []
        with self._lock:
            stored = self._writes.get((ns, checkpoint_id), {})
            for position, (channel, value) in enumerate(writes):
                idx = WRITES_IDX_MAP.get(channel, position)
                if (replacing or (task_id, idx) not in stored) and self.keeps(channel, value):
                    row: WriteRow = {
                        "ns": ns,
                        "checkpoint_id": checkpoint_id,
                        "task_id": task_id,
                        "task_path": task_path,
                        "idx": idx,
                        "channel": channel,
                        **packed(self.serde.dumps_typed(value)),
                    }
                    rows.append(row)
            self.add(writes=rows)

    def keeps(self, channel: str, value: Any) -> bool:
        return True

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        if type(current) is int or (current is None and self._counts_versions):
            return (current or 0) + 1
        number = int(str(current or 0).partition(".")[0])
        return f"{number + 1:032}.{random.SystemRandom().random():016}"

    async def aget_tuple(self, config: Config) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, config: Config, checkpoint: Any, metadata: Any, new_versions: Any) -> Config:
        return self.put(config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: Config, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)

    async def alist(self, config: Config, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for saved in self.list(config, **options):
            yield saved

    def list(
        self, config: Config, *, filter: Any = None, before: Config = None, limit: int | None = None
    ) -> Iterator[CheckpointTuple]:
        where = config["configurable"]
        ids = sorted(self.checkpoints.get(where.get("checkpoint_ns", ""), {}), reverse=True)
        ids = [id_ for id_ in ids if where.get("checkpoint_id") in (None, id_)]
        ids = [id_ for id_ in ids if not before or id_ < before["configurable"]["checkpoint_id"]]
        found = (self.get_tuple({"configurable": {**where, "checkpoint_id": id_}}) for id_ in ids)
        matching = (saved for saved in found if saved and (filter or {}).items() <= saved.metadata.items())
        return islice(matching, limit)


def _fits_jsonb(value: Any) -> bool:
    if type(value) is str:
        return "\0" not in value
    return value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
