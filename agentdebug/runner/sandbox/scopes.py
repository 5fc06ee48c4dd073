"""Tracks what a piece of the agent's code has tried to reach, and which clock and random numbers it is given."""

import dataclasses
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from . import native, origins

_REFUSALS_BEFORE_STOP = 50  # or a loop that retries for ever would use up the time limit


class Blocked(BaseException):
    """Ends code that reached for the outside. It is not an `Exception`, so that the code cannot carry on."""


@dataclasses.dataclass
class Scope:
    """Covers one import of the project, one attempt at a task, or one call within such an attempt."""

    blocked: list[str] = dataclasses.field(default_factory=list)  # what it tried, such as "connect to db:5432"
    refusals: int = 0  # how often it got an error for that
    stops_at: tuple[str, ...] = ()  # the verbs of the attempts that end it at once
    skips_sleep: bool = False  # it does not sleep
    clock: Any = None
    chance: "random.Random | None" = None
    fresh: set[str] = dataclasses.field(default_factory=set)  # how the random ids that it made begin
    drew: bool = False  # it made a random choice
    attempt: Any = None  # None while the project is imported
    inner_sockets: set[int] = dataclasses.field(default_factory=set)  # native ones that a scope inside it answers for


_scope: ContextVar["Scope | None"] = ContextVar("scope", default=None)
NETWORK = ("connect", "open")
ANYTHING = (*NETWORK, "read", "write", "change", "run", "start")


def active() -> "Scope | None":
    """Returns the scope of the running code. The background threads of libraries have none."""
    return _scope.get()


def attempt() -> Any:
    """Returns the attempt at a task that the running code belongs to, or None."""
    return scope.attempt if (scope := active()) else None


@contextmanager
def entered(scope: "Scope | None") -> Iterator[None]:
    outer, sockets = active(), native.begin()
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
        if scope and (opened := native.unannounced(sockets) - scope.inner_sockets):
            scope.blocked += [native.ACTION] * (native.ACTION not in scope.blocked)
            scope.refusals += 1
            if outer and outer is not scope:
                outer.inner_sockets |= opened


def stopping_at(verbs: tuple[str, ...]) -> Scope:
    """Returns a scope inside the active one, for a call that is given up as soon as it reaches out."""
    return dataclasses.replace(active() or Scope(), blocked=[], refusals=0, inner_sockets=set(), stops_at=verbs)


def note(action: str, *, refused: bool = True) -> None:
    """Records an attempt on the outside. Unless it is `refused`, the code gets a stand-in and no error."""
    if (scope := active()) is None:
        return
    if action not in scope.blocked:
        scope.blocked.append(action)
    scope.refusals += refused
    if action.partition(" ")[0] in scope.stops_at or scope.refusals > _REFUSALS_BEFORE_STOP:
        raise Blocked(action)


def follow_threads() -> None:
    """Keeps the scope when the agent hands work to a thread, which would otherwise start without one."""
    submit, start = ThreadPoolExecutor.submit, threading.Thread.start

    def submit_(pool: Any, work: Any, /, *arguments: Any, **options: Any) -> Any:
        return submit(pool, _within(active(), work), *arguments, **options)

    def start_(thread: Any) -> None:
        if origins.in_project(origins.caller()):
            thread.run = _within(active(), thread.run)
        start(thread)

    ThreadPoolExecutor.submit, threading.Thread.start = submit_, start_  # type: ignore[method-assign,assignment]


def _within(scope: "Scope | None", work: Callable[..., Any]) -> Callable[..., Any]:
    def scoped(*arguments: Any, **options: Any) -> Any:
        with entered(scope):
            return work(*arguments, **options)

    return scoped
