"""Reads the rows of a fork or of a staged repair, whichever framework's they are."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Layout, Rows, StoredRows
from checkpoints.sources.base.event_logs import Chronicle, Chronicles
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.sources.crewai import layout as crewai
from checkpoints.sources.temporal import rows as temporal_rows
from checkpoints.sources.temporal import runs as temporal_runs


class LogLayout(NamedTuple):
    """How one framework's log is stored in rows."""

    tell: Callable[[str, StoredRows], Chronicle]  # given the thread's id
    masked: Callable[[StoredRows, Callable[..., Any]], StoredRows]  # given the function that masks a value at a path
    after_failure: str


LOG_LAYOUTS: dict[str, LogLayout] = {
    "crewai": LogLayout(crewai.tell, crewai.masked, crewai.AFTER_FAILURE),
    "temporal": LogLayout(temporal_rows.chronicle_of, temporal_rows.masked, temporal_runs.AFTER_FAILURE),
}


def rows_from(
    thread_id: str, layout: str, rows: StoredRows, decoder: Decoder, notes: Mapping[str, dict[str, Any]] | None = None
) -> Rows:
    """Returns one thread's rows for reading. `notes` has more metadata for the moments of a log, by their ids."""
    if layout not in LOG_LAYOUTS:
        return MemoryRows(thread_id, cast(Layout, layout), rows, decoder)
    chronicle = LOG_LAYOUTS[layout].tell(thread_id, rows)
    for moment in chronicle.moments.values():
        moment.metadata |= (notes or {}).get(moment.id, {})
    return _OneThread(decoder, cast(Layout, layout), chronicle)


class _OneThread(Chronicles):
    def __init__(self, decoder: Decoder, layout: Layout, chronicle: Chronicle) -> None:
        super().__init__(decoder)
        self.layout, self.after_failure, self._chronicle = layout, LOG_LAYOUTS[layout].after_failure, chronicle

    def stamps(self) -> dict[str, str]:
        return {self._chronicle.thread_id: ""}

    def tell(self, thread_id: str) -> Chronicle:
        return self._chronicle if thread_id == self._chronicle.thread_id else Chronicle(thread_id)
