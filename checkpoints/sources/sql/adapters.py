"""The adapters for LangGraph's SQLite and PostgreSQL savers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from agentdebug.core.addresses import Address, ServerAddress
from agentdebug.core.databases import Session, SqliteSession, connect
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.protocols import Capabilities, Catalogue
from checkpoints.sources.base.skipped import Skipped, skipped
from checkpoints.sources.sql.postgres import PostgresRows, Shape, find_shape
from checkpoints.sources.sql.sqlite import SqliteRows

_SHAPE_SECONDS = 30  # a saver's migration is noticed this soon
_shapes: dict[Address, tuple[float, Shape]] = {}


def rows_of(session: Session, address: Address, decoder: Decoder) -> SqliteRows | PostgresRows:
    """Returns the rows that a session's database holds. PostgreSQL's schema is looked up only now and then."""
    if isinstance(session, SqliteSession):
        return SqliteRows(session, decoder)
    found_at, shape = _shapes.get(address, (0.0, None))
    if shape is None or time.monotonic() - found_at > _SHAPE_SECONDS:
        shape = find_shape(session, str(address))
        _shapes[address] = time.monotonic(), shape
    return PostgresRows(session, decoder, shape)


class Relational(Adapter):
    """The base of the two SQL adapters, which are the only ones that have every capability."""

    capabilities = Capabilities(fork=None, repair=None, lock=None, fence=None, delete=None)

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Catalogue]:
        assert not isinstance(self.location, ServerAddress)
        with connect(self.location, deadline=deadline) as session:
            yield rows_of(session, self.location, decoder)

    def skipped(self, deadline: float) -> list[Skipped]:
        assert not isinstance(self.location, ServerAddress)
        with connect(self.location, deadline=deadline) as session:
            found = rows_of(session, self.location, Decoder()).rootless()
        return skipped(found, "These threads have checkpoints only in a namespace, and none of a root graph.")


class Sqlite(Relational):
    title = "LangGraph on SQLite"


class Postgres(Relational):
    title = "LangGraph on PostgreSQL"
