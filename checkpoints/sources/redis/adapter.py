"""Reads LangGraph's RedisSaver with SCAN, GET, JSON.GET and ZRANGE, which need no index and renew no key."""

import atexit
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from agentdebug.core.addresses import ServerAddress
from agentdebug.core.errors import BadInput, Problem, Rejected, Unavailable
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.sources.base.protocols import Capabilities, Catalogue
from checkpoints.sources.base.skipped import Skipped, skipped
from checkpoints.sources.base.whole_threads import Threadwise
from checkpoints.sources.redis.keys import Keyspace, ThreadKeys
from checkpoints.sources.redis.thread import RedisThread

_CONNECT_SECONDS = 4
_PREFIXES = {"checkpoint_prefix": "checkpoint", "checkpoint_write_prefix": "checkpoint_write"}
_JAVASCRIPT_KEY = re.compile(r"(.*)::(?:[\da-f-]{36}|shallow)")  # its root namespace is empty
_DRIVER_OPTIONS = ("db", "username", "password", "ssl_")


class Redis(Adapter):
    title = "LangGraph on Redis"
    schemes = ("redis", "rediss")
    capabilities = Capabilities(
        fork=None,
        repair="Redis is only read: its saver loses parts of values, so a change would not be stored as approved.",
        exact="The Redis saver keeps JSON: error messages and decimals are lost, and dates and dict keys become text.",
    )

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Catalogue]:
        with self._keyspace(deadline) as keyspace:
            yield RedisRows(keyspace, decoder)

    def skipped(self, deadline: float) -> list[Skipped]:
        with self._keyspace(deadline) as keyspace:
            keys = keyspace.strays()
        of_js = {found[1] for key in keys if (found := _JAVASCRIPT_KEY.fullmatch(key))}
        others = [key for key in keys if not any(key[: colon.start()] in of_js for colon in re.finditer(":", key))]
        return [
            *skipped(list(of_js), "These threads have the keys of LangGraph.js, whose Redis layout is not read."),
            *skipped(others, "These keys belong to no thread that has a root checkpoint.", has_threads=False),
        ]

    @contextmanager
    def _keyspace(self, deadline: float) -> Iterator[Keyspace]:
        from redis import RedisError

        prefixes = (dict(self.server.options).get(option, default) for option, default in _PREFIXES.items())
        try:
            yield Keyspace(_client(self.server, deadline), self.server, deadline, *prefixes)
        except (RedisError, TimeoutError) as error:
            raise _problem(error, self.server, deadline) from None


class RedisRows(Threadwise):
    threads_at_once = 100

    def __init__(self, keyspace: Keyspace, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._keyspace = keyspace
        self._keys: dict[str, ThreadKeys] = {}

    def ping(self) -> None:
        self._keyspace.ask([("JSON.GET", "agentdebug:no-such-key")])

    def stamps(self) -> dict[str, str]:
        threads = sorted(self._keyspace.survey().items(), key=lambda item: item[1].head, reverse=True)
        return {thread_id: keys.stamp for thread_id, keys in threads}

    def stamp(self, thread_id: str) -> str:
        return self._keys_of(thread_id).stamp

    def load(self, thread_id: str) -> MemoryRows:
        return RedisThread(self._keyspace, thread_id, self._keys_of(thread_id), self.decoder)

    def _keys_of(self, thread_id: str) -> ThreadKeys:
        """Returns a thread's keys: freshly scanned for the first thread, and from a recent survey for later ones.

        A page reads one thread and gets it live, while a pass over many cannot scan for each.
        """
        if thread_id not in self._keys:
            find = self._keyspace.recent_keys if self._keys else self._keyspace.keys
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


def _problem(error: Exception, address: ServerAddress, deadline: float) -> Problem:
    from redis import exceptions

    reason = address.without_password(str(error))[:300].rstrip(".")
    if isinstance(error, TimeoutError | exceptions.TimeoutError):
        return Unavailable(f"{address} took more than {deadline:g} s to answer, and was given up on.")
    if isinstance(error, exceptions.AuthenticationError):
        return Rejected(f"{address} {'refuses the' if address.password else 'needs a'} user name or password.")
    if "unknown command" in reason.lower() and "json." in reason.lower():
        return BadInput(f"{address} has no JSON module, so LangGraph's RedisSaver cannot have written to it.")
    kind = Rejected if isinstance(error, exceptions.NoPermissionError) else Unavailable
    return kind(f"{address} cannot be read: {reason}.")
