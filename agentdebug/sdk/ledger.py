"""What an agent uses."""

import asyncio
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import names, tables
from .admission import refuse_if_quarantined
from .arguments import is_injected
from .guards import GUARDS, Guard
from .storage import Storage

T = TypeVar("T")


class Ledger:
    def __init__(self, url: "str | os.PathLike[str]") -> None:
        """`url` is a SQLite path or a postgresql:// URL. The tables are made on first use."""
        self._url = os.fspath(url)
        # A fork must never see production's operations.
        self._storage = Storage(os.environ.get("AGENTDEBUG_SCRATCH_LEDGER") or self._url)

    def operation(
        self,
        *,
        name: "str | None" = None,
        key: "str | Callable[..., object] | None" = None,
        idempotent: bool = False,
        identity: "Sequence[str] | None" = None,
        timeout: float = 60,
        lookup: "Callable[..., Any] | None" = None,
        compensate: "Callable[..., Any] | None" = None,
        approval: "bool | Callable[..., object]" = False,
    ) -> Callable[[Callable[..., T]], Callable[..., T]]:
        """Makes a call happen once, however often its step is run.

        name: what the ledger calls the function; by default its own name. No other function may have it.
        key: an argument's name, a template such as "refund-{order}", or a function of the arguments. Without one,
            a call is recognised by its place in the thread.
        idempotent: the provider honours `operation_id`, so a call of unknown outcome may be sent again.
        identity: the arguments that count; by default all.
        timeout: seconds after which a call that has not reported back counts as unknown.
        lookup: asks the provider about `operation_id`, and gives the result or None.
        compensate: undoes a confirmed call, once that is approved in the dashboard.
        approval: ask a person first, always or where this function of the arguments is true.
        """

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            full = inspect.signature(function)
            visible = full.replace(parameters=[p for p in full.parameters.values() if p.name != "operation_id"])
            tool = name or function.__name__
            plain_key = [key] if isinstance(key, str) and "{" not in key else []
            for option, given in (("identity", identity or ()), ("key", plain_key)):
                if unknown := set(given) - set(visible.parameters):
                    raise TypeError(f"{option} names {min(unknown)!r}, which {tool}() does not take.")
            names.claim(self._url, tool, function)
            guard = GUARDS[tool] = Guard(
                self._storage,
                tool,
                key,
                idempotent,
                identity,
                timeout,
                lookup,
                compensate,
                approval,
                full.return_annotation,
                closed_over=None if identity is not None else names.closed_over(function),
            )

            def prepared(args: Any, kwargs: Any) -> tuple[dict[str, Any], Callable[[str], Any]]:
                bound = visible.bind(*args, **kwargs)
                bound.apply_defaults()

                def send(operation_id: str) -> Any:
                    call = full.bind_partial()
                    call.arguments.update(bound.arguments)
                    call.arguments.update({"operation_id": operation_id} if "operation_id" in full.parameters else {})
                    return function(*call.args, **call.kwargs)

                def counts(argument: str, value: Any) -> bool:
                    return argument in (identity or ()) or not is_injected(function, full.parameters[argument], value)

                return {argument: value for argument, value in bound.arguments.items() if counts(argument, value)}, send

            def call(*args: Any, **kwargs: Any) -> Any:
                return guard.run(*prepared(args, kwargs))

            async def acall(*args: Any, **kwargs: Any) -> Any:
                return await guard.arun(*prepared(args, kwargs))

            wrapper: Any = functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)
            # `@tool` builds the model's schema from these, and must not offer `operation_id`.
            wrapper.__signature__ = visible
            wrapper.__annotations__ = {k: v for k, v in function.__annotations__.items() if k != "operation_id"}
            return wrapper  # type: ignore[no-any-return]

        return decorate

    def middleware(self, *tools: str, **options: Any) -> Any:
        """For `create_agent`: guards these tools, with the options of `operation`. List it last."""
        from .middleware import LedgerMiddleware

        guards = {name: Guard(self._storage, name, **options, wraps_a_tool=True) for name in tools}
        GUARDS.update(guards)
        return LedgerMiddleware(guards, self._url)

    def quarantine(self, thread_id: str, reason: str) -> None:
        """Until it is released, the thread sends no operation, and a guarded saver stores nothing for it."""
        with self._storage.transaction(str(thread_id)) as session:
            tables.set_fence(session, str(thread_id), "quarantine", reason)

    def release(self, thread_id: str) -> None:
        with self._storage.transaction(str(thread_id)) as session:
            tables.set_fence(session, str(thread_id), "quarantine", None)

    def ensure_runnable(self, thread_id: str) -> None:
        """Raises Held for a quarantined thread."""
        with self._storage.transaction(None) as session:
            quarantine, _ = tables.fence(session, str(thread_id))
        refuse_if_quarantined(quarantine)

    def guard(self, saver: T) -> T:
        """Makes this checkpointer refuse to write for a quarantined thread, and gives it back."""
        kind: Any = type(saver)

        def checked(name: str) -> Any:
            def write(this: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
                self.ensure_runnable(config["configurable"]["thread_id"])
                return getattr(kind, name)(this, config, *args, **kwargs)

            async def awrite(this: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
                await asyncio.to_thread(self.ensure_runnable, config["configurable"]["thread_id"])
                return await getattr(kind, name)(this, config, *args, **kwargs)

            # LangGraph reads the signature to see whether a saver takes `task_path`.
            return functools.wraps(getattr(kind, name))(awrite if name.startswith("a") else write)

        saver.__class__ = type(
            kind.__name__, (kind,), {n: checked(n) for n in ("put", "put_writes", "aput", "aput_writes")}
        )
        return saver
