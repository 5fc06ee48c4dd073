"""Reads LangGraph's RedisSaver with commands that need no index and renew no key."""

import atexit
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from agentdebug.core.addresses import ServerAddress
from agentdebug.core.errors import BadInput, Problem, Rejected, Unavailable
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Layout, Ref
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.protocols import Capabilities, Catalogue
from checkpoints.sources.base.skipped import Skipped, skipped
from checkpoints.sources.base.whole_threads import Threadwise
from checkpoints.sources.redis.keys import Keyspace, ThreadKeys
from checkpoints.sources.redis.names import Names, Saver
from checkpoints.sources.redis.thread import RedisThread

_CONNECT_SECONDS = 4
_PREFIXES = Names._fields
_JAVASCRIPT_KEY = re.compile(r"(.*)::(?:[\da-f-]{36}|shallow)")  # its root namespace is empty
_DRIVER_OPTIONS = ("db", "username", "password", "ssl_")


class Redis(Adapter):
    title = "LangGraph on Redis"
    schemes = ("redis", "rediss")
    capabilities = Capabilities(
        fork=None,
        repair=None,
        lock=None,
        fence="Redis cannot be made to refuse writes to one thread, as it has no triggers that run before a write.",
        delete=None,
        exact="The Redis saver keeps JSON: error messages and decimals are lost, dates and dict keys become text, and"
        " the agent loads a pydantic model as a dict.",
    )

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Catalogue]:
        with self.keyspace(deadline) as keyspace:
            yield RedisRows(keyspace, decoder)

    def skipped(self, deadline: float) -> list[Skipped]:
        with self.keyspace(deadline) as keyspace:
            keys = keyspace.strays()
        of_js = {found[1] for key in keys if (found := _JAVASCRIPT_KEY.fullmatch(key))}
        others = [key for key in keys if not any(key[: colon.start()] in of_js for colon in re.finditer(":", key))]
        return [
            *skipped(list(of_js), "These threads have the keys of LangGraph.js, whose Redis layout is not read."),
            *skipped(others, "These keys belong to no thread that has a root checkpoint.", has_threads=False),
        ]

    @contextmanager
    def keyspace(self, deadline: float, verb: str = "read") -> Iterator[Keyspace]:
        """Opens the saver's keys. If Redis fails, the problem says that it cannot be `verb`."""
        from redis import RedisError

        names = Names(**{option: value for option, value in self.server.options if option in _PREFIXES})
        try:
            yield Keyspace(_client(self.server, deadline), self.server, deadline, names)
        except (RedisError, TimeoutError) as error:
            raise _problem(error, self.server, deadline, verb) from None


class RedisRows(Threadwise):
    layout: Layout = "redis"
    threads_at_once = 100

    def __init__(
        self, keyspace: Keyspace, decoder: Decoder, complete: Callable[[RedisThread], None] | None = None
    ) -> None:
        """`complete` is given each thread that is read, and may add what is known of it elsewhere."""
        super().__init__(decoder)
        self.keyspace, self._complete = keyspace, complete
        self._keys: dict[str, ThreadKeys] = {}

    def ping(self) -> None:
        self.keyspace.ask([("JSON.GET", "agentdebug:no-such-key")])

    def stamps(self) -> dict[str, str]:
        threads = sorted(self.keyspace.survey().items(), key=lambda item: item[1].head, reverse=True)
        return {thread_id: keys.stamp for thread_id, keys in threads}

    def stamp(self, thread_id: str) -> str:
        return self._keys_of(thread_id).stamp

    def load(self, thread_id: str) -> RedisThread:
        return self.loaded(thread_id, self._keys_of(thread_id))

    def loaded(self, thread_id: str, keys: ThreadKeys) -> RedisThread:
        thread = RedisThread(self.keyspace, thread_id, keys, self.decoder)
        if self._complete:
            self._complete(thread)
        return thread

    def is_loaded_next(self, head: Ref) -> bool:
        """Tells whether the saver would go on from this head. It follows a pointer, and not the greatest id."""
        names = self.keyspace.names
        pointed, is_shallow = self.keyspace.ask(
            [("GET", names.pointer(*head[:2])), ("EXISTS", names.only_checkpoint(*head[:2]))]
        )
        return pointed is None if is_shallow else bool(pointed == names.checkpoint(Saver.FULL, head))

    def _keys_of(self, thread_id: str) -> ThreadKeys:
        """Returns a thread's keys: freshly scanned for the first thread, and from a recent survey for later ones.

        A page reads one thread and gets it live, while a pass over many cannot scan for each.
        """
        if thread_id not in self._keys:
            find = self.keyspace.recent_keys if self._keys else self.keyspace.keys
            self._keys[thread_id] = find(thread_id)
        return self._keys[thread_id]


@cache
def _client(address: ServerAddress, deadline: float) -> Any:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    if unknown := [key for key, _ in address.options if key not in _PREFIXES and not key.startswith(_DRIVER_OPTIONS)]:
        raise BadInput(
            f"The Redis address has an unknown option, {unknown[0]}."
            f" Besides those for the connection, it takes only {' and '.join(_PREFIXES)}."
        )
    if address.path and not address.path.isdecimal():
        raise BadInput("The path of a Redis address is the number of its database, as in redis://localhost/0.")
    try:
        client = redis.Redis.from_url(
            address.url(leaving_out=_PREFIXES),
            protocol=2,
            socket_connect_timeout=min(_CONNECT_SECONDS, deadline),
            socket_timeout=deadline,
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),  # for a server that has restarted since
        )
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)
    except (ValueError, TypeError) as error:
        raise BadInput(f"The Redis address cannot be used: {address.without_password(str(error))}.") from None
    with suppress(redis.ResponseError):  # INFO is not everyone's to ask
        if client.execute_command("INFO", "cluster").get("cluster_enabled"):  # type: ignore[no-untyped-call]
            raise BadInput(f"{address} is a node of a Redis Cluster, and holds only some keys. Clusters are not read.")
    atexit.register(client.close)
    return client


def _problem(error: Exception, address: ServerAddress, deadline: float, verb: str) -> Problem:
    from redis import exceptions

    reason = address.without_password(str(error))[:300].rstrip(".")
    if isinstance(error, TimeoutError | exceptions.TimeoutError):
        return Unavailable(f"{address} took more than {deadline:g} s to answer, and was given up on.")
    if isinstance(error, exceptions.AuthenticationError):
        return Rejected(f"{address} {'refuses the' if address.password else 'needs a'} user name or password.")
    if "unknown command" in reason.lower() and "json." in reason.lower():
        return BadInput(f"{address} has no JSON module, so LangGraph's RedisSaver cannot have written to it.")
    kind = Rejected if isinstance(error, exceptions.NoPermissionError | exceptions.ReadOnlyError) else Unavailable
    return kind(f"{address} cannot be {verb}: {reason}.")
