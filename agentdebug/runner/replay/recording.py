"""Reads the source thread's model and tool calls out of its writes."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.types import Send
from pydantic import BaseModel

from ..graphs.edits import NULL_TASK
from ..graphs.from_values import WENT_TO, Route, triggers_of
from ..protocol.rows import Packed, RecordedWrite, TaskRow

Position = tuple[tuple[int, str, str], ...]
"""Step, node and Send index at each level of nesting. Task ids change in a replay; this does not."""

RUN = "@"  # follows the Send index, with the run's number, in all but the first subgraph run of a task
_CLOCK = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?")
COUNTDOWNS = ("remaining_steps", "is_last_step")


@dataclasses.dataclass
class RecordedTask:
    rows: list[RecordedWrite]
    finished: bool
    answers: list[Any]  # to its questions
    question: "RecordedWrite | None" = None  # the row of the last that it asked itself
    error: str = ""  # the repr of what it raised
    replies: list[AIMessage] = dataclasses.field(default_factory=list)
    route: Route | None = None  # where it went, from a source that keeps no routing writes
    routing: list[tuple[str, Any]] = dataclasses.field(default_factory=list)  # a guess at those, until `routed`
    routed: bool = False

    @property
    def rounds(self) -> int:
        """Returns how often the task stopped to ask."""
        waiting = not (self.finished or self.error)
        return len(self.answers) + waiting if self.question and not (self.route and self.finished) else 0


@dataclasses.dataclass
class ToolResult:
    name: str
    arguments: str  # a digest
    message: ToolMessage
    update: "dict[str, Any] | None"  # what its task wrote beside the message; None if other tools may have
    position: Position  # of that task
    used: bool = False


class Recording:
    def __init__(self, tasks: list[TaskRow], start_values: list[Any], load: Callable[[Packed], Any]) -> None:
        """Reads the tasks in the order they ended, so a message is credited to the innermost task that wrote it."""
        self.load = load
        self.tasks: dict[Position, RecordedTask] = {}
        self.results: list[ToolResult] = []
        self._by_call: dict[str | None, list[ToolResult]] = {}  # some providers give the same ids in each reply
        self._calls: dict[str, Any] = {}
        self._seen: set[str] = set()
        self.ids: set[str | None] = set()  # of the messages that were stored with one
        self.runs: dict[Position, set[str]] = {}  # the subgraph runs inside each task, by their numbers
        askers: set[Any] = set()
        self._new_messages(start_values)
        for task in tasks:
            rows = [row for row in task["writes"] if row["channel"] != WENT_TO]
            recorded = RecordedTask(rows, task["finished"], self._answers(task["answers"]), task.get("question"))
            recorded.error = self._error(task)
            recorded.route = next((load(row) for row in task["writes"] if row["channel"] == WENT_TO), None)
            recorded.routing = triggers_of(recorded.route)
            position: Position = tuple(tuple(level) for level in task["position"])
            self.tasks[position] = recorded
            self.runs.setdefault(position[:-1], set()).add(position[-1][2].partition(RUN)[2])
            if recorded.question:  # a question is repeated on each task around the one that asked it
                inside = position in askers or (position[:-1], position[-1][0]) in askers
                askers |= {(position[:-1], position[-1][0]) if position[-1][1] == "@task" else (), position[:-1]}
                recorded.question = None if inside and position[-1][1] != "@task" else recorded.question
            writes = self.writes(recorded)
            news = self._new_messages([value for _, value in writes])
            if position[-1][1] != "__start__":
                recorded.replies = [message for message in news if isinstance(message, AIMessage)]
                self._add_results([message for message in news if isinstance(message, ToolMessage)], writes, position)

    def _answers(self, rows: list[RecordedWrite]) -> list[Any]:
        """Returns a task's answers. Its own list can lack the last one, which then lies under the null task."""
        answers: list[Any] = []
        for row in rows:
            value = self.load(row)
            if row["task_id"] != NULL_TASK:
                answers += value
            elif not answers or answers[-1] != value:
                answers.append(value)
        return answers

    def _error(self, task: TaskRow) -> str:
        """Returns what a task raised. A task that was cancelled because another failed has no error of its own."""
        text = str(self.load(row)) if (row := task.get("error")) else ""
        return "" if text.startswith("CancelledError") else text

    def writes(self, task: RecordedTask) -> list[tuple[str, Any]]:
        return [(row["channel"], self.load(row)) for row in task.rows] + task.routing

    def replies_at(self, position: Position) -> list[AIMessage]:
        """Returns a task's model replies. If it handed over to its parent graph, they are in the task around it."""
        own, outer = self.tasks.get(position), self.tasks.get(position[:-1])
        return [] if own is None else own.replies if own.finished or outer is None else outer.replies

    def _new_messages(self, value: Any) -> list[BaseMessage]:
        news = []
        for message in messages_in(value):
            for call in getattr(message, "tool_calls", ()):
                self._calls[call["id"]] = call
            key = getattr(message, "tool_call_id", None) or message.id or digest(message)
            if key not in self._seen:
                news.append(message)
                self._seen -= {call["id"] for call in getattr(message, "tool_calls", ())}
            self._seen.add(key)
            self.ids.add(message.id)
        return news

    def _add_results(self, results: list[ToolMessage], writes: list[tuple[str, Any]], position: Position) -> None:
        update = {name: value for name, value in writes if not name.startswith(("branch:", "join:", "__"))}
        # With several results in one task, nothing tells which tool wrote the other keys.
        extra = {} if len(update) <= 1 else update if len(results) == 1 else None
        for message in results:
            if call := self._calls.get(message.tool_call_id):
                self.results.append(ToolResult(call["name"], digest(call["args"]), message, extra, position))
                self._by_call.setdefault(call["id"], []).append(self.results[-1])

    def result_of(self, call_id: str | None, position: Position) -> ToolResult | None:
        """Returns the result of the call with that id. Among several, it is the first from that position on."""
        results = self._by_call.get(call_id, [])
        steps = [level[0] for level in position]
        later = (r for r in results if [level[0] for level in r.position] >= steps[: len(r.position)])
        return next(later, results[-1] if results else None)

    def tool_result(self, call: Any, position: Position) -> ToolResult | None:
        """Returns the call's own result, or else an unused one of the same tool and arguments."""
        wanted, own = (call.name, digest(call.arguments)), self.result_of(call.id, position)
        candidates = [*([own] if own else []), *(result for result in self.results if not result.used)]
        return next((result for result in candidates if (result.name, result.arguments) == wanted), None)


