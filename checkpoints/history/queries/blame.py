"""Finds the history of one value: every step on the way to a checkpoint that changed it."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice, pairwise

from msgspec import Struct

from checkpoints.history import deltas, lineage
from checkpoints.history.deltas import delta_channels
from checkpoints.history.messages import as_message
from checkpoints.history.paths import MISSING, lookup
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Task
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.history.storage.rows import Blob, Header, Ref
from checkpoints.history.transcripts import likeness
from checkpoints.history.values import Path, Value, fields_of, is_message, same

_BATCH_BYTES = 16 * 2**20
_BATCH_ROWS = 2_500
_MAX_MENTIONS = 40
_PLAIN_ID = re.compile(r"[\w.:-]+", re.ASCII)  # the same bytes in msgpack and in JSON


class Revision(Struct):
    """One change of the value: the checkpoint that first has it, and the nodes that wrote it."""

    header: Header
    nodes: list[str]  # those that wrote the value; empty for an edit, or where no writes were kept
    old: Value  # either may be MISSING
    new: Value


_Found = tuple[str, Value, Value]  # a checkpoint id, the value before it, and the value there


def blame(reader: Reader, ref: Ref, path: Path, limit: int = 50) -> list[Revision]:
    """Returns the changes of the value at `path` up to a checkpoint, newest first.

    A list item that has an id is followed by that id, wherever it moves.
    """
    tracker = _Tracker(reader, ref, path)
    found = tracker.by_mentions() or tracker.by_scanning()
    changes = {checkpoint_id: (old, new) for checkpoint_id, old, new in islice(found, limit)}
    headers = reader.rows.headers([ref._replace(id=checkpoint_id) for checkpoint_id in changes])
    parents = reader.rows.headers([ref._replace(id=header.parent_id or "") for header in headers])
    steps = {step.id: step for step in reader.steps(parents)}
    revisions = []
    for header in headers:
        edited = any(path[: len(each)] == each[: len(path)] for each in header.edited)
        parent = steps.get(header.parent_id or "") if header.source == "loop" and not edited else None
        tasks = [t for t in parent.tasks if any(w.channel == path[0] for w in t.output)] if parent else []
        if len(path) > 1 and len({task.name for task in tasks}) > 1:
            tasks = _writers(reader, header, tasks, tracker.path_at(header.ref), *changes[header.ref.id])
        revisions.append(Revision(header, list(dict.fromkeys(t.name for t in tasks)), *changes[header.ref.id]))
    return revisions


def _writers(reader: Reader, header: Header, tasks: list[Task], path: Path, old: Value, new: Value) -> list[Task]:
    """Of the tasks that wrote one key side by side, returns those that wrote this part of it.

    They are all returned if the reducer has reshaped the writes, so that none can be told to hold the part.
    """
    parent = header.ref._replace(id=header.parent_id or "")
    merged = reader.states.at(header.ref, [str(path[0])]).channels.get(str(path[0]), MISSING)
    writes = [
        (write.task_id, reader.decoder.value(write.blob))
        for write in reader.rows.writes([parent], MAX_VALUE_BYTES).get(parent, ())
        if write.channel == path[0]
    ]
    if appender := _appender(tasks, writes, merged, path[1:]):
        return [appender]
    parts = [(task_id, _part_written(value, merged, path[1:])) for task_id, value in writes]
    holders = [(task_id, part) for task_id, part in parts if part is not MISSING]
    exact = {task_id for task_id, part in holders if same(part, new)}
    # A node may hand back all of a dict, with only one field changed.
    chosen = exact or {task_id for task_id, part in holders if not same(part, old)} or dict(holders).keys()
    return [task for task in tasks if task.id in chosen] or tasks


def _appender(tasks: list[Task], writes: list[tuple[str, Value]], merged: Value, path: Path) -> Task | None:
    """Returns the task that added this very item, if the list ends with the writes in the order that LangGraph has."""
    depth, index = next(((n, key) for n, key in enumerate(path) if isinstance(key, int)), (0, None))
    if index is None or type(items := lookup(merged, path[:depth])) is not list:
        return None
    added = [
        (task, item)
        for task in sorted(tasks, key=lambda task: (task.send_index is not None, task.send_index or 0, task.name))
        for task_id, value in writes
        if task_id == task.id and (part := lookup(value, path[:depth])) is not MISSING
        for item in (part if type(part) is list else [part])
    ]
    first, place = len(items) - len(added), index + len(items) * (index < 0)
    if not 0 <= first <= place < len(items):
        return None
    fits = all(_as_item(written, item) is not MISSING for (_, written), item in zip(added, items[first:], strict=True))
    return added[place - first][0] if fits else None


def _part_written(written: Value, merged: Value, path: Path) -> Value:
    """Returns what a write has for a path of the merged value, or MISSING. A list's item may have moved in merging."""
    for key in path:
        if type(merged) is list:
            merged = lookup(merged, (key,))
            items = written if type(written) is list else [written]
            written = next((found for item in items if (found := _as_item(item, merged)) is not MISSING), MISSING)
        else:
            written, merged = lookup(written, (key,)), lookup(merged, (key,))
    return written


