"""What every kind of source offers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from agentdebug.config import SourceConfig
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Header, Rows


@dataclass(frozen=True)
class Capabilities:
    """For each action: None if the source allows it, otherwise the reason to show."""

    fork: str | None
    repair: str | None
    lock: str | None = "Other writers cannot be kept out between a check and a write."
    fence: str | None = "Only SQLite and PostgreSQL can be made to refuse writes to a thread."
    delete: str | None = "Threads are deleted only from SQLite and PostgreSQL."
    exact: str | None = None  # whether it keeps all that the agent had; otherwise what is lost


class Tally(NamedTuple):
    """A thread's rows over all its namespaces. If these moved, the thread did."""

    checkpoints: int
    writes: int


class Head(NamedTuple):
    header: Header
    checkpoint_count: int  # of the root namespace
    tally: Tally


class Probe(NamedTuple):
    """One way to find changed threads. Given its last mark, or None at first, it gives them and a new mark."""

    name: str
    share: float  # of a core on the source that it may use
    run: Callable[[Any], tuple[set[str], Any]]
    backup: bool = False  # for the probe before it, and so less needed while that one finds something
    thorough: bool = False  # it reads whole tables


class Catalogue(Rows, Protocol):
    """Rows whose threads can be listed."""

    threads_at_once: int  # how many the index should ask for in one reading

    def ping(self) -> None:
        """The cheapest read that fails if others would."""

    def census(self) -> dict[str, Tally]: ...

    def thread_ids(self) -> list[str]:
        """Most recently changed first."""

    def heads(self, thread_ids: Sequence[str]) -> list[Head]: ...

    def timelines(self, thread_ids: Sequence[str], limit: int) -> list[Header]:
        """The newest root checkpoints of each thread, by descending id."""

    def pulse(self) -> str:
        """Cheap, and unchanged for as long as the store is."""

    def probes(self) -> list[Probe]: ...


class Source(Protocol):
    name: str
    capabilities: Capabilities

    @property
    def config(self) -> SourceConfig | None:
        """None for a source that is our own, and so has no ledger and no index."""

    def read(self) -> AbstractContextManager[Reader]: ...
