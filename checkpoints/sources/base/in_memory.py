"""Reads one thread from rows that are held in memory, as those of a fork or of a repair's preview are."""

from collections import Counter
from collections.abc import Iterator, Sequence

from checkpoints.history.storage.decoder import Decoder, read_metadata
from checkpoints.history.storage.rows import Blob, Body, Extent, Header, Layout, Ref, StoredRows, StoredWrite, Write


class MemoryRows:
    """Implements `Rows` over the stored rows of one thread."""

    typed = True

    def __init__(self, thread_id: str, layout: Layout, rows: StoredRows, decoder: Decoder) -> None:
        self.layout = layout
        self._decoder = decoder
        self._checkpoints = {Ref(thread_id, row.ns, row.id): row for row in rows.checkpoints}
        self._blobs = {(row.ns, row.channel, row.version): row for row in rows.blobs}
        self._writes: dict[Ref, list[StoredWrite]] = {}
        for row in sorted(rows.writes, key=lambda row: (row.task_id, row.idx)):
            self._writes.setdefault(Ref(thread_id, row.ns, row.checkpoint_id), []).append(row)

    def extent(self, thread_id: str, ns: str) -> Extent | None:
        links = self.links(thread_id, ns)
        skewed = any(parent and parent > child for child, parent in links.items())
        return Extent(len(links), max(links), skewed) if links else None

    def subgraphs(self, thread_id: str) -> dict[str, int]:
        return Counter(ref.ns for ref in self._checkpoints if ref.ns)

    def links(self, thread_id: str, ns: str) -> dict[str, str | None]:
        return {ref.id: row.parent_id for ref, row in self._checkpoints.items() if ref[:2] == (thread_id, ns)}

    def ids_after(self, ref: Ref, limit: int) -> list[str]:
        return sorted(id_ for id_ in self.links(ref.thread_id, ref.ns) if id_ > ref.id)[:limit]

    def window(self, thread_id: str, ns: str, start: str | None, limit: int) -> list[Header]:
        ids = sorted((id_ for id_ in self.links(thread_id, ns) if start is None or id_ <= start), reverse=True)
        return self.headers([Ref(thread_id, ns, id_) for id_ in ids[:limit]])

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        return [
            Header(ref, row.parent_id, read_metadata(row.metadata))
            for ref in refs
            if (row := self._checkpoints.get(ref))
        ]

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        for ref in refs:
            if row := self._checkpoints.get(ref):
                body = self._decoder.body(ref, Blob(row.type, row.data))
                for channel, version in body.versions.items():
                    blob = self._blobs.get((ref.ns, channel, str(version)))
                    if blob and blob.type != "empty":
                        body.cells[channel] = Blob(blob.type, blob.data)
                yield body

    def outlines(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return self.bodies(refs)

    def fill(self, wanted: Sequence[tuple[Body, str]], max_bytes: int) -> None:
        """Does nothing, as a body comes with all its cells."""

    def writes(self, refs: Sequence[Ref], max_bytes: int) -> dict[Ref, list[Write]]:
        return {
            ref: [Write(w.task_id, w.task_path, w.idx, w.channel, Blob(w.type, w.data)) for w in self._writes[ref]]
            for ref in refs
            if ref in self._writes
        }

    def mentions(self, thread_id: str, needle: bytes, limit: int, *, any_case: bool) -> list[Ref]:
        case = bytes.lower if any_case else bytes
        found = [
            ref
            for ref, writes in self._writes.items()
            if any("+" in write.type or case(needle) in case(write.data) for write in writes)
        ]
        return sorted(found, key=lambda ref: ref.id, reverse=True)[:limit]

    def erred_last(self, ref: Ref, task_id: str) -> bool:
        return False

    def cells(self, start: Ref, channel: str, limit: int) -> list[tuple[str, str | None, Blob | None]]:
        headers = self.window(*start, limit)
        bodies = self.bodies([header.ref for header in headers])
        return [(h.ref.id, h.parent_id, body.cells.get(channel)) for h, body in zip(headers, bodies, strict=True)]

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        keys = {(body.ref.ns, c, str(v)) for body in self.bodies(refs) for c, v in body.versions.items()}
        return StoredRows(
            [self._checkpoints[ref] for ref in refs if ref in self._checkpoints],
            [blob for key, blob in self._blobs.items() if key in keys],
            [write for ref in refs for write in self._writes.get(ref, ())],
        )