def _as_item(written: Value, item: Value) -> Value:
    """Returns the written value if it became this item of a list, and otherwise MISSING."""
    if is_message(item) and (message := as_message(written)):
        alike = message["id"] == item["id"] if message["id"] else likeness(message) == likeness(item)
        return message if alike else MISSING
    item_id = (fields_of(item) or {}).get("id")
    alike = same(written, item) or (item_id is not None and item_id == (fields_of(written) or {}).get("id"))
    return written if alike else MISSING


class _Tracker:
    """Follows one value back through a checkpoint's ancestors."""

    def __init__(self, reader: Reader, ref: Ref, path: Path) -> None:
        self._reader, self._ref, self._path = reader, ref, path
        self._channel = str(path[0])
        self._item_id: str | None = None
        self._cell = lru_cache(4)(self._read_cell)
        if len(path) > 1 and isinstance(path[1], int):
            item_id = (fields_of(self._part(ref.id, self._cell(ref.id), path[1:2])) or {}).get("id")
            self._item_id = item_id if type(item_id) is str and _PLAIN_ID.fullmatch(item_id) else None

    def path_at(self, ref: Ref) -> Path:
        """Returns the value's path at another checkpoint, where its list item may stand elsewhere."""
        items = self._item_id and self._reader.states.at(ref, [self._channel]).channels.get(self._channel)
        ids = [(fields_of(item) or {}).get("id") for item in items] if type(items) is list else []
        return (self._channel, ids.index(self._item_id), *self._path[2:]) if self._item_id in ids else self._path

    @cached_property
    def _is_delta(self) -> bool:
        return any(self._channel in delta_channels(header) for header in self._reader.rows.window(*self._ref, 10))

    def _read_cell(self, checkpoint_id: str) -> Blob | None:
        found = self._reader.rows.cells(self._ref._replace(id=checkpoint_id), self._channel, 1)
        return found[0][2] if found and found[0][0] == checkpoint_id else None

    def _value_at(self, checkpoint_id: str | None) -> Value:
        return self._part(checkpoint_id, self._cell(checkpoint_id), self._path[1:]) if checkpoint_id else MISSING

    def _part(self, checkpoint_id: str, blob: Blob | None, path: Path) -> Value:
        decoder, item_id = self._reader.decoder, self._item_id
        if blob is None:
            if not self._is_delta:
                return MISSING
            state = self._reader.states.at(self._ref._replace(id=checkpoint_id), [self._channel])
            value = state.channels.get(self._channel, MISSING)
        elif path and isinstance(path[0], int) and (items := decoder.items(blob)) is not None:
            if item_id is None:
                item = lookup(items, path[:1])
                return item if item is MISSING else lookup(decoder.value(item), path[1:])
            wanted = item_id.encode()
            value = [decoder.value(item) for item in items if wanted in bytes(item.data)]
        else:
            value = deltas.unwrap(decoder.value(blob))
        if item_id is None or type(value) is not list:
            return lookup(value, path)
        return lookup(next((i for i in value if (fields_of(i) or {}).get("id") == item_id), MISSING), path[1:])

    def by_mentions(self) -> list[_Found]:
        """Returns a list item's changes, opening only the steps whose writes hold the item's id.

        The list is empty unless those steps explain the item's whole history.
        """
        if self._item_id is None:
            return []
        mentions = self._reader.rows.mentions(
            self._ref.thread_id, self._item_id.encode(), _MAX_MENTIONS, any_case=False
        )
        if len(mentions) == _MAX_MENTIONS:
            return []
        links = self._reader.rows.links(*self._ref[:2])
        writers = {mention.id for mention in mentions}
        steps = [
            (child, parent) for child, parent in pairwise(lineage.ancestry(links, self._ref.id)) if parent in writers
        ]
        found = [(child, self._value_at(parent), self._value_at(child)) for child, parent in steps]
        expected = self._value_at(self._ref.id)
        for _, old, new in found:
            if not same(new, expected):
                return []
            expected = old
        return [change for change in found if not same(*change[1:])] if expected is MISSING else []

    def by_scanning(self) -> Iterator[_Found]:
        """Yields the changes by looking at every ancestor. Bisecting would miss a value that changes back."""
        child, child_blob, child_packed, child_value = None, None, None, MISSING
        rest, narrowed = self._path[1:], self._reader.decoder.narrowed
        for checkpoint_id, blob in self._ancestry():
            packed = blob and (child_packed if blob is child_blob else (blob.type, narrowed(blob, rest)))
            if packed is None or packed != child_packed:
                value = self._part(checkpoint_id, blob, rest)
                if child and not same(value, child_value):
                    yield child, value, child_value
                child_value = value
            child, child_blob, child_packed = checkpoint_id, blob, packed
        if child and child_value is not MISSING:
            yield child, MISSING, child_value

    def _ancestry(self) -> Iterator[tuple[str, Blob | None]]:
        wanted: str | None = self._ref.id
        limit, seen = 2, set()
        while wanted and wanted not in seen:
            batch = self._reader.rows.cells(self._ref._replace(id=wanted), self._channel, limit)
            if not batch or batch[0][0] != wanted:
                return
            for checkpoint_id, parent_id, blob in batch:
                if checkpoint_id == wanted:
                    seen.add(checkpoint_id)
                    yield checkpoint_id, blob
                    wanted = parent_id
            size = batch[-1][2].size if batch[-1][2] else 0
            limit = max(1, min(limit * 8, _BATCH_ROWS, _BATCH_BYTES // (size + 1)))
