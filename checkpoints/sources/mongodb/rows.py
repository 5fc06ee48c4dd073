"""The queries on the two collections of LangGraph's MongoDBSaver."""

import json
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from checkpoints.history.reader import batched
from checkpoints.history.steps import SIGNALS
from checkpoints.history.storage.decoder import MAX_DEPTH, MAX_VALUE_BYTES, Decoder, read_metadata
from checkpoints.history.storage.rows import (
    Blob,
    Body,
    Extent,
    Header,
    Layout,
    Ref,
    StoredCheckpoint,
    StoredRows,
    StoredWrite,
    Write,
)
from checkpoints.history.values import Value
from checkpoints.sources.base.one_by_one import OneByOne
from checkpoints.sources.base.protocols import Head, Probe, Tally
from checkpoints.sources.sql.rows import blob_of

Document = dict[str, Any]

_KEY = ("thread_id", "checkpoint_ns", "checkpoint_id")
_HEADER = (*_KEY, "parent_checkpoint_id", "metadata")
_BODY = (*_KEY, "type", "checkpoint")
_WRITE = (*_KEY, "task_id", "task_path", "idx", "channel", "type")
_ANY_TEXT = {"$gte": ""}  # unlike no condition at all, this lets the index answer
_NEWEST_FIRST = [("checkpoint_id", -1)]
_REFS_AT_ONCE, _BODIES_AT_ONCE = 500, 16
_BUCKETS = 1024


