"""The `Ledger` class, through which an agent uses the SDK."""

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
    """Records an agent's side effects in a database, so that a repeated step does not repeat them.

    Make one for the whole process. It can be shared between threads, and works while the dashboard is down.

        ledger = Ledger("/srv/agent/threads.sqlite")
        ledger = Ledger("postgresql://agent@localhost/agent")
    """

    def __init__(self, url: "str | os.PathLike[str]") -> None:
        """Takes the path of a SQLite file, or a postgresql:// URL.

        The tables are made on first use. Give an absolute path, since a resume runs in the project's folder. In the
        database that holds the checkpoints, the dashboard finds the ledger without being told.
        """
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
        """Returns a decorator that makes a function's side effect happen once, however often its step is run.

        The function may be sync or async. If it has a parameter `operation_id`, the ledger supplies it, and hides it
        from callers and from the model. A repeated call returns the recorded result. A call raises `Held` if it is not
        safe to send. In this example, each order is refunded once, whichever thread asks for it:

            @ledger.operation(key="order", idempotent=True)
            def refund(order: str, cents: int, *, operation_id: str) -> dict:
                return payments.refund(order, cents, idempotency_key=operation_id)

        Args:
            name: What the ledger calls the function. The default is its own name. No other function may have it.
            key: The business key, for which the call happens once. Give an argument's name, a template such as
                "refund-{order}", or a function of the arguments. Without a key, a call is recognised by its place in
                the thread.
            idempotent: Whether the provider honours `operation_id`. If so, a call of unknown outcome is sent again.
            identity: The names of the arguments that tell one call from another. By default, all of them count.
            timeout: The seconds after which a call that has not reported back counts as unknown.
            lookup: A function that asks the provider about `operation_id`. It returns the call's result, or None if
                the provider does not have the call.
            compensate: A function that undoes a confirmed call, once that is approved in the dashboard. It can take
                `result`, `original_id`, its own `operation_id` and any of the call's arguments.
            approval: Whether to ask a person first, with `interrupt()`. Give True, or a function of the arguments.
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
        """Returns middleware for `create_agent` that guards the named tools, which need no change themselves.

        It takes the options of `operation`, except `name`. List it after all other middleware. Inside a guarded tool,
        `current_operation_id()` gives the id to pass to the provider.

            create_agent(model, tools, middleware=[ledger.middleware("refund", "send_email")])
        """
        from .middleware import LedgerMiddleware

        guards = {name: Guard(self._storage, name, **options, wraps_a_tool=True) for name in tools}
        GUARDS.update(guards)
        return LedgerMiddleware(guards, self._url)

    def quarantine(self, thread_id: str, reason: str) -> None:
        """Stops a thread until `release` is called for it.

        The thread's guarded calls raise `Held`, and so does a checkpointer that was passed to `guard`.

            ledger.quarantine("support-7", "The customer disputes the refund.")
        """
        with self._storage.transaction(str(thread_id)) as session:
            tables.set_fence(session, str(thread_id), "quarantine", reason)

    def release(self, thread_id: str) -> None:
        """Lifts a thread's quarantine. It is harmless for a thread that has none."""
        with self._storage.transaction(str(thread_id)) as session:
            tables.set_fence(session, str(thread_id), "quarantine", None)

    def ensure_runnable(self, thread_id: str) -> None:
        """Raises `Held` if the thread is quarantined. Call it before a run, so that no node starts.

        For example:

            ledger.ensure_runnable("support-7")
            graph.invoke(question, {"configurable": {"thread_id": "support-7"}})
        """
        with self._storage.transaction(None) as session:
            quarantine, _ = tables.fence(session, str(thread_id))
        refuse_if_quarantined(quarantine)

    def guard(self, saver: T) -> T:
        """Makes a checkpointer raise `Held` instead of writing for a quarantined thread, and returns that same object.

        For example:

            graph = builder.compile(checkpointer=ledger.guard(saver))
        """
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
