"""The part of a catalogue that reads several threads, for sources where one query for all of them saves no time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from checkpoints.history.storage.rows import Header


class OneByOne(ABC):
    @abstractmethod
    def window(self, thread_id: str, ns: str, start: str | None, limit: int) -> list[Header]: ...

    def timelines(self, thread_ids: Sequence[str], limit: int) -> list[Header]:
        return [header for thread_id in thread_ids for header in self.window(thread_id, "", None, limit)]

    def with_subgraphs(self, thread_ids: Sequence[str]) -> set[str]:
        return set(thread_ids)
