"""The `store` table of LangGraph's PostgresStore and SqliteStore, read with our own queries."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from agentdebug.config import SourceConfig
from agentdebug.core.addresses import Address, parse_address, speaks_sql
from agentdebug.core.databases import PostgresSession, Session, connect
from agentdebug.core.errors import BadInput, NotFound
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob
from checkpoints.history.values import Value, opaque
from checkpoints.sources.sql.postgres import find_shape

_COLUMNS = {"prefix", "key", "value", "created_at", "updated_at"}
_ELSEWHERE = "If the agent keeps its Store elsewhere, set memory_url or give --memory-url."


class NoStore(NotFound):
    """The source has no long-term memory that agentdebug can read."""


class Item(NamedTuple):
    namespace: str  # its labels, joined by dots
    key: str
    data: bytes | None  # JSON, unless it was too large to load
    size: int
    created_at: datetime | None
    updated_at: datetime | None
    expires_at: datetime | None

    @property
    def path(self) -> tuple[str, ...]:
        return (*self.namespace.split("."), self.key)

    def value(self) -> Value:
        if self.data is None:
            return opaque("too large", f"It takes {self.size:,} bytes.")
        return Decoder().value(Blob("json", self.data))


class Table:
    """Queries the Store. A namespace stands for itself and all below it, and the empty one for the whole Store."""

    def __init__(self, session: Session) -> None:
        self._session, self._postgres = session, isinstance(session, PostgresSession)
        self._name = session.table("store")
        self._expiry = "expires_at" if "expires_at" in session.columns("store") else "NULL"

    def _under(self, namespace: str) -> tuple[str, list[str]]:
        """Returns the condition for a namespace, in the form that the database's index serves."""
        if not namespace:
            return "1 = 1", []
        if self._postgres:
            literal = namespace.replace("!", "!!").replace("%", "!%").replace("_", "!_")
            return "(prefix = ? OR prefix LIKE ? ESCAPE '!')", [namespace, f"{literal}.%"]
        return "(prefix = ? OR (prefix >= ? AND prefix < ?))", [namespace, f"{namespace}.", f"{namespace}/"]

    def children(self, namespace: str, offset: int, limit: int) -> list[tuple[str, int]]:
        """Returns the namespaces one level down, each with its number of items."""
        where, params = self._under(namespace)
        above = f"{namespace}." if namespace else ""
        rest = f"substr(prefix, {len(above) + 1})"
        label = f"split_part({rest}, '.', 1)" if self._postgres else f"substr({rest}, 1, instr({rest} || '.', '.') - 1)"
        found = self._session.rows(
            f"SELECT {label}, count(*) FROM {self._name} WHERE {where} AND prefix <> ?"
            f" GROUP BY 1 ORDER BY 1 LIMIT {limit:d} OFFSET {offset:d}",
            [*params, namespace],
        )
        return [(above + name, count) for name, count in found]

    def count(self, namespace: str) -> int:
        where, params = self._under(namespace)
        return sum(n for (n,) in self._session.rows(f"SELECT count(*) FROM {self._name} WHERE {where}", params))

    def size(self, namespace: str) -> int:
        where, params = self._under(namespace)
        found = self._session.rows(f"SELECT sum(length({self._bytes})) FROM {self._name} WHERE {where}", params)
        return sum(int(size or 0) for (size,) in found)

    def items(self, namespace: str, offset: int, limit: int, max_bytes: int) -> list[Item]:
        """Returns items, newest first. The keys are chosen first, so that only the wanted values are loaded."""
        where, params = self._under(namespace)
        order = "ORDER BY updated_at DESC, prefix, key"
        chosen = f"SELECT prefix, key FROM {self._name} WHERE {where} {order} LIMIT {limit:d} OFFSET {offset:d}"
        return self._select(f"(prefix, key) IN ({chosen}) {order}", params, max_bytes)

    def item(self, namespace: str, key: str, max_bytes: int) -> Item | None:
        return next(iter(self._select("prefix = ? AND key = ?", [namespace, key], max_bytes)), None)

    @property
    def _bytes(self) -> str:
        return "convert_to(value::text, 'UTF8')" if self._postgres else "CAST(value AS BLOB)"

    def _select(self, where: str, params: list[str], max_bytes: int) -> list[Item]:
        size = f"length({self._bytes})"
        found = self._session.rows(
            f"SELECT prefix, key, CASE WHEN {size} <= {max_bytes:d} THEN {self._bytes} END, {size},"
            f" created_at, updated_at, {self._expiry} FROM {self._name} WHERE {where}",
            params,
        )
        return [Item(str(row[0]), str(row[1]), row[2], row[3], *map(_time, row[4:])) for row in found]


def _time(stored: Any) -> datetime | None:
    try:
        time = stored if isinstance(stored, datetime) else datetime.fromisoformat(stored)
    except (TypeError, ValueError):
        return None
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _address(source: SourceConfig) -> Address:
    if source.memory_url:
        return parse_address(source.expand(source.memory_url), Path(source.folder))
    if not speaks_sql(source.location()):
        raise NoStore(f"Long-term memory is read from PostgreSQL or SQLite, and this source is neither. {_ELSEWHERE}")
    return source.address()


def _schema(session: PostgresSession, source: SourceConfig, place: str) -> str | None:
    """Chooses the Store's schema. Unless configured, it is the checkpoints' own, as another could be a stranger's."""
    if session.schema:
        return session.schema
    if not source.memory_url:
        return find_shape(session, place).schema
    schemas = sorted(name for name, columns in session.schemas_with("store").items() if columns >= _COLUMNS)
    if len(schemas) > 1:
        raise BadInput(f"{place} has a Store in several schemas: {', '.join(schemas)}. Add ?schema=NAME to memory_url.")
    return next(iter(schemas), None)


@contextmanager
def opened(source: SourceConfig) -> Iterator[Table]:
    address = _address(source)
    with connect(address) as session:
        if isinstance(session, PostgresSession):
            session.schema = _schema(session, source, str(address))
        if not session.columns("store") >= _COLUMNS:
            raise NoStore(f"The database of {source.name} holds no LangGraph Store. {_ELSEWHERE}")
        yield Table(session)
