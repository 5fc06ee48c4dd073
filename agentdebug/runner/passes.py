"""The two passes of a fork.

Checkpoints do not hold what a model was asked. The baseline replays the source unedited, answering by
position, to learn that. The experiment then gives a recorded answer only to an unchanged request.
"""

import dataclasses
import json
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Command

from . import containment
from .natives import revive
from .recording import Position, RecordedTask, Recording, digest
from .wire import Frame, Wire, packed


class Unanswered(BaseException):
    """No ordinary exception: retry middleware and tool error handling would turn it into a made-up answer."""

    settled = False  # an inner task has already decided not to copy


@dataclasses.dataclass
class Running:
    position: Position
    input: str  # a digest
    calls: list[Frame] = dataclasses.field(default_factory=list)
    requests: list[str] = dataclasses.field(default_factory=list)
    blocked: list[str] = dataclasses.field(default_factory=list)
    asks: list[Frame] = dataclasses.field(default_factory=list)

    @property
    def node(self) -> str:
        return self.position[-1][1] if self.position else ""


_running: ContextVar[Running] = ContextVar("running")


def current() -> Running:
    """Routers that run during an edit, and threads that drop their context, belong to no task."""
    return _running.get(None) or Running((), "")


class Pass:
    def __init__(self, recording: Recording, tool_nodes: set[str]) -> None:
        self.recording = recording
        self.asked_at: dict[str, Position] = {}  # by interrupt id
        self._tool_nodes = tool_nodes

    @contextmanager
    def entered(self, task: Any) -> Iterator[Running]:
        index = str(task.path[1]) if task.path[0] == "__pregel_push" and isinstance(task.path[1], int) else ""
        level = (task.config["metadata"]["langgraph_step"], task.name, index)
        running = Running((*current().position, level), digest([task.name, task.input]))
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
        task.writes.clear()
        task.writes.extend((row["channel"], self.recording.load(row)) for row in recorded.rows)

    def recorded_tool(self, name: str, arguments: Any, call_id: str | None) -> Any:
        result = self.recording.tool_result(name, arguments, call_id)
        if result is None:
            return None
        message = result.message.model_copy(update={"tool_call_id": call_id}, deep=True)
        if result.message.tool_call_id != call_id:
            message.id = None
        if not result.update or current().node not in self._tool_nodes:
            return message
        return Command(update={key: [message] if _holds(v, result.message) else v for key, v in result.update.items()})


def _holds(value: Any, message: ToolMessage) -> bool:
    return value is message or (isinstance(value, list) and len(value) == 1 and value[0] is message)


class Baseline(Pass):
    def __init__(self, recording: Recording, tool_nodes: set[str]) -> None:
        super().__init__(recording, tool_nodes)
        self.replies: dict[str, list[tuple[Position, AIMessage]]] = {}  # by request
        self.results: dict[str, RecordedTask] = {}  # by input
        self._done: set[Position] = set()

    @contextmanager
    def task(self, task: Any) -> Iterator[None]:
        """Each task ends with the source's own writes, so that the next one starts from the source's state."""
        with self.entered(task) as running:
            # A subgraph that one task calls twice repeats its positions. Only the first call is recorded.
            recorded = None if running.position in self._done else self.recording.tasks.get(running.position)
            try:
                yield
            except GraphBubbleUp:
                raise
            except (Exception, Unanswered):
                if not (recorded and recorded.finished):
                    raise
            else:
                # If the counts differ, some call's reply was never stored, and the rest may be misplaced.
                if recorded and len(running.requests) == len(recorded.replies):
                    for request, reply in zip(running.requests, recorded.replies, strict=True):
                        self.replies.setdefault(request, []).append((running.position, reply))
            if recorded and recorded.finished:
                self._done.add(running.position)
                self.results[running.input] = recorded
                self.copy_into(task, recorded)
            elif not _in_a_call(task):
                raise Unanswered  # the source went no further

    def model(self, model: Any, messages: list[Any], options: dict[str, Any]) -> AIMessage:
        running = current()
        recorded = self.recording.tasks.get(running.position)
        if recorded is None or len(running.requests) >= len(recorded.replies):
            raise Unanswered
        running.requests.append(_request(model, messages, options))
        return recorded.replies[len(running.requests) - 1].model_copy(deep=True)

    def tool(self, tool: Any, arguments: Any, call_id: str | None) -> Any:
        if (result := self.recorded_tool(tool.name, arguments, call_id)) is None:
            raise Unanswered
        return result


def _in_a_call(task: Any) -> bool:
    """A `@task` of the functional API, which has no position in the recording."""
    return bool(task.path[0] == "__pregel_push" and not isinstance(task.path[1], int))


