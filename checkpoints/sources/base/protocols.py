"""The protocols that every kind of source implements, and the types that they use."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from agentdebug.config import SourceConfig
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Header, Rows


@dataclass(frozen=True)
class Capabilities:
    """What a source can do. Each field is None if it can, and otherwise holds the reason to show."""

    fork: str | None
    repair: str | None
    edit: str | None = None  # if it can be repaired, but not by editing its values
    resume: str | None = None  # if it can be repaired, and still not resumed
    lock: str | None = "Other writers cannot be kept out between a check and a write."
    fence: str | None = "Only SQLite and PostgreSQL can be made to refuse writes to a thread."
    delete: str | None = "Threads are deleted only from SQLite, PostgreSQL and Redis."
    exact: str | None = None  # whether it keeps all that the agent had; otherwise what is lost


class Tally(NamedTuple):
    """The numbers of a thread's rows, over all its namespaces. If they have changed, the thread has."""

    checkpoints: int
    writes: int


class Head(NamedTuple):
    """A thread's newest checkpoint, with the counts that the index keeps."""

    header: Header
    checkpoint_count: int  # of the root namespace
    tally: Tally


class Probe(NamedTuple):
    """One way for the index to find changed threads.

    `run` takes the mark that it returned last time, or None at first. It returns the ids of the changed threads and a
    new mark.
    """

    name: str
    share: float  # of a core on the source that it may use
    run: Callable[[Any], tuple[set[str], Any]]
    backup: bool = False  # for the probe before it, and so less needed while that one finds something
    thorough: bool = False  # it reads whole tables


class Catalogue(Rows, Protocol):
    """The rows of a whole source, whose threads can also be listed and watched for changes."""

    threads_at_once: int  # how many the index should ask for in one reading

    def ping(self) -> None:
        """Makes the cheapest read that fails if other reads would."""

    def census(self) -> dict[str, Tally]:
        """Returns the tally of every thread, by its id."""

    def thread_ids(self) -> list[str]:
        """Returns the id of every thread, the most recently changed first."""

    def heads(self, thread_ids: Sequence[str]) -> list[Head]: ...

    def timelines(self, thread_ids: Sequence[str], limit: int) -> list[Header]:
        """Returns the newest root checkpoints of each thread, by descending id."""

    def with_subgraphs(self, thread_ids: Sequence[str]) -> set[str]:
        """Returns those of the threads that may have subgraphs. Where asking saves no time, that is all of them."""

    def pulse(self) -> str:
        """Returns text that is cheap to get, and stays the same while the source does.

        It is empty if the source has no such sign.
        """

    def probes(self) -> list[Probe]: ...


class Source(Protocol):
    """Anything whose threads can be read: a configured `Store`, or the sandbox with its forks."""

    name: str
    capabilities: Capabilities

    @property
    def config(self) -> SourceConfig | None:
        """Returns the source's config, or None for agentdebug's own sandbox, which has no ledger and no index."""

    def read(self) -> AbstractContextManager[Reader]: ...
