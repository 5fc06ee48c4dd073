"""Tells the access rules what a thread's metadata is."""

from collections.abc import Mapping

from django.db.models.expressions import RawSQL

from agentdebug.errors import NotFound
from checkpoints.threads import inbox
from checkpoints.threads.index import listing, words
from checkpoints.threads.registry import store_named


class Directory:
    def labels(self, source: str, thread_id: str) -> Mapping[str, str]:
        """Read live, as the index may lag."""
        with store_named(source).read() as reader:
            for header in reader.rows.window(thread_id, "", None, 1):
                return words.labels_in(header.metadata)
        raise NotFound(f"There is no thread {thread_id!r} in this source.")

    def labelled(self, source: str, labels: Mapping[str, str]) -> RawSQL:
        return RawSQL(*listing.labelled(inbox.standing(source).index, labels))
