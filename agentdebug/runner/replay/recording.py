"""What the source thread's writes remember of its model and tool calls."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.types import Send
from pydantic import BaseModel

from ..graphs.from_values import WENT_TO, triggers_of
from ..wire import Frame

Position = tuple[tuple[int, str, str], ...]
"""Step, node and Send index at each level of nesting. Task ids change in a replay; this does not."""

_CLOCK = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?")
_COUNTDOWNS = ("remaining_steps", "is_last_step")


@dataclasses.dataclass
class RecordedTask:
    rows: list[Frame]
    finished: bool
    answers: list[Frame]
    replies: list[AIMessage] = dataclasses.field(default_factory=list)
    route: "Frame | None" = None  # where it went, from a source that keeps no routing writes
    routing: list[tuple[str, Any]] = dataclasses.field(default_factory=list)  # a guess at those, until `routed`
    routed: bool = False


@dataclasses.dataclass
class ToolResult:
    name: str
    arguments: str  # a digest
    message: ToolMessage
    update: dict[str, Any]  # what its task wrote beside the message
    position: Position  # of that task
    used: bool = False


class Recording:
    def __init__(self, tasks: list[Frame], start_values: list[Any], load: Callable[[Frame], Any]) -> None:
        """`tasks` come in the order they ended, so a message is credited to the innermost that wrote it."""
        self.load = load
        self.tasks: dict[Position, RecordedTask] = {}
        self.tools: dict[str, ToolResult] = {}
        self._calls: dict[str, Any] = {}
        self._seen: set[str] = set()
        self._news(start_values)
        for task in tasks:
            rows = [row for row in task["writes"] if row["channel"] != WENT_TO]
            recorded = RecordedTask(rows, task["finished"], task["answers"])
            recorded.route = next((load(row) for row in task["writes"] if row["channel"] == WENT_TO), None)
            recorded.routing = triggers_of(recorded.route)
            position: Position = tuple(tuple(level) for level in task["position"])
            self.tasks[position] = recorded
            writes = self.writes(recorded)
            news = self._news([value for _, value in writes])
            if position[-1][1] != "__start__":
                recorded.replies = [message for message in news if isinstance(message, AIMessage)]
                self._add_results([message for message in news if isinstance(message, ToolMessage)], writes, position)

    def writes(self, task: RecordedTask) -> list[tuple[str, Any]]:
        return [(row["channel"], self.load(row)) for row in task.rows] + task.routing

    def replies_at(self, position: Position) -> list[AIMessage]:
        """A task that hands over to the parent graph leaves no writes. Its reply is in those of the task around it."""
        own, outer = self.tasks.get(position), self.tasks.get(position[:-1])
        return [] if own is None else own.replies if own.finished or outer is None else outer.replies

    def _news(self, value: Any) -> list[BaseMessage]:
        news = []
        for message in messages_in(value):
            for call in getattr(message, "tool_calls", ()):
                self._calls[call["id"]] = call
            key = getattr(message, "tool_call_id", None) or message.id or digest(message)
            if key not in self._seen:
                news.append(message)
            self._seen.add(key)
        return news

    def _add_results(self, results: list[ToolMessage], writes: list[tuple[str, Any]], position: Position) -> None:
        update = {name: value for name, value in writes if not name.startswith(("branch:", "join:", "__"))}
        # With several results in one task, nothing tells which tool wrote the other keys.
        if len(results) > 1 and len(update) > 1:
            return
        for message in results:
            if call := self._calls.get(message.tool_call_id):
                extra = update if len(update) > 1 else {}
                self.tools[call["id"]] = ToolResult(call["name"], digest(call["args"]), message, extra, position)

    def tool_result(self, name: str, arguments: Any, call_id: str | None) -> ToolResult | None:
        wanted = name, digest(arguments)
        own = self.tools.get(call_id or "")
        candidates = [*([own] if own else []), *(result for result in self.tools.values() if not result.used)]
        for result in candidates if call_id else ():
            if (result.name, result.arguments) == wanted:
                result.used = True
                return result
        return None


def messages_in(value: Any) -> Iterator[BaseMessage]:
    if isinstance(value, BaseMessage):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from messages_in(part)
    elif type(value).__name__ == "Overwrite":
        yield from messages_in(value.value)


def digest(value: Any) -> str:
    """Equal for inputs that mean the same: message ids, provider metadata and prompt clocks are left out."""
    return hashlib.sha256(json.dumps(essence(value)).encode()).hexdigest()[:32]


def essence(value: Any) -> Any:
    if isinstance(value, BaseMessage):
        calls = [[call["name"], essence(call["args"])] for call in getattr(value, "tool_calls", ())]
        content = json.dumps(essence(value.content))
        # The agent's own prompt may hold the time of day. Anywhere else, a time is data.
        content = _CLOCK.sub("<time>", content) if value.type == "system" else content
        return [value.type, content, calls, getattr(value, "status", None)]
    if isinstance(value, Mapping):
        pairs = [[str(key), essence(part)] for key, part in value.items() if key not in _COUNTDOWNS]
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