def messages_in(value: Any) -> Iterator[BaseMessage]:
    if isinstance(value, BaseMessage):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from messages_in(part)
    elif type(value).__name__ == "Overwrite":
        yield from messages_in(value.value)


def messages_of(state: Any) -> Iterator[BaseMessage]:
    """Yields the messages in a task's input, which may be a pydantic model or a dataclass."""
    return messages_in(getattr(state, "__dict__", state))


def digest(value: Any) -> str:
    """Returns a digest that ignores message ids, provider metadata and the time in a system prompt."""
    return hashlib.sha256(json.dumps(essence(value)).encode()).hexdigest()[:32]


def essence(value: Any) -> Any:
    """Returns the parts of a value that count in its digest, as JSON."""
    if isinstance(value, BaseMessage):
        calls = [[call["name"], essence(call["args"])] for call in getattr(value, "tool_calls", ())]
        content = json.dumps(essence(value.content))
        # The agent's own prompt may hold the time of day. Anywhere else, a time is data.
        content = _CLOCK.sub("<time>", content) if value.type == "system" else content
        return [value.type, content, calls, getattr(value, "status", None)]
    if isinstance(value, Mapping):
        pairs = [[str(key), essence(part)] for key, part in value.items() if key not in COUNTDOWNS]
        return {"map": sorted(pairs, key=lambda pair: str(pair[0]))}
    if isinstance(value, list | tuple):
        return [essence(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, BaseModel):
        return essence(dict(value))
    if isinstance(value, Send):
        return essence([value.node, value.arg])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return essence({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if value is None or isinstance(value, str | int | float):
        return value
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