class Experiment(Pass):
    def __init__(self, baseline: Baseline, tool_nodes: set[str], job: Frame, wire: Wire) -> None:
        super().__init__(baseline.recording, tool_nodes)
        self._baseline, self._job, self._wire = baseline, job, wire
        self.asks: dict[str, Frame] = {}
        for result in self.recording.tools.values():
            result.used = False

    @contextmanager
    def task(self, task: Any) -> Iterator[None]:
        with self.entered(task) as running:
            try:
                yield
            except GraphBubbleUp:
                raise
            except Unanswered as stop:
                if stop.settled or not self._copied(task, running):
                    stop.settled = True
                    self.asks.update({ask["key"]: ask for ask in running.asks})
                    raise
            except Exception:
                if not (running.blocked and self._copied(task, running)):
                    self._report(running, "ran", traceback=traceback.format_exc())
                    raise
            else:
                if not (running.blocked and self._copied(task, running)):
                    self._report(running, "ran")

    def _copied(self, task: Any, running: Running) -> bool:
        """A copy would undo what the operator's own answers changed, so those rule it out."""
        recorded = self._baseline.results.get(running.input)
        if recorded is None or any(call["answer"] != "recording" for call in running.calls):
            return False
        self.copy_into(task, recorded)
        self._report(running, "copied")
        return True

    def _report(self, running: Running, how: str, **more: str) -> None:
        if running.node != "__start__":
            path = [node for _, node, _ in running.position]
            step = {"node": running.node, "path": path, "step": running.position[0][0], "how": how}
            self._wire.send("step", step={**step, "calls": running.calls, "blocked": running.blocked, **more})

    def model(self, model: Any, messages: list[Any], options: dict[str, Any]) -> AIMessage:
        running = current()
        running.requests.append(_request(model, messages, options))
        key = digest(["model", running.position, len(running.requests)])
        name = _model_name(model)
        if key in self._job["answers"]:
            running.calls.append({"kind": "model", "name": name, "answer": "operator"})
            return _written_reply(self._job["answers"][key], options)
        if candidates := self._baseline.replies.get(running.requests[-1]):
            # Equal requests got different replies. Each is given once, at its own position if that matches.
            chosen = next((n for n, (position, _) in enumerate(candidates) if position == running.position), 0)
            running.calls.append({"kind": "model", "name": name, "answer": "recording"})
            return candidates.pop(chosen)[1].model_copy(deep=True)
        nearest = self.recording.tasks.get(running.position)
        hint = nearest.replies[0] if nearest and nearest.replies else None
        raise self._ask(running, "model", key, name, messages, hint)

    def tool(self, tool: Any, arguments: Any, call_id: str | None) -> Any:
        running = current()
        key = digest(["tool", tool.name, arguments])
        for answers, index in ((self._job["answers"], key), (self._job["fakes"], tool.name)):
            if index in answers:
                running.calls.append({"kind": "tool", "name": tool.name, "answer": "fake"})
                return _faked_result(tool.name, answers[index], call_id)
        if (result := self.recorded_tool(tool.name, arguments, call_id)) is not None:
            running.calls.append({"kind": "tool", "name": tool.name, "answer": "recording"})
            return result
        nearest = self.recording.tools.get(call_id or "")
        raise self._ask(running, "tool", key, tool.name, arguments, nearest and nearest.message)

    def _ask(self, running: Running, kind: str, key: str, name: str, request: Any, hint: Any) -> Unanswered:
        ask = {"kind": kind, "key": key, "node": running.node, "name": name}
        running.asks.append({**ask, "request": shown(request), "hint": shown(hint)})
        if not running.position:
            self.asks[key] = running.asks[-1]
        return Unanswered(f"No answer for {kind} {name}")


def shown(value: Any) -> Frame:
    """For the server to decode like any stored value."""
    serde = JsonPlusSerializer()
    try:
        return packed(serde.dumps_typed(value))
    except TypeError:
        return packed(serde.dumps_typed(repr(value)))


def _model_name(model: Any) -> str:
    return str(getattr(model, "model_name", None) or getattr(model, "model", None) or type(model).__name__)


def _request(model: Any, messages: list[Any], options: dict[str, Any]) -> str:
    return digest([type(model).__name__, _model_name(model), messages, options])


def _written_reply(answer: Any, options: dict[str, Any]) -> AIMessage:
    if not isinstance(answer, dict) or not answer.keys() & {"content", "tool_calls"}:
        answer = {"content": answer if isinstance(answer, str) else json.dumps(answer)}
    calls = [
        {"name": call["name"], "args": call.get("args", {}), "id": call.get("id") or f"call_{uuid.uuid4().hex[:16]}"}
        for call in answer.get("tool_calls", ())
    ]
    reply: AIMessage = revive({"$message": "ai", "content": answer.get("content", ""), "tool_calls": calls})
    # OpenAI's structured output reads this instead of the content.
    schema: Any = options.get("response_format")
    if hasattr(schema, "model_validate_json") and not calls:
        reply.additional_kwargs["parsed"] = schema.model_validate_json(reply.content)
    return reply


def _faked_result(name: str, fake: Any, call_id: str | None) -> Any:
    if isinstance(fake, dict) and "$raise" in fake:
        raise RuntimeError(fake["$raise"])
    if call_id is None:
        return revive(fake)
    return ToolMessage(fake if isinstance(fake, str) else json.dumps(fake), tool_call_id=call_id, name=name)
