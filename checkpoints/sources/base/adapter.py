"""What a kind of source has to supply."""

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
    """One is made for each request, so making one reads nothing."""

    title: ClassVar[str]
    capabilities: ClassVar[Capabilities]  # at best: the configuration can only take away
    schemes: ClassVar[tuple[str, ...]] = ()
    records_operations: ClassVar[bool] = False

    def __init__(self, config: SourceConfig, location: Location) -> None:
        self.config = config
        self.location = location

    @classmethod
    def serves(cls, address: ServerAddress) -> bool:
        return address.scheme in cls.schemes

    @classmethod
    def recognises(cls, path: Path, tables: dict[str, set[str]]) -> bool:
        """Whether this file or folder is of its kind. `tables` has the columns of a SQLite file, and is else empty."""
        return False

    @abstractmethod
    def open(self, decoder: Decoder, deadline: float) -> AbstractContextManager[Catalogue]:
        """Only reads. No request outlasts `deadline` seconds, and every failure is a Problem without credentials."""

    def operations(self, thread_ids: Sequence[str] | None) -> list[Operation]:
        """If it `records_operations`: the side effects of these threads, or of all, as its own history has them."""
        return []

    def skipped(self, deadline: float) -> list[Skipped]:
        """The files, keys or threads that are there and that `open` leaves out."""
        return []

    @property
    def server(self) -> ServerAddress:
        assert isinstance(self.location, ServerAddress)
        return self.location

    @property
    def path(self) -> Path:
        assert isinstance(self.location, PathAddress)
        return self.location.path
