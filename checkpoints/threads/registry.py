"""Sources by name: the configured stores, and those that other apps add."""

from collections.abc import Callable

from agentdebug import config
from checkpoints.sources.source import Source
from checkpoints.sources.stores import Store

_added: dict[str, Callable[[str], Source]] = {}


def add_source(name: str, holding: Callable[[str], Source]) -> None:
    _added[name] = holding


def store_named(name: str) -> Store:
    return Store(config.source(name))


def source_of(name: str, thread_id: str) -> Source:
    return _added[name](thread_id) if name in _added else store_named(name)
