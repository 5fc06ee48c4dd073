"""Finds a source by its name, which is a configured one or the sandbox."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.conf import settings
from django.utils.module_loading import import_string

from agentdebug import config
from checkpoints.history.reader import Reader
from checkpoints.sources.base.protocols import Source
from checkpoints.sources.stores import Store
from checkpoints.threads import reducers
from checkpoints.threads.variables import Variables


class ProjectStore(Store):
    """A store whose readers may ask its project for a value that only the code can tell."""

    @contextmanager
    def read(self) -> Iterator[Reader]:
        with super().read() as reader:
            if reader.rows.layout == "temporal" and not self.capabilities.fork:
                reader.states.derived = Variables(reader, self.config).at
            yield reader if self.capabilities.fork else reducers.with_reducers(reader, self.config)


def store_named(name: str) -> Store:
    return ProjectStore(config.source(name))


def source_of(name: str, thread_id: str) -> Source:
    sandbox: Callable[[str], Source] = import_string(settings.SANDBOX_CLASS)
    return sandbox(thread_id) if name == config.SANDBOX_SOURCE else store_named(name)
