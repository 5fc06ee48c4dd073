"""The two passes of a fork.

Checkpoints do not hold what a model was asked. The baseline replays the source unedited, answering by
position, to learn that. The experiment then gives a recorded answer only to an unchanged request.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Command

from ..graphs import from_values
from ..sandbox import containment
from ..wire import Frame
from .recording import Position, RecordedTask, Recording, ToolResult, digest, essence, messages_in


class Unanswered(BaseException):
    """No ordinary exception: retry middleware and tool error handling would turn it into a made-up answer."""

    settled = False  # an inner task has already decided not to copy


@dataclasses.dataclass
class Running:
    position: Position
    path: tuple[str, ...]  # its name, after those of the tasks around it
    input: str  # a digest
    calls: list[Frame] = dataclasses.field(default_factory=list)
    requests: list[str] = dataclasses.field(default_factory=list)
    blocked: list[str] = dataclasses.field(default_factory=list)
    asks: list[Frame] = dataclasses.field(default_factory=list)
    sent: list[Any] = dataclasses.field(default_factory=list)  # each request, as the model would get it
    printed: list[str] = dataclasses.field(default_factory=list)
    remembered: list[Any] = dataclasses.field(default_factory=list)  # where it wrote in the Store
    going_live: "Frame | None" = None  # what to ask, should the live call be refused

    def note(self, kind: str, name: str, answer: str, **more: str) -> None:
        self.calls.append({"kind": kind, "name": name, "answer": answer, **more})

    @property
    def step(self) -> Any:
        """The same for tasks that run side by side."""
        return self.position[:-1], self.position[-1][0]

    @property
    def node(self) -> str:
        return self.path[-1] if self.path else ""


_running: ContextVar[Running] = ContextVar("running")


def current() -> Running:
    """Routers that run during an edit, and threads that drop their context, belong to no task."""
    return _running.get(None) or Running((), (), "")


class Pass:
    def __init__(self, recording: Recording, tool_nodes: set[str]) -> None:
        self.recording = recording
        self.asked_at: dict[str, Position] = {}  # by interrupt id
        self._tool_nodes = tool_nodes

    @contextmanager
    def entered(self, task: Any) -> Iterator[Running]:
        index = str(task.path[1]) if task.path[0] == "__pregel_push" and isinstance(task.path[1], int) else ""
        outer, step = current(), task.config["metadata"]["langgraph_step"]
        if in_a_call(task):  # its rows have no name, and lie beside those of its caller
            position = (*outer.position[:-1], (step, "@task", _path_text(task.path)))
        else:
            position = (*outer.position, (step, task.name, index))
        path = (*outer.path, task.name)
        running = Running(position, path, digest([path, task.input]))
        tokens = _running.set(running), containment.blocked.set(running.blocked)
        try:
            yield running
        except GraphInterrupt as stop:
            for question in stop.args[0]:
                self.asked_at.setdefault(question.id, running.position)
            raise
        finally:
            _running.reset(tokens[0])
            containment.blocked.reset(tokens[1])

    def copy_into(self, task: Any, recorded: RecordedTask) -> None:
        if recorded.route and not recorded.routed:
            recorded.routing = from_values.routing(task, self.recording.writes(recorded), recorded.route)
            recorded.routed = True
        task.writes.clear()
        task.writes.extend(self.recording.writes(recorded))

    def recorded_tool(self, name: str, arguments: Any, call_id: str | None) -> Any:
        result = self.recording.tool_result(name, arguments, call_id)
        if result is None:
            return None
        message = result.message.model_copy(update={"tool_call_id": call_id}, deep=True)
        if result.message.tool_call_id != call_id:
            message.id = None
        if current().node in self._tool_nodes and len(result.position) == len(current().position) - 1:
            return self._hand_over(result, message)
        if not result.update or current().node not in self._tool_nodes:
            return message
        return Command(update={key: [message] if _holds(v, result.message) else v for key, v in result.update.items()})

    def _hand_over(self, result: ToolResult, message: ToolMessage) -> Any:
        """The result was written by the task around this one, so the tool had sent it to the parent graph."""
        writes = self.recording.writes(self.recording.tasks[result.position])
        update = {key: value for key, value in writes if not key.startswith(("branch:", "join:", "__"))}
        goto = [key.removeprefix("branch:to:") for key, _ in writes if key.startswith("branch:to:")]
        for key, value in update.items():
            if any(getattr(item, "tool_call_id", None) == result.message.tool_call_id for item in messages_in(value)):
                history = (
                    []
                    if len(list(messages_in(value))) == 1
                    else get_config()["configurable"]["__pregel_read"](key, False)
                )
                update[key] = [*history, message]
        return Command(graph=Command.PARENT, goto=goto, update=update)


def _holds(value: Any, message: ToolMessage) -> bool:
    return value is message or (isinstance(value, list) and len(value) == 1 and value[0] is message)


class Baseline(Pass):
    def __init__(self, recording: Recording, tool_nodes: set[str]) -> None:
        super().__init__(recording, tool_nodes)
        self.replies: dict[str, list[tuple[Position, AIMessage]]] = {}  # by request
        self.results: dict[str, RecordedTask] = {}  # by input
        self.outputs: dict[str, Any] = {}  # what today's code gave, by input
        self._done: set[Position] = set()

    @contextmanager
    def task(self, task: Any) -> Iterator[None]:
        """Each task ends with the source's own writes, so that the next one starts from the source's state."""
        with self.entered(task) as running:
            # A subgraph that one task calls twice repeats its positions. Only the first call is recorded.
            recorded = None if running.position in self._done else self.recording.tasks.get(running.position)
            try:
                yield
            except GraphBubbleUp as bubble:
                if isinstance(bubble, ParentCommand):
                    self._learn(running, recorded)
                # A source of values alone has no answers, but it has what came of them.
                if not (isinstance(bubble, GraphInterrupt) and recorded and recorded.route):
                    raise
            except (Exception, Unanswered):
                if not (recorded and recorded.finished):
                    raise
            else:
                self._learn(running, recorded)
                self.outputs[running.input] = output_of(task.writes)
            if recorded and recorded.finished:
                self._done.add(running.position)
                self.results[running.input] = recorded
                self.copy_into(task, recorded)
            elif not in_a_call(task):
                raise Unanswered  # the source went no further

    def _learn(self, running: Running, recorded: RecordedTask | None) -> None:
        # If the counts differ, some call's reply was never stored, and the rest may be misplaced.
        replies = self.recording.replies_at(running.position)
        if recorded and len(running.requests) == len(replies):
            for request, reply in zip(running.requests, replies, strict=True):
                self.replies.setdefault(request, []).append((running.position, reply))

    def provider(self, request: Frame) -> Frame:
        raise Unanswered

    def model(self, model: Any, messages: list[Any], options: dict[str, Any]) -> AIMessage:
        running = current()
        replies = self.recording.replies_at(running.position)
        if len(running.requests) >= len(replies):
            raise Unanswered
        running.requests.append(request_digest(model, messages, options))
        return replies[len(running.requests) - 1].model_copy(deep=True)

    def tool(self, tool: Any, arguments: Any, call_id: str | None) -> Any:
        if (result := self.recorded_tool(tool.name, arguments, call_id)) is None:
            raise Unanswered
        return result


def in_a_call(task: Any) -> bool:
    """A `@task` of the functional API."""
    return bool(task.path[0] == "__pregel_push" and not isinstance(task.path[1], int))


def _path_text(path: Any) -> str:
    """As the savers store it."""
    if isinstance(path, tuple | list):
        return "~" + ", ".join(map(_path_text, path))
    return f"{path:010d}" if isinstance(path, int) else str(path)


def output_of(writes: Iterable[tuple[str, Any]]) -> Any:
    return essence([write for write in writes if write[0] not in ("__resume__", "__no_writes__")])


def model_name(model: Any) -> str:
    return str(getattr(model, "model_name", None) or getattr(model, "model", None) or type(model).__name__)


def request_digest(model: Any, messages: list[Any], options: dict[str, Any]) -> str:
    return digest([type(model).__name__, model_name(model), messages, options])
