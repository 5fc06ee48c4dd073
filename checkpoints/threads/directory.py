"""Tells lower layers what they need to know of threads. The settings name its parts."""

from collections.abc import Collection, Mapping

from django.db.models.expressions import RawSQL

from agentdebug.config import SourceConfig
from agentdebug.core.errors import NotFound
from checkpoints.history.storage.rows import Layout
from checkpoints.sources.stores import Store
from checkpoints.threads import inbox, secrets
from checkpoints.threads.index import thread_list, words
from checkpoints.threads.registry import source_of, store_named
from ledger.recorded import Supplier


class Directory:
    """Answers the questions about threads that `access.places.Directory` declares."""

    def labels(self, source: str, thread_id: str) -> Mapping[str, str]:
        """Returns the metadata of the thread's head. It is read from the source, because the index may lag."""
        with store_named(source).read() as reader:
            for header in reader.rows.window(thread_id, "", None, 1):
                return words.labels_in(header.metadata)
        raise NotFound(f"There is no thread {thread_id!r} in this source.")

    def secrets(self, source: str, thread_id: str) -> Collection[str]:
        if (found := secrets.offered(source, thread_id)) is not None:
            return found
        opened = source_of(source, thread_id)
        with opened.read() as reader:
            return secrets.of_thread(reader, opened.identity if isinstance(opened, Store) else "", thread_id)

    def labelled(self, source: str, labels: Mapping[str, str]) -> RawSQL:
        return RawSQL(*thread_list.labelled(inbox.standing(source).index, labels))


def recorded_operations(source: SourceConfig) -> Supplier | None:
    """Lets the ledger's pages show the operations that a source records itself."""
    adapter = Store(source).adapter
    return adapter.operations if adapter.records_operations else None


def layout_of(source: SourceConfig) -> Layout:
    """Tells the ledger which framework's runtime loads the agent. Any of LangGraph's layouts will do for LangGraph."""
    if not (store := Store(source)).adapter.records_operations:
        return "whole"
    with store.read() as reader:
        return reader.rows.layout
