"""Finds and erases the pointers and the lists of writes that have outlived a thread's documents in Redis.

They name no thread inside, and ids may hold colons. So the rest of a key must have the form of a namespace, and only
what points at nothing goes.
"""

import re

from agentdebug.core.databases import DEADLINE_SECONDS
from agentdebug.core.errors import Conflict
from checkpoints.history.storage.decoder import Decoder
from checkpoints.production.common.redis.transactions import Command
from checkpoints.production.common.redis.watching import TRIES, watching
from checkpoints.production.retention.redis_keys import RedisThreads
from checkpoints.sources.redis.adapter import Redis
from checkpoints.sources.redis.keys import Keyspace
from checkpoints.sources.redis.names import LISTS, stored_id
from checkpoints.sources.stores import Store

_TASK = rb"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
_LEVEL = rb"(?!%s)[^:|]+(?::%s)?" % (_TASK, _TASK)  # LangGraph allows neither `:` nor `|` in a node's name
_NAMESPACE = rb"%s(?:\|%s)*" % (_LEVEL, _LEVEL)


def anything_left(store: Store, adapter: Redis, thread_id: str) -> bool:
    """Tells whether some document, pointer or list of the thread is left."""
    with (threads := RedisThreads(store, [thread_id], write=False)).opened():
        if threads.has_documents(thread_id):
            return True
    with adapter.keyspace(DEADLINE_SECONDS) as keyspace:
        return bool(_commands(keyspace, *_keys(keyspace, thread_id)))


def erase(store: Store, thread_id: str) -> None:
    """Removes the pointers and the entries of lists that point at nothing."""
    adapter = Redis(store.config, store.config.location(write=True))
    with adapter.keyspace(DEADLINE_SECONDS, "written") as keyspace, watching(keyspace, Decoder()) as watched:
        pointers, lists = _keys(keyspace, thread_id)
        for _ in range(TRIES):
            watched.watch_keys([*pointers, *lists])
            if not (commands := _commands(keyspace, pointers, lists)) or watched.commit(commands):
                return
    raise Conflict("Something keeps touching the thread's keys, so some are left. Erase it again when it rests.")


def _keys(keyspace: Keyspace, thread_id: str) -> tuple[list[bytes], list[bytes]]:
    """Returns the thread's pointers, and its lists of writes."""
    thread, found = re.escape(stored_id(thread_id)), keyspace.naming(thread_id)
    pointer = re.compile(rb"%s:%s:%s" % (re.escape(keyspace.names.pointer_prefix.encode()), thread, _NAMESPACE))
    listing = re.compile(rb"(?:%s):%s:%s:[^:]+" % ("|".join(LISTS).encode(), thread, _NAMESPACE))
    return list(filter(pointer.fullmatch, found)), list(filter(listing.fullmatch, found))


def _commands(keyspace: Keyspace, pointers: list[bytes], lists: list[bytes]) -> list[Command]:
    own = f"{keyspace.names.checkpoint_write_prefix}:".encode()  # savers with other prefixes share the lists
    targets, members = (
        keyspace.ask([("GET", key) for key in pointers]),
        keyspace.ask([("ZRANGE", key, 0, -1) for key in lists]),
    )
    removals: list[tuple[bytes, Command]] = [
        (target, ("UNLINK", key)) for key, target in zip(pointers, targets, strict=True) if target
    ]
    for key, listed in zip(lists, members, strict=True):
        removals += [(target, ("ZREM", key, target)) for target in listed or () if target.startswith(own)]
    exist = keyspace.ask([("EXISTS", target) for target, _ in removals])
    return [command for (_, command), there in zip(removals, exist, strict=True) if not there]
