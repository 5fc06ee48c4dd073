"""The base class that each kind of source implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

from agentdebug.config import SourceConfig
from agentdebug.core.addresses import Location, PathAddress, ServerAddress
from agentdebug.sdk.tables import Operation
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.protocols import Capabilities, Catalogue
from checkpoints.sources.base.skipped import Skipped


class Adapter(ABC):
    """Recognises and opens one kind of source. One is made for each request, so making one must read nothing."""

    title: ClassVar[str]
    capabilities: ClassVar[Capabilities]  # at best: the configuration can only take away
    schemes: ClassVar[tuple[str, ...]] = ()
    records_operations: ClassVar[bool] = False

    def __init__(self, config: SourceConfig, location: Location) -> None:
        self.config = config
        self.location = location

    @classmethod
    def serves(cls, address: ServerAddress) -> bool:
        """Returns whether a server's address is of this kind."""
        return address.scheme in cls.schemes

    @classmethod
    def recognises(cls, path: Path, tables: dict[str, set[str]]) -> bool:
        """Returns whether a file or a folder is of this kind.

        For a SQLite file, `tables` has the columns of each table. Otherwise it is empty.
        """
        return False

    @abstractmethod
    def open(self, decoder: Decoder, deadline: float) -> AbstractContextManager[Catalogue]:
        """Opens the source, for reading only.

        No request may outlast `deadline` seconds. Every failure must come out as a `Problem` that shows no credentials.
        """

    def operations(self, thread_ids: Sequence[str] | None) -> list[Operation]:
        """Returns the side effects that the source's own history records, for these threads or with None for all.

        An adapter that implements it sets `records_operations`.
        """
        return []

    def skipped(self, deadline: float) -> list[Skipped]:
        """Returns the files, keys or threads that the source holds and `open` leaves out."""
        return []

    @property
    def server(self) -> ServerAddress:
        assert isinstance(self.location, ServerAddress)
        return self.location

    @property
    def path(self) -> Path:
        assert isinstance(self.location, PathAddress)
        return self.location.path
