"""Sources by name: the configured stores, and those that other apps add."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentdebug import config
from checkpoints.history.reader import Reader
from checkpoints.sources.base.protocols import Source
from checkpoints.sources.stores import Store
from checkpoints.threads import reducers

_added: dict[str, Callable[[str], Source]] = {}


def add_source(name: str, holding: Callable[[str], Source]) -> None:
    _added[name] = holding


class ProjectStore(Store):
    """A store whose readers may ask its project for a value that only the code can tell."""

    @contextmanager
    def read(self) -> Iterator[Reader]:
        with super().read() as reader:
            yield reader if self.capabilities.fork else reducers.with_reducers(reader, self.config)


def store_named(name: str) -> Store:
    return ProjectStore(config.source(name))


def source_of(name: str, thread_id: str) -> Source:
    return _added[name](thread_id) if name in _added else store_named(name)
