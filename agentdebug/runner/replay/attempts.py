"""Describes one attempt at a task. A task may take several: to infer a reply, or to tell chance from change."""

import asyncio
import dataclasses
import itertools
import os
import sqlite3
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, Generic, TypeVar

from langgraph.errors import GraphBubbleUp
from langgraph.store.base import PutOp
from pydantic import BaseModel

from ..protocol.messages import AnsweredBy, CallKind, CallReport
from ..protocol.results import Ask, Finding
from ..sandbox import scopes
from .learnt import Answer, Lesson
from .recording import Position

SCRATCHPAD = "__pregel_scratchpad"
T = TypeVar("T")


class Unanswered(BaseException):
    """A call has no answer. It is not an `Exception`, which retries and error handlers would turn into an answer."""


@dataclasses.dataclass(eq=False)
class Attempt:
    """Holds how one run of a task is to be answered, and what that run did."""

    answerer: Any
    task: Any = None
    position: Position = ()
    path: tuple[str, ...] = ()  # its name, after those of the tasks around it
    input: str = ""  # a digest
    outer: "Attempt | None" = None
    scope: scopes.Scope = dataclasses.field(default_factory=scopes.Scope)
    # How its calls are to be answered.
    lesson: Lesson | None = None
    search: Any = None
    script: "list[tuple[Any, Answer]] | None" = None  # another attempt's answers, to give again
    guessing: bool = True  # inferred answers may be given
    trial: bool = False  # it is a tool's own code, tried under the lock
    lock: Any = dataclasses.field(default_factory=threading.RLock)  # a node may call models from several threads
    # What it did.
    made: list[Any] = dataclasses.field(default_factory=list)  # its calls
    given: list[tuple[Any, Answer]] = dataclasses.field(default_factory=list)  # those answered from the record
    unanswered: list[str] = dataclasses.field(default_factory=list)  # digests, also of the calls of tasks inside
    calls: list[CallReport] = dataclasses.field(default_factory=list)  # as the operator sees them
    asks: list[Ask] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    printed: list[str] = dataclasses.field(default_factory=list)
    remembered: list[Any] = dataclasses.field(default_factory=list)  # where it wrote in the Store
    undo: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    store_calls: list[Any] = dataclasses.field(default_factory=list)
    nested: bool = False  # tasks ran inside it, so it cannot be run again
    stopped: bool = False  # it, or a task inside it, got no answer. It may have swallowed that.
    off_record: bool = False  # it got an answer that the source did not
    inner_errors: list[BaseException] = dataclasses.field(default_factory=list)
    result: Any = None
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self.scope.attempt = self

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the agent's code in the attempt's scope, and keeps whatever that code raises."""
        try:
            with scopes.entered(self.scope):
                yield
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self.error = error

    def note(self, kind: CallKind, name: str, answer: AnsweredBy) -> None:
        """Notes for the operator how a call was answered."""
        self.calls.append({"kind": kind, "name": name, "answer": answer})

    def note_fake(self, name: str, rule: str) -> None:
        """Notes for the operator which rule of a fake answered a tool."""
        self.calls.append({"kind": "tool", "name": name, "answer": "fake", "rule": rule})

    def stop(self, request: str) -> Unanswered:
        """Marks the attempt as stopped, and returns what to raise for a call that has no answer."""
        self.stopped = True
        self.unanswered.append(request)
        return Unanswered("The sandbox has no answer for this call.")

    def take_back(self) -> None:
        """Undoes what the attempt did to the Store and the ledger."""
        while self.undo:
            self.undo.pop()()
        forget_operations()

    @property
    def step(self) -> Any:
        """Returns a value that is the same for tasks that run side by side."""
        return self.position[:-1], self.position[-1][0]

    @property
    def source_position(self) -> Position:
        """Returns the position of the source's task that this one stands for."""
        return self.lesson["position"] if self.lesson else self.position

    @property
    def node(self) -> str:
        return self.path[-1] if self.path else ""

    @property
    def resumed_with(self) -> list[Any]:
        """Returns the answers that the task's questions have had."""
        return list(self.task.config["configurable"][SCRATCHPAD].resume) if self.task else []

    @property
    def read_store(self) -> bool:
        return not all(isinstance(call, PutOp) for call in self.store_calls)

    @property
    def own_error(self) -> BaseException | None:
        """Returns what the task itself raised, unless that was a question or a hand-over to the parent graph."""
        return None if isinstance(self.error, GraphBubbleUp) or self.error in self.inner_errors else self.error

    @property
    def inferred(self) -> bool:
        return any(answer.get("inferred") for _, answer in self.given)


Steps = Generator[Attempt, None, T]
"""Yields each attempt that is to be run, and goes on once it has been. So one logic serves sync and async code."""


class Plan(Generic[T]):
    """Lets a `for` loop run the attempts, and keeps what they came to."""

    value: T

    def __init__(self, steps: Steps[T]) -> None:
        self._steps = steps

    def __iter__(self) -> Iterator[Attempt]:
        self.value = yield from self._steps


def restorer(task: Any) -> Callable[[], None]:
    """Returns a function that puts the task back as it is now, with its input, which nodes change in place."""
    kept: dict[int, tuple[Any, Any]] = {}
    due = [task.input]
    while due:
        value = due.pop()
        if isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            value = getattr(value, "__dict__", None)
        if type(value) in (list, dict, set) and id(value) not in kept:
            kept[id(value)] = value, value.copy()
            due += value.values() if type(value) is dict else value

    def restore() -> None:
        for container, content in kept.values():
            container.clear()
            (container.extend if type(container) is list else container.update)(content)
        given = task.config["configurable"]
        counters = {f"{name}_counter": itertools.count().__next__ for name in ("call", "interrupt", "subgraph")}
        given[SCRATCHPAD] = dataclasses.replace(given[SCRATCHPAD], **counters)

    return restore


def forget_operations() -> None:
    """Empties the scratch ledger, which would answer a second run of an operation with the first one's result."""
    if os.path.exists(file := os.environ["AGENTDEBUG_SCRATCH_LEDGER"]):
        with closing(sqlite3.connect(file, timeout=30)) as ledger, ledger:
            for (table,) in ledger.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                if not table.endswith("migrations"):
                    ledger.execute(f'DELETE FROM "{table}"')
