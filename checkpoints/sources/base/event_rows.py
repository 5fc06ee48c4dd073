"""Gives a chronicle's moments as rows. Their lists only grow, so each item is packed once and all moments share it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob, Body, Header, Ref, StoredRows
from checkpoints.history.values import opaque
from checkpoints.sources.base.json_states import Moment, MomentRows, encoded
from checkpoints.sources.base.logs import Log

_FORMAT = 4


class GrowingList:
    """A list that is only appended to, kept as packed JSON."""

    def __init__(self) -> None:
        self.packed = bytearray()  # the items, each after a comma

    def add(self, *items: Any) -> None:
        for item in items:
            self.packed += b"," + encoded(item)


class GrowingState(Mapping[str, Any]):
    """A state that holds its growing lists at the length they had when it was made, without copying them."""

    def __init__(self, fixed: Mapping[str, Any], growing: Mapping[str, GrowingList]) -> None:
        self._fixed = dict(fixed)
        self._lists = {key: (g, len(g.packed)) for key, g in growing.items() if g.packed and key not in fixed}

    def packed(self, key: str) -> bytes:
        if key in self._fixed:
            return encoded(self._fixed[key])
        growing, end = self._lists[key]
        return b"[%s]" % growing.packed[1:end]

    def __getitem__(self, key: str) -> Any:
        return self._fixed[key] if key in self._fixed else json.loads(self.packed(key))

    def __contains__(self, key: object) -> bool:
        return key in self._fixed or key in self._lists

    def __iter__(self) -> Iterator[str]:
        return iter([*self._fixed, *self._lists])

    def __len__(self) -> int:
        return len(self._fixed) + len(self._lists)


def _cell(values: Mapping[str, Any], key: str) -> Blob | None:
    if key not in values:
        return None
    return Blob("json", values.packed(key) if isinstance(values, GrowingState) else encoded(values[key]))


class ChronicleRows(MomentRows):
    """The rows of a chronicle. They use the packed lists as they are, without encoding them again."""

    def __init__(self, thread_id: str, moments: Sequence[Moment], log: Log | None) -> None:
        super().__init__(thread_id, moments, Decoder())
        self._log = log

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        if self._log is None:
            return super().stored(refs)
        wanted = [self.moments[ref] for ref in refs if ref in self.moments]
        parents = {moment.parent_id for moment in wanted if moment.source != "input"}  # that begins another run
        return StoredRows.merged(self._log.branch(moment.id) for moment in wanted if moment.id not in parents)

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        for ref in refs:
            if moment := self.moments.get(ref):
                cells = {key: blob for key in moment.values if (blob := _cell(moment.values, key))}
                yield Body(ref, _FORMAT, moment.time.isoformat() if moment.time else None, cells=cells)

    def cells(self, start: Ref, channel: str, limit: int) -> list[tuple[str, str | None, Blob | None]]:
        headers = self.window(*start, limit)
        return [(h.ref.id, h.parent_id, _cell(self.moments[h.ref].values, channel)) for h in headers]


class UnreadableRows(MomentRows):
    """The rows of a thread whose events cannot be read. Each body says why."""

    def __init__(self, thread_id: str, moments: Sequence[Moment], reason: str) -> None:
        super().__init__(thread_id, moments, Decoder())
        self._reason = reason

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        """Returns headers that declare no tasks, so that the reader opens the body and finds the reason."""
        return [Header(found.ref, None, {}, found.time) for found in super().headers(refs)]

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return (Body(ref, unreadable=opaque("history", self._reason)) for ref in refs if ref in self.moments)
