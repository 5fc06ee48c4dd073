"""Spares a database the questions that one batch of threads would otherwise ask twice."""

from collections.abc import Sequence
from typing import Any

from checkpoints.history.storage.rows import Extent, Header, Ref, Rows, Write


class BatchRows:
    """Implements `Rows`, and answers from what was read for the batch. All else goes to the database."""

    def __init__(self, rows: Rows, timelines: dict[str, list[Header]], flat: set[str]) -> None:
        """`timelines` has every root header of some threads, by descending id. The `flat` threads have no subgraphs."""
        self._rows, self._timelines = rows, timelines
        self._subgraphs: dict[str, dict[str, int]] = {thread_id: {} for thread_id in flat}
        self._writes: dict[Ref, list[Write]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rows, name)

    def extent(self, thread_id: str, ns: str) -> Extent | None:
        if ns or (headers := self._timelines.get(thread_id)) is None:
            return self._rows.extent(thread_id, ns)
        return Extent(len(headers), headers[0].ref.id, any((h.parent_id or "") > h.ref.id for h in headers))

    def window(self, thread_id: str, ns: str, start: str | None, limit: int) -> list[Header]:
        if ns or start is not None or (headers := self._timelines.get(thread_id)) is None:
            return self._rows.window(thread_id, ns, start, limit)
        return headers[:limit]

    def subgraphs(self, thread_id: str) -> dict[str, int]:
        if thread_id not in self._subgraphs:
            self._subgraphs[thread_id] = self._rows.subgraphs(thread_id)
        return self._subgraphs[thread_id]

    def writes(self, refs: Sequence[Ref], max_bytes: int) -> dict[Ref, list[Write]]:
        missing = [ref for ref in refs if ref not in self._writes]
        found = self._rows.writes(missing, max_bytes) if missing else {}
        # Only the first reading is kept, which is that of the short threads. Later ones may be of any size.
        if not self._writes:
            whole = (ref for ref in missing if not any(write.blob.withheld for write in found.get(ref, ())))
            self._writes = {ref: found.get(ref, []) for ref in whole if ref.thread_id in self._timelines}
        return {ref: writes for ref in refs if (writes := found.get(ref) or self._writes.get(ref))}
