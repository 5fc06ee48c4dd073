"""Many modules open their checkpointer and Store as they are imported. In the sandbox they get ours."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


def install() -> None:
    for module, name, stand_in in (
        ("langgraph.checkpoint.postgres", "PostgresSaver", _saver),
        ("langgraph.store.postgres", "PostgresStore", _store),
    ):
        with suppress(ImportError):
            getattr(importlib.import_module(module), name).from_conn_string = _opener(stand_in)


def _saver() -> Any:
    from langgraph.checkpoint.memory import InMemorySaver

    return type("InMemorySaver", (InMemorySaver,), {"setup": lambda self: None})()


def _store() -> Any:
    from .memory_store import StoreInUse

    return StoreInUse()


def _opener(stand_in: Callable[[], Any]) -> Any:
    @contextmanager
    def from_conn_string(*_: Any, **__: Any) -> Iterator[Any]:
        yield stand_in()

    return staticmethod(from_conn_string)
