"""The decorator, and the decision that it makes before each call."""

import asyncio
import dataclasses
import functools
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import tables
from .errors import Held, Refused
from .storage import Storage

T = TypeVar("T")

# What LangChain injects into a tool. It says nothing about the effect.
_INJECTED = ("config", "runtime", "callbacks", "run_manager", "store", "state", "tool_call_id", "self")


class Ledger:
    def __init__(self, url: "str | os.PathLike[str]") -> None:
        """`url` is a SQLite path or a postgresql:// URL. The tables are made on first use."""
        # A fork must never see production's operations.
        self._storage = Storage(os.environ.get("AGENTDEBUG_SCRATCH_LEDGER") or os.fspath(url))

    def operation(
        self,
        *,
        key: str | Callable[..., object],
        idempotent: bool = False,
        identity: Sequence[str] | None = None,
        timeout: float = 60,
    ) -> Callable[[Callable[..., T]], Callable[..., T]]:
        """Makes a function happen at most once for each business key.

        key: an argument's name, a template such as "refund-{order}", or a function of the arguments.
        idempotent: the provider honours `operation_id`, so a call of unknown outcome may be sent again.
        identity: the arguments that must agree when the key is the same; by default all.
        timeout: seconds after which a call that has not reported back counts as unknown.
        """

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            guard = _Guard(self._storage, function, key, idempotent, identity, timeout)

            def call(*args: Any, **kwargs: Any) -> Any:
                ticket = guard.admit(args, kwargs, _site())
                if ticket.attempt_id is None:
                    return ticket.result
                try:
                    result = function(*ticket.args, **ticket.kwargs)
                except BaseException as error:
                    guard.record(ticket, error=error)
                    raise
                guard.record(ticket, result=result)
                return result

            async def acall(*args: Any, **kwargs: Any) -> Any:
                ticket = await asyncio.to_thread(guard.admit, args, kwargs, _site())
                if ticket.attempt_id is None:
                    return ticket.result
                try:
                    result = await function(*ticket.args, **ticket.kwargs)
                except BaseException as error:
                    await asyncio.to_thread(guard.record, ticket, error=error)
                    raise
                await asyncio.to_thread(guard.record, ticket, result=result)
                return result

            wrapper: Any = functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)
            # `@tool` builds the model's schema from these, and must not offer `operation_id`.
            wrapper.__signature__ = guard.signature
            wrapper.__annotations__ = {k: v for k, v in function.__annotations__.items() if k != "operation_id"}
            return wrapper  # type: ignore[no-any-return]

        return decorate


@dataclasses.dataclass
class _Ticket:
    lock: str
    operation_id: str
    attempt_id: str | None = None  # None: it has happened before, with this result
    result: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)


class _Arguments(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class _Guard:
    def __init__(
        self,
        storage: Storage,
        function: Callable[..., Any],
        key: str | Callable[..., object],
        idempotent: bool,
        identity: Sequence[str] | None,
        timeout: float,
    ) -> None:
        self._storage, self._key, self._idempotent, self._timeout = storage, key, idempotent, timeout
        self._tool = function.__name__
        self._full = inspect.signature(function)
        visible = [parameter for name, parameter in self._full.parameters.items() if name != "operation_id"]
        self.signature = self._full.replace(parameters=visible)
        self._identity = identity
        if unknown := set(identity or ()) - set(self.signature.parameters):
            raise TypeError(f"identity names {min(unknown)!r}, which {self._tool}() does not take.")
        if isinstance(key, str) and "{" not in key and key not in self.signature.parameters:
            raise TypeError(f"key names {key!r}, which {self._tool}() does not take.")

    def admit(self, args: tuple[Any, ...], kwargs: dict[str, Any], site: tables.Site) -> _Ticket:
        """Commits the intent to send, finds the earlier result, or holds."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        key = self._business_key(_Arguments(bound.arguments))
        chosen = {name: value for name, value in bound.arguments.items() if not _injected(name, value)}
        counted = chosen if self._identity is None else {name: bound.arguments[name] for name in self._identity}
        arguments, identity = _json(chosen), hashlib.sha256(_json(counted).encode()).hexdigest()

        lock = f"{self._tool} {key}"
        with self._storage.transaction(lock) as session:
            found = tables.operations(session, "WHERE tool = ? AND business_key = ?", [self._tool, key])
            if not found:
                operation = tables.create(session, self._tool, key, arguments, identity, self._idempotent, site)
            elif (operation := found[0]).state == "failed":
                tables.replace_arguments(session, operation.id, arguments, identity)
            elif operation.identity != identity:
                raise Held(f"{self._tool} was already sent for {key!r}, with other arguments.", operation.id)
            elif operation.state == "confirmed":
                return _Ticket(lock, operation.id, result=json.loads(operation.result or "null"))
            elif not self._idempotent:
                raise Held(
                    f"{self._tool} was sent for {key!r} and its outcome is unknown. Settle {operation.id} first.",
                    operation.id,
                )
            resend = bool(found) and not operation.settled
            attempt_id = tables.start_attempt(session, operation.id, site, self._timeout, resend=resend)

        call = self._full.bind_partial()
        call.arguments.update({**bound.arguments, "operation_id": operation.id})
        if "operation_id" not in self._full.parameters:
            del call.arguments["operation_id"]
        return _Ticket(lock, operation.id, attempt_id, args=call.args, kwargs=call.kwargs)

    def record(self, ticket: _Ticket, result: Any = None, error: BaseException | None = None) -> None:
        assert ticket.attempt_id
        if error is None:
            state, detail = "succeeded", _json(result, sort_keys=False)
        else:
            state, detail = "rejected" if isinstance(error, Refused) else "errored", repr(error)
        with self._storage.transaction(ticket.lock) as session:
            tables.end_attempt(session, ticket.operation_id, ticket.attempt_id, state, detail)

    def _business_key(self, arguments: _Arguments) -> str:
        if isinstance(self._key, str):
            key = arguments[self._key] if self._key in arguments else self._key.format(**arguments)
        else:
            names = list(inspect.signature(self._key).parameters)
            if len(names) == 1 and names[0] not in arguments and not inspect.getfullargspec(self._key).varkw:
                key = self._key(arguments)
            else:
                spread = inspect.getfullargspec(self._key).varkw
                key = self._key(**{name: value for name, value in arguments.items() if spread or name in names})
        if key is None or key == "":
            raise ValueError(f"The business key of {self._tool}() is empty.")
        return str(key)


def _injected(name: str, value: Any) -> bool:
    """A plain string under such a name, as in state="CA", is a real argument."""
    return name in _INJECTED and (name == "tool_call_id" or not isinstance(value, str | int | float))


def _json(value: Any, sort_keys: bool = True) -> str:
    def plain(item: Any) -> Any:
        if hasattr(item, "model_dump"):
            return item.model_dump(mode="json")
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        return sorted(item, key=str) if isinstance(item, set | frozenset) else str(item)

    try:
        return json.dumps(value, default=plain, sort_keys=sort_keys)
    except (TypeError, ValueError):  # keys that JSON cannot hold or order; a receipt must be recorded anyway
        return json.dumps(repr(value))


def _site() -> tables.Site:
    try:
        config = sys.modules["langgraph.config"].get_config()
    except (KeyError, RuntimeError):
        return tables.Site()
    where = config.get("configurable", {})
    thread_id = where.get("thread_id")
    return tables.Site(
        None if thread_id is None else str(thread_id),
        where.get("checkpoint_map", {}).get(""),
        config.get("metadata", {}).get("langgraph_node"),
    )
