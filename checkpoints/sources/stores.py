"""The `Store` class, through which the rest of agentdebug reads a source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from agentdebug.config import SourceConfig
from agentdebug.core import databases
from agentdebug.core.addresses import identity
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import Problem
from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.protocols import Capabilities, Catalogue
from checkpoints.sources.base.skipped import Skipped
from checkpoints.sources.kinds import kind_of
from checkpoints.sources.sql.adapters import Relational

LISTING_SECONDS = 600  # for a reading that goes over every thread

_NO_CODE = "This needs the agent's code. Start with --project, or set project."
_NO_WRITES = "This source is read-only. Enable it with --allow-writes."


class Store:
    """One configured source, of any kind. It is not LangGraph's Store, which holds long-term memory."""

    def __init__(self, config: SourceConfig) -> None:
        self.config = config
        self.name = config.name
        self.capabilities = self._capabilities()

    @property
    def adapter(self) -> Adapter:
        location = self.config.location()
        return kind_of(location)(self.config, location)

    @cached_property
    def identity(self) -> str:
        """Returns a digest of the source's address, which is equal for two names of one database."""
        return identity(self.config.location())

    def _capabilities(self) -> Capabilities:
        """Returns what this kind of source can do, less what its config does not allow.

        A reason that lies in the kind comes first, as no setting would help with it.
        """
        try:
            best = self.adapter.capabilities
        except Problem:  # reading will say so
            best = Relational.capabilities
        no_code = None if self.config.project else _NO_CODE
        no_writes = None if self.config.allow_writes else _NO_WRITES
        return replace(
            best,
            fork=best.fork or no_code,
            repair=best.repair or no_code or no_writes,
            edit=best.edit or best.repair or no_code or no_writes,
            resume=best.resume or best.repair or no_code or no_writes,
            fence=best.fence or no_writes,
            delete=best.delete or no_writes,
        )

    @contextmanager
    def catalogue(self, deadline: float | None = None) -> Iterator[tuple[Catalogue, Reader]]:
        """Opens the source, and gives its catalogue of threads and a reader on the same view."""
        decoder = Decoder(aes_key())
        with self.adapter.open(decoder, deadline or databases.DEADLINE_SECONDS) as rows:
            yield rows, Reader(rows, decoder)

    @contextmanager
    def read(self) -> Iterator[Reader]:
        """Opens the source, and gives a reader for its threads."""
        with self.catalogue() as (_, reader):
            yield reader

    def thread_ids(self) -> list[str]:
        """Returns the id of every thread, the most recently changed first."""
        with self.catalogue(LISTING_SECONDS) as (catalogue, _):
            return catalogue.thread_ids()

    def check(self) -> None:
        """Raises the problem that reading the source would run into, if there is one."""
        with self.catalogue() as (catalogue, _):
            catalogue.ping()

    def skipped(self) -> list[Skipped]:
        """Returns the files, keys or threads that the source holds and agentdebug does not read."""
        return self.adapter.skipped(databases.DEADLINE_SECONDS)

    def check_ledger(self) -> None:
        """Raises if the database that would hold the source's ledger cannot be opened."""
        if self.config.may_have_ledger:
            with databases.connect(self.config.ledger_address()):
                pass
