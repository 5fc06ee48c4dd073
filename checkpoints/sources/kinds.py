"""Lists the adapters, and picks the one for a source from its URL or its file."""

from pathlib import Path

from agentdebug.core.addresses import Location, PathAddress, PostgresAddress, speaks_sql
from agentdebug.core.databases import connect
from agentdebug.core.errors import BadInput
from checkpoints.sources.agent_server.adapter import AgentServer
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.folders import skipped_in
from checkpoints.sources.crewai.folder import CrewaiFolder
from checkpoints.sources.crewai.persisted import CrewaiPersist
from checkpoints.sources.crewai.table import CrewaiTable
from checkpoints.sources.mongodb.adapter import MongoDb
from checkpoints.sources.redis.adapter import Redis
from checkpoints.sources.sql.adapters import Postgres, Sqlite
from checkpoints.sources.temporal.exports import TemporalExports
from checkpoints.sources.temporal.server import TemporalServer

# The first that recognises an address gets it.
ADAPTERS: tuple[type[Adapter], ...] = (
    Sqlite,
    Postgres,
    CrewaiPersist,
    CrewaiTable,
    CrewaiFolder,
    TemporalExports,
    TemporalServer,
    MongoDb,
    Redis,
    AgentServer,
)

_savers: set[tuple[Path, int]] = set()  # files that were LangGraph's, by inode: they are not looked into again


def kind_of(location: Location) -> type[Adapter]:
    """Returns the class of the adapter that reads this address. Raises BadInput for an unknown scheme."""
    if isinstance(location, PostgresAddress):
        return Postgres
    if isinstance(location, PathAddress):
        return _kind_of_file(location)
    for adapter in ADAPTERS:
        if adapter.serves(location):
            return adapter
    known = ["postgresql", *(adapter.schemes[0] for adapter in ADAPTERS if adapter.schemes)]
    raise BadInput(
        f"{location.scheme}:// is not a kind of database that agentdebug reads."
        f" Use a path, or one of: {', '.join(f'{scheme}://' for scheme in known)}."
    )


def _kind_of_file(address: PathAddress) -> type[Adapter]:
    """Returns the adapter for a file or a folder.

    A file that none recognises goes to SQLite's adapter, which says what is wrong with it.
    """
    try:
        file = address.path, address.path.stat().st_ino
    except OSError:
        return Sqlite
    if file in _savers:
        return Sqlite
    tables = _tables(address) if speaks_sql(address) else {}
    if "checkpoint_ns" in tables.get("checkpoints", ()):
        _savers.add(file)
        return Sqlite
    kind = next((adapter for adapter in ADAPTERS if adapter.recognises(address.path, tables)), Sqlite)
    if kind is Sqlite and address.path.is_dir():
        inside = "".join(f" {line.text}" for line in skipped_in(address.path, ()) if line.has_threads)
        raise BadInput(
            f"{address} is a folder with no CrewAI checkpoints or Temporal histories in it. For SQLite, name the file."
            + inside
        )
    return kind


def _tables(address: PathAddress) -> dict[str, set[str]]:
    with connect(address) as session:
        names = session.rows("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        return {name: session.columns(name) for (name,) in names}
