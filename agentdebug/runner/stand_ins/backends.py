"""Replaces what a project opens as it is imported: savers, stores, database connections and tracers."""

import sys
from collections.abc import Callable, Generator
from types import ModuleType
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.base import BaseStore

from ..sandbox import scopes
from ..sandbox.imports import after_import
from .memory_store import StoreInUse

# SQLite's saver stays, as its file is only a copy.
_BACKENDS = r"langgraph\.(checkpoint\.(?!base|memory|serde|sqlite)|store\.(?!base|memory)).*|langgraph_checkpoint_.*"
# What tracers call at start-up to reach their servers.
_TRACERS = {
    "langfuse": ["Langfuse.auth_check", "Langfuse.flush"],
    "langfuse.callback": ["CallbackHandler.auth_check", "CallbackHandler.flush"],
    "mlflow": ["set_experiment", "autolog"],
    "mlflow.langchain": ["autolog"],
    "weave": ["init"],
    "wandb": ["init", "login"],
    "agentops": ["init"],
    "opik": ["configure"],
    "sentry_sdk": ["init"],
    "prometheus_client": ["start_http_server"],
}


def install() -> None:
    after_import(_BACKENDS, _replace_backends)
    after_import("psycopg|psycopg2|psycopg_pool|asyncpg", _replace_connections)
    after_import("|".join(_TRACERS), _silence)


class Ready:
    """Serves sync and async code alike: awaiting it or entering it gives the object itself."""

    def __await__(self) -> Generator[None, None, Any]:
        yield from ()
        return self

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: Any) -> None:
        return None

    async def __aenter__(self) -> Any:
        return self

    async def __aexit__(self, *_: Any) -> None:
        return None


def _nothing(*_: Any, **__: Any) -> Ready:
    return Ready()


class _Backend(Ready):
    setup = asetup = close = aclose = start_ttl_sweeper = stop_ttl_sweeper = staticmethod(_nothing)

    @classmethod
    def from_conn_string(cls, *arguments: Any, **options: Any) -> Any:
        return cls(*arguments, **options)


class Saver(_Backend, InMemorySaver):
    """Keeps the project's serializer, which is needed to read its threads."""

    def __init__(self, *arguments: Any, serde: Any = None, **_: Any) -> None:
        super().__init__(
            serde=serde or next((given for given in arguments if hasattr(type(given), "loads_typed")), None)
        )


class Store(_Backend, StoreInUse):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


def _replace_backends(module: ModuleType) -> None:
    for name, kind in list(vars(module).items()):
        if isinstance(kind, type) and "from_conn_string" in dir(kind) and not issubclass(kind, _Backend):
            for base, stand_in in ((BaseCheckpointSaver, Saver), (BaseStore, Store)):
                if issubclass(kind, base):
                    setattr(module, name, type(name, (stand_in,), {}))


class _Connection(Ready):
    """Stands for a PostgreSQL connection, cursor or pool. At import it takes any statement, and has no rows."""

    closed = False
    open = wait = close = commit = rollback = check = check_connection = putconn = release = staticmethod(_nothing)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __class_getitem__(cls, _: Any) -> Any:
        return cls

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return _refuse if name.startswith("fetch") else _connect

    def __iter__(self) -> Any:
        return _refuse()


def _connect(*_: Any, **__: Any) -> Any:
    scope = scopes.active()
    return _Connection() if scope and scope.attempt is None else _refuse()


def _refuse(*_: Any, **__: Any) -> Any:
    """Notes and refuses a connection. Drivers that connect from C raise no audit event when the kernel refuses them."""
    scopes.note("connect to PostgreSQL")
    error = getattr(sys.modules.get("psycopg") or sys.modules.get("psycopg2"), "OperationalError", ConnectionError)
    raise error("The sandbox does not let a fork connect to PostgreSQL.")


def _replace_connections(module: Any) -> None:
    for name in ("ConnectionPool", "AsyncConnectionPool", "NullConnectionPool", "AsyncNullConnectionPool"):
        if hasattr(module, name):
            setattr(module, name, type(name, (_Connection,), {}))
    if module.__name__ == "psycopg":
        module.Connection.connect = module.AsyncConnection.connect = staticmethod(_connect)
    if module.__name__ == "asyncpg":
        module.create_pool = _Connection
    module.connect = _connect


def _silence(module: ModuleType) -> None:
    for path in _TRACERS[module.__name__]:
        owner, _, name = path.rpartition(".")
        if (target := getattr(module, owner, None) if owner else module) is not None:
            setattr(target, name, _nothing)
