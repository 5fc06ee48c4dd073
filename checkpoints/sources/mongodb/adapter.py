"""Connects to MongoDB, finds the collections of LangGraph's MongoDBSaver, and explains the driver's errors."""

import atexit
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from agentdebug.core.addresses import ServerAddress
from agentdebug.core.errors import BadInput, Problem, Rejected, Unavailable
from agentdebug.core.extras import require_extra
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.protocols import Capabilities
from checkpoints.sources.mongodb.rows import MongoRows

_CONNECT_SECONDS = 4
_PLACE_SECONDS = 30
_OUR_OPTIONS = ("db", "checkpoint_collection", "writes_collection")
_SYSTEM_DATABASES = ("admin", "config", "local")
# The second pair is that of the older asynchronous saver.
_COLLECTIONS = {"checkpoints": "checkpoint_writes", "checkpoints_aio": "checkpoint_writes_aio"}
_UNAUTHORIZED, _WRONG_LOGIN = 13, 18


class _Place(NamedTuple):
    database: str
    checkpoints: str
    writes: str


_places: dict[ServerAddress, tuple[float, _Place]] = {}


class MongoDb(Adapter):
    title = "LangGraph on MongoDB"
    schemes = ("mongodb", "mongodb+srv")
    capabilities = Capabilities(
        fork=None,
        repair=None,
        lock="MongoDB cannot keep other writers out, so a run may write between the last check and this change.",
    )

    @contextmanager
    def open(self, decoder: Decoder, deadline: float, *, write: bool = False) -> Iterator[MongoRows]:
        """Opens the saver's collections. With `write`, reads go to the primary and changes wait for a majority."""
        require_extra("mongodb", "Reading MongoDB")
        from bson.errors import BSONError
        from pymongo import ReadPreference, WriteConcern
        from pymongo.errors import PyMongoError

        try:
            client = _client(self.server, deadline)
            place = _place(client, self.server)
            database = client[place.database]
            if write:
                durable = WriteConcern("majority", int(deadline * 1000))
                database = database.with_options(read_preference=ReadPreference.PRIMARY, write_concern=durable)
            yield MongoRows(database[place.checkpoints], database[place.writes], decoder, deadline)
        except (PyMongoError, BSONError) as error:
            raise _problem(error, self.server, "written" if write else "read", deadline) from None
        except TimeoutError:
            raise _late(self.server, deadline) from None


@cache
def _client(address: ServerAddress, deadline: float) -> Any:
    """Returns the shared client for an address. It holds a pool, and connects when it is first used."""
    from pymongo import MongoClient, uri_parser
    from pymongo.errors import ConfigurationError

    url = address.url(leaving_out=_OUR_OPTIONS)
    patience = int(min(_CONNECT_SECONDS, deadline) * 1000)
    limits: dict[str, Any] = {
        "serverSelectionTimeoutMS": patience,
        "connectTimeoutMS": patience,
        "socketTimeoutMS": int(deadline * 1000) + patience,
    }
    given = {key.lower() for key, _ in address.options}
    limits = {name: limit for name, limit in limits.items() if name.lower() not in given}
    try:
        if address.scheme == "mongodb":  # the client would only warn of a bad option, and quote it
            uri_parser.parse_uri(url)
        client: MongoClient[Any] = MongoClient(url, appname="agentdebug", connect=False, **limits)
    except (ConfigurationError, ValueError, TypeError, OSError) as error:
        reason = address.without_password(str(error)).partition(". Did you")[0].rstrip(".")
        if reason == "Unknown option":
            reason = f"one of its options is unknown ({', '.join(key for key, _ in address.options)})"
        raise BadInput(f"The MongoDB address cannot be used: {reason}.") from None
    atexit.register(client.close)
    return client


def _place(client: Any, address: ServerAddress) -> _Place:
    found_at, place = _places.get(address, (0.0, None))
    if place is None or time.monotonic() - found_at > _PLACE_SECONDS:
        place = _find(client, address)
        _places[address] = time.monotonic(), place
    return place


def _find(client: Any, address: ServerAddress) -> _Place:
    """Finds the database and the collections that hold the checkpoints. Raises if there are none or several."""
    options = dict(address.options)
    named = options.get("db") or ("" if address.path in _SYSTEM_DATABASES else address.path)
    own = options.get("checkpoint_collection")
    pairs = {own: _COLLECTIONS.get(own, "checkpoint_writes")} if own else _COLLECTIONS

    def places_in(database: str) -> list[_Place]:
        present = client[database].list_collection_names(authorizedCollections=True, nameOnly=True)
        found = [name for name in pairs if name in present]
        found.sort(key=lambda name: len(found) > 1 and not client[database][name].estimated_document_count())
        return [_Place(database, name, options.get("writes_collection") or pairs[name]) for name in found[:1]]

    found = places_in(named) if named else []
    if not found:
        listed = client.list_databases(nameOnly=True, authorizedDatabases=True)
        others = [entry["name"] for entry in listed if entry["name"] not in _SYSTEM_DATABASES]
        found = [place for database in others for place in places_in(database)]
        names = ", ".join(place.database for place in found)
        if not found:
            raise BadInput(
                f"{address} has no LangGraph checkpoints that this user may read. If the saver was given other"
                " collection names, add ?checkpoint_collection=NAME&writes_collection=NAME."
            )
        if named or len(found) > 1:
            lacking = f"The database {named!r} has no checkpoints. " if named else ""
            raise BadInput(f"{lacking}{address} has checkpoints in: {names}. Name one with --schema or ?db=NAME.")
    sample = client[found[0].database][found[0].checkpoints].find_one({}, {"checkpoint_id": 1})
    if sample is not None and "checkpoint_id" not in sample:
        raise BadInput(f"{found[0].database}.{found[0].checkpoints} on {address} is not LangGraph's collection.")
    return found[0]


def _late(address: ServerAddress, deadline: float) -> Problem:
    return Unavailable(f"A query on {address} took more than {deadline:g} s and was stopped.")


def _problem(error: Exception, address: ServerAddress, verb: str, deadline: float) -> Problem:
    from pymongo import errors

    if isinstance(error, errors.ExecutionTimeout | errors.NetworkTimeout):
        return _late(address, deadline)
    code = getattr(error, "code", None)
    if code == _WRONG_LOGIN:
        return Rejected(f"{address} refuses the user name or the password. Check them, and ?authSource=.")
    if code == _UNAUTHORIZED:  # the server's own text quotes the whole command
        needed = "the readWrite role" if verb == "written" else "the read role"
        return Rejected(f"{address} cannot be {verb}: that takes a user with {needed} on its database.")
    reason = re.split(r" \(configured timeouts|, Timeout: |, full error: ", str(error))[0]
    reason = re.sub(r"^\S+: \[Errno -?\d+\] ", "", address.without_password(reason))[:300].rstrip(".")
    passing = isinstance(error, errors.ConnectionFailure | errors.WriteConcernError | errors.ConfigurationError)
    passing |= isinstance(error, errors.PyMongoError) and error.has_error_label("TransientTransactionError")
    return (Unavailable if passing else Rejected)(f"{address} cannot be {verb}: {reason}.")
