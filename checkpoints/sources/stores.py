"""A configured database as a source."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from agentdebug.addresses import Address
from agentdebug.config import SourceConfig, aes_key
from agentdebug.databases import Session, SqliteSession, connect
from checkpoints.history.decoding import Decoder
from checkpoints.history.reader import Reader
from checkpoints.sources.postgres import PostgresRows, Shape, find_shape
from checkpoints.sources.source import Capabilities, Catalogue
from checkpoints.sources.sqlite import SqliteRows

_SHAPE_SECONDS = 30  # a saver's migration is noticed this soon
_shapes: dict[Address, tuple[float, Shape]] = {}


def rows_of(session: Session, address: Address, decoder: Decoder) -> SqliteRows | PostgresRows:
    if isinstance(session, SqliteSession):
        return SqliteRows(session, decoder)
    found_at, shape = _shapes.get(address, (0.0, None))
    if shape is None or time.monotonic() - found_at > _SHAPE_SECONDS:
        shape = find_shape(session, str(address))
        _shapes[address] = time.monotonic(), shape
    return PostgresRows(session, decoder, shape)


class Store:
    def __init__(self, config: SourceConfig) -> None:
        self.config = config
        self.name = config.name
        no_code = None if config.project else "This needs the agent's code. Start with --project, or set project."
        no_writes = None if config.allow_writes else "This source is read-only. Enable it with --allow-writes."
        self.capabilities = Capabilities(fork=no_code, repair=no_code or no_writes)

    @contextmanager
    def catalogue(self, deadline: float | None = None) -> Iterator[tuple[Catalogue, Reader]]:
        address, decoder = self.config.address(), Decoder(aes_key())
        with connect(address, deadline=deadline) as session:
            rows = rows_of(session, address, decoder)
            yield rows, Reader(rows, decoder)

    @contextmanager
    def read(self) -> Iterator[Reader]:
        with self.catalogue() as (_, reader):
            yield reader

    def check(self) -> None:
        """Raises the problem that reading would run into."""
        with self.read() as reader:
            reader.rows.window("", "", None, 1)

    def check_ledger(self) -> None:
        with connect(self.config.ledger_address()):
            pass
