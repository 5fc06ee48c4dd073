"""The base for sources that cannot be queried, and so are read a whole thread at a time."""

import zlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import groupby

from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob, Body, Extent, Header, Layout, Ref, StoredRows, Write
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.sources.base.one_by_one import OneByOne
from checkpoints.sources.base.protocols import Head, Probe, Tally


class Threadwise(OneByOne):
    """A catalogue that loads each thread once and whole, so that all reads of it agree.

    A subclass implements `stamps` and `load`.
    """

    layout: Layout = "whole"
    typed = False
    threads_at_once = 20

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._threads: dict[str, MemoryRows] = {}

    @abstractmethod
    def stamps(self) -> dict[str, str]:
        """Returns a stamp for every thread, the most recently changed first.

        A stamp is any text that changes whenever its thread does.
        """

    @abstractmethod
    def load(self, thread_id: str) -> MemoryRows:
        """Reads one thread. The result has no rows if there is no such thread."""

    def stamp(self, thread_id: str) -> str:
        """Returns one thread's stamp. Override it, and `ping`, where listing every thread is slow."""
        return self._stamps.get(thread_id, "")

    def ping(self) -> None:
        self.thread_ids()

    @cached_property
    def _stamps(self) -> dict[str, str]:
        return self.stamps()

    def thread(self, thread_id: str) -> MemoryRows:
        if thread_id not in self._threads:
            self._threads[thread_id] = self.load(thread_id)
        return self._threads[thread_id]

    def whole_thread(self, thread_id: str) -> MemoryRows:
        """Returns a thread with its subgraphs. Override it where `load` leaves them out."""
        return self.thread(thread_id)

    def _holding(self, thread_id: str, ns: str) -> MemoryRows:
        return self.whole_thread(thread_id) if ns else self.thread(thread_id)

    def _grouped(self, refs: Sequence[Ref]) -> Iterator[tuple[MemoryRows, list[Ref]]]:
        return ((self._holding(*place), list(group)) for place, group in groupby(refs, lambda ref: ref[:2]))

    def thread_ids(self) -> list[str]:
        return list(self._stamps)

    def census(self) -> dict[str, Tally]:
        return {thread_id: _tally(stamp) for thread_id, stamp in self._stamps.items()}

    def heads(self, thread_ids: Sequence[str]) -> list[Head]:
        heads = []
        for thread_id in thread_ids:
            tally = _tally(self.stamp(thread_id))  # first, so that a change during the load is noticed later
            if extent := self.extent(thread_id, ""):
                heads.append(Head(self.window(thread_id, "", None, 1)[0], extent.checkpoints, tally))
        return heads

    def pulse(self) -> str:
        return ""

    def probes(self) -> list[Probe]:
        return []

    def extent(self, thread_id: str, ns: str) -> Extent | None:
        return self._holding(thread_id, ns).extent(thread_id, ns)

    def subgraphs(self, thread_id: str) -> dict[str, int]:
        return self.whole_thread(thread_id).subgraphs(thread_id)

    def links(self, thread_id: str, ns: str) -> dict[str, str | None]:
        return self._holding(thread_id, ns).links(thread_id, ns)

    def ids_after(self, ref: Ref, limit: int) -> list[str]:
        return self._holding(ref.thread_id, ref.ns).ids_after(ref, limit)

    def window(self, thread_id: str, ns: str, start: str | None, limit: int) -> list[Header]:
        return self._holding(thread_id, ns).window(thread_id, ns, start, limit)

    def headers(self, refs: Sequence[Ref]) -> list[Header]:
        return [header for rows, group in self._grouped(refs) for header in rows.headers(group)]

    def bodies(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return (body for rows, group in self._grouped(refs) for body in rows.bodies(group))

    def outlines(self, refs: Sequence[Ref]) -> Iterator[Body]:
        return self.bodies(refs)

    def fill(self, wanted: Sequence[tuple[Body, str]], max_bytes: int) -> None:
        """Does nothing, as a body comes with all its cells."""

    def writes(self, refs: Sequence[Ref], max_bytes: int) -> dict[Ref, list[Write]]:
        found = (rows.writes(group, max_bytes) for rows, group in self._grouped(refs))
        return {ref: writes for part in found for ref, writes in part.items()}

    def mentions(self, thread_id: str, needle: bytes, limit: int, *, any_case: bool) -> list[Ref]:
        return self.whole_thread(thread_id).mentions(thread_id, needle, limit, any_case=any_case)

    def erred_last(self, ref: Ref, task_id: str) -> bool:
        return False

    def cells(self, start: Ref, channel: str, limit: int) -> list[tuple[str, str | None, Blob | None]]:
        return self._holding(start.thread_id, start.ns).cells(start, channel, limit)

    def stored(self, refs: Sequence[Ref]) -> StoredRows:
        """Returns copies of the rows, since a fork rewrites them and a loaded thread may be kept for others."""
        found = StoredRows.merged(rows.stored(group) for rows, group in self._grouped(refs))
        return StoredRows(
            list(map(copy, found.checkpoints)), list(map(copy, found.blobs)), list(map(copy, found.writes))
        )


def _tally(stamp: str) -> Tally:
    """Makes a tally from a digest of the stamp.

    Counting rows would take loading them, and the index only compares these numbers.
    """
    data = stamp.encode(errors="backslashreplace")
    return Tally(zlib.adler32(data) >> 1, zlib.crc32(data) >> 1)
