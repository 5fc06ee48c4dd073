"""Many modules open their checkpointer and Store as they are imported. In the sandbox they get empty ones."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


def install() -> None:
    for module, name, stand_in in (
        ("langgraph.checkpoint.postgres", "PostgresSaver", "langgraph.checkpoint.memory:InMemorySaver"),
        ("langgraph.store.postgres", "PostgresStore", "langgraph.store.memory:InMemoryStore"),
    ):
        with suppress(ImportError):
            getattr(importlib.import_module(module), name).from_conn_string = _opener(*stand_in.split(":"))


def _opener(module: str, name: str) -> Any:
    @contextmanager
    def from_conn_string(*_: Any, **__: Any) -> Iterator[Any]:
        kind = getattr(importlib.import_module(module), name)
        yield type(name, (kind,), {"setup": lambda self: None})()

    return staticmethod(from_conn_string)