class MongoRows(OneByOne):
    """Implements `Catalogue` for MongoDB, where one value holds a checkpoint with its whole state."""

    layout: Layout = "whole"
    typed = True
    threads_at_once = 500

    def __init__(self, checkpoints: Any, writes: Any, decoder: Decoder, deadline: float) -> None:
        self.checkpoints_collection, self.writes_collection = checkpoints, writes
        self.decoder = decoder
        self._deadline = deadline

    def _find(self, collection: Any, match: Document, fields: Sequence[str], **options: Any) -> Iterator[Document]:
        shown = {"_id": 0, **dict.fromkeys(fields, 1)}
        return self._in_time(collection.find(match, shown, max_time_ms=int(self._deadline * 1000), **options))

    def _aggregate(self, collection: Any, match: Document, *stages: Document) -> Iterator[Document]:
        pipeline = [{"$match": match}, *stages]
        return self._in_time(collection.aggregate(pipeline, maxTimeMS=int(self._deadline * 1000), allowDiskUse=True))

    def _in_time(self, cursor: Any) -> Iterator[Document]:
        """Yields a cursor's documents, and raises TimeoutError after the deadline.

        The server's own limit counts only its work, and not the time to send the results.
        """
        until = time.monotonic() + self._deadline
        with cursor:
            for document in cursor:
                if time.monotonic() > until:
                    raise TimeoutError
                yield document

    def _checkpoints(self, refs: Sequence[Ref], fields: Sequence[str], at_once: int) -> Iterator[Document]:
        for batch in batched(refs, at_once):
            found = {_ref(doc): doc for doc in self._find(self.checkpoints_collection, _any_of(batch), fields)}
            yield from (found[ref] for ref in batch if ref in found)

    def _from(self, thread_id: str, ns: str, start: str | None, fields: Sequence[str], limit: int) -> Iterator[Any]:
        match = {**_namespace(thread_id, ns), "checkpoint_id": _ANY_TEXT if start is None else {"$lte": _text(start)}}
        if limit > 0:  # to MongoDB, a limit of 0 is none
            yield from self._find(self.checkpoints_collection, match, fields, sort=_NEWEST_FIRST, limit=limit)

    def _header(self, document: Document) -> Header:
        return Header(_ref(document), _parent(document), read_metadata(self._metadata(document)))

    def _metadata(self, document: Document) -> str:
        """Returns a checkpoint's metadata as JSON. Python's saver serializes each leaf, JavaScript's the whole."""
        stored = document.get("metadata") or {}
        if isinstance(stored, bytes | str):
            return _bytes(stored).decode(errors="replace")
        return json.dumps(self._leaves(stored, 0), default=str)

    def _leaves(self, stored: Any, depth: int) -> Value:
        match stored:
            case dict() if depth < MAX_DEPTH:
                return {key: self._leaves(part, depth + 1) for key, part in stored.items()}
            case [str(kind), bytes() as data]:
                return self.decoder.value(Blob(kind, bytes(data)))
            case bytes():
                return self.decoder.value(Blob("json", bytes(stored)))
        return stored

    def ping(self) -> None:
        self.window("", "", None, 1)

    def extent(self, thread_id: str, ns: str) -> Extent | None:
        totals = {
            "_id": None,
            "count": {"$sum": 1},
            "head": {"$max": "$checkpoint_id"},
            "skewed": {"$max": {"$gt": ["$parent_checkpoint_id", "$checkpoint_id"]}},
        }
        found = list(self._aggregate(self.checkpoints_collection, _namespace(thread_id, ns), {"$group": totals}))
        return next((Extent(row["count"], row["head"], row["skewed"]) for row in found), None)

    def subgraphs(self, thread_id: str) -> dict[str, int]:
        match = {"thread_id": _text(thread_id), "checkpoint_ns": {"$gt": ""}}
        return self._counts(self.checkpoints_collection, match, "$checkpoint_ns")

    def _counts(self, collection: Any, match: Document, field: str) -> dict[str, int]:
        found = self._aggregate(collection, match, {"$group": {"_id": field, "count": {"$sum": 1}}})
        return {row["_id"]: row["count"] for row in found}

    def links(self, thread_id: str, ns: str) -> dict[str, str | None]:
        fields = ("checkpoint_id", "parent_checkpoint_id")
        found = self._find(self.checkpoints_collection, _namespace(thread_id, ns), fields)
        return {document["checkpoint_id"]: _parent(document) for document in found}

    def ids_after(self, ref: Ref, limit: int) -> list[str]:
        match = {**_namespace(*ref[:2]), "checkpoint_id": {"$gt": _text(ref.id)}}
        found = self._find(self.checkpoints_collection, match, _KEY, sort=[("checkpoint_id", 1)], limit=limit or 1)
        return [document["checkpoint_id"] for document in found][:limit]

    def window(self, thread_id: str, ns: str, start: str | None, limit: int) -> list[Header]:
        return list(map(self._header, self._from(thread_id, ns, start, _HEADER, limit)))

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        return list(map(self._header, self._checkpoints(refs, _HEADER, _REFS_AT_ONCE)))

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        for document in self._checkpoints(refs, _BODY, _BODIES_AT_ONCE):
            yield self.decoder.body(_ref(document), _whole(document))

    def outlines(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return self.bodies(refs)

    def fill(self, wanted: Sequence[tuple[Body, str]], max_bytes: int) -> None:
        """Does nothing, as a body comes with all its cells."""

    def writes(self, refs: Sequence[Ref], max_bytes: int) -> dict[Ref, list[Write]]:
        size = {"$binarySize": "$value"}
        fits = {"$or": [{"$in": ["$channel", list(SIGNALS)]}, {"$lte": [size, max_bytes]}]}
        shown = {"_id": 0, **dict.fromkeys(_WRITE, 1), "size": size, "value": {"$cond": [fits, "$value", None]}}
        found: dict[Ref, list[Write]] = {}
        for batch in batched(list(dict.fromkeys(refs)), _REFS_AT_ONCE):
            for row in self._aggregate(self.writes_collection, _any_of(batch), {"$project": shown}):
                blob = blob_of(row.get("type"), None if row.get("value") is None else _bytes(row["value"]), row["size"])
                task, path, channel = (str(row.get(key) or "") for key in ("task_id", "task_path", "channel"))
                found.setdefault(_ref(row), []).append(Write(task, path, int(row.get("idx") or 0), channel, blob))
        return {ref: sorted(writes, key=lambda write: (write.task_id, write.idx)) for ref, writes in found.items()}

    def mentions(self, thread_id: str, needle: bytes, limit: int, *, any_case: bool) -> list[Ref]:
        """Fetches the thread's writes and searches them here, as MongoDB cannot look inside binary values."""
        case = bytes.lower if any_case else bytes
        found = {
            _ref(row)
            for row in self._find(self.writes_collection, {"thread_id": _text(thread_id)}, (*_KEY, "type", "value"))
            if "+" in str(row.get("type")) or case(needle) in case(_bytes(row.get("value")))
        }
        return sorted(found, key=lambda ref: ref.id, reverse=True)[:limit]

    def erred_last(self, ref: Ref, task_id: str) -> bool:
        match = {**_any_of([ref]), "task_id": task_id, "idx": {"$gte": -1}}
        return list(self._find(self.writes_collection, match, ["idx"], sort=[("_id", -1)], limit=1)) == [{"idx": -1}]

    def cells(self, start: Ref, channel: str, limit: int) -> list[tuple[str, str | None, Blob | None]]:
        found = self._from(*start, (*_BODY, "parent_checkpoint_id"), limit)
        return [(doc["checkpoint_id"], _parent(doc), self.decoder.cell(_whole(doc), channel)) for doc in found]

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        rows = StoredRows()
        for document in self._checkpoints(refs, (*_HEADER, *_BODY), _BODIES_AT_ONCE):
            ref, blob = _ref(document), _whole(document)
            about = _parent(document), self._metadata(document)
            rows.checkpoints.append(StoredCheckpoint(ref.ns, ref.id, *about, blob.type, bytes(blob.data)))
        rows.writes = [
            StoredWrite(ref.ns, ref.id, w.task_id, w.task_path, w.idx, w.channel, w.blob.type, bytes(w.blob.data))
            for ref, writes in self.writes(refs, MAX_VALUE_BYTES).items()
            for w in writes
        ]
        return rows

    def census(self) -> dict[str, Tally]:
        checkpoints, writes = (
            self._counts(collection, {"thread_id": _ANY_TEXT}, "$thread_id")
            for collection in (self.checkpoints_collection, self.writes_collection)
        )
        return {thread_id: Tally(count, writes.get(thread_id, 0)) for thread_id, count in checkpoints.items()}

    def thread_ids(self) -> list[str]:
        newest = {"$group": {"_id": "$thread_id", "head": {"$max": "$checkpoint_id"}}}
        match = {"thread_id": _ANY_TEXT, "checkpoint_ns": ""}
        return [
            row["_id"] for row in self._aggregate(self.checkpoints_collection, match, newest, {"$sort": {"head": -1}})
        ]

    def heads(self, thread_ids: Sequence[str]) -> list[Head]:
        match = {"thread_id": {"$in": list(map(_text, thread_ids))}}
        place = {"thread": "$thread_id", "ns": "$checkpoint_ns"}
        totals = {"$group": {"_id": place, "count": {"$sum": 1}, "head": {"$max": "$checkpoint_id"}}}
        # Counted first, so that what is written meanwhile shows as a difference in the next census.
        writes = self._counts(self.writes_collection, match, "$thread_id")
        everywhere: Counter[str] = Counter()
        roots: dict[str, Document] = {}
        for row in self._aggregate(self.checkpoints_collection, match, totals):
            everywhere[row["_id"]["thread"]] += row["count"]
            if row["_id"].get("ns") == "":
                roots[row["_id"]["thread"]] = row
        headers = self.headers([Ref(id_, "", roots[id_]["head"]) for id_ in thread_ids if id_ in roots])
        return [
            Head(header, roots[id_]["count"], Tally(everywhere[id_], writes.get(id_, 0)))
            for header in headers
            for id_ in [header.ref.thread_id]
        ]

    def pulse(self) -> str:
        return ""

    def probes(self) -> list[Probe]:
        return [
            Probe("newest documents", 0.01, self._newest_documents),
            Probe("errors and questions", 0.002, self._replaced_writes, thorough=True),
        ]

    def _newest_documents(self, marks: Any) -> tuple[set[str], Any]:
        """Finds the threads that have documents after the last ObjectId seen.

        An ObjectId starts with its time. One that arrives late is left to the census.
        """
        from bson import ObjectId

        changed: set[str] = set()
        latest = []
        for number, collection in enumerate((self.checkpoints_collection, self.writes_collection)):
            since = ObjectId(marks[number] if marks else bytes(12))
            newest = list(self._find(collection, {"_id": {"$gt": since}}, ["_id"], sort=[("_id", -1)], limit=1))
            latest.append(str(newest[0]["_id"] if newest else since))
            if marks and newest:
                changed.update(self._counts(collection, {"_id": {"$gt": since}}, "$thread_id"))
        return {thread_id for thread_id in changed if type(thread_id) is str}, latest

    def _replaced_writes(self, mark: Any) -> tuple[set[str], Any]:
        """Finds the threads whose errors, questions or answers may have changed, by digests of them.

        These writes are replaced in place, which moves no id and no count. Threads share a fixed number of digests.
        """
        digests = [0] * _BUCKETS
        buckets: dict[str, int] = {}
        match = {"thread_id": _ANY_TEXT, "idx": {"$lt": 0}}
        for row in self._find(self.writes_collection, match, ("thread_id", "value")):
            bucket = buckets[row["thread_id"]] = zlib.crc32(row["thread_id"].encode()) % _BUCKETS
            digests[bucket] += zlib.crc32(_bytes(row.get("value")))
        return {id_ for id_, bucket in buckets.items() if mark and mark[bucket] != digests[bucket]}, digests


def _text(identifier: str) -> str:
    """Returns an id as text that is safe in a query.

    Anything but text could act as a query operator, and BSON has no room for a lone surrogate.
    """
    return identifier.encode(errors="backslashreplace").decode()


def _namespace(thread_id: str, ns: str) -> Document:
    return {"thread_id": _text(thread_id), "checkpoint_ns": _text(ns)}


def _any_of(refs: Sequence[Ref]) -> Document:
    ids: dict[tuple[str, str], list[str]] = {}
    for ref in refs:
        ids.setdefault(ref[:2], []).append(_text(ref.id))
    return {"$or": [{**_namespace(*place), "checkpoint_id": {"$in": found}} for place, found in ids.items()]}


def _ref(document: Document) -> Ref:
    return Ref(*(str(document.get(key, "")) for key in _KEY))


def _parent(document: Document) -> str | None:
    return str(document.get("parent_checkpoint_id") or "") or None


def _bytes(stored: Any) -> bytes:
    return stored.encode() if isinstance(stored, str) else bytes(stored) if isinstance(stored, bytes) else b""


def _whole(document: Document) -> Blob:
    return Blob(str(document.get("type") or "json"), _bytes(document.get("checkpoint")))
