"""The second pass of a fork: the one that the operator sees."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand

from ..wire import Frame, Wire, packed
from . import model_clients
from .baseline import Baseline, Pass, Running, Unanswered, current, in_a_call, model_name, output_of, request_digest
from .fakes import Fakes, model_reply, tool_result
from .memory_store import SandboxStore
from .nondeterminism import only_chance
from .recording import digest

ONE_STEP = "*"
_MACHINERY = (__name__.partition(".")[0], "langgraph", "langchain_core", "contextlib", "concurrent", "asyncio")


class Experiment(Pass):
    def __init__(self, baseline: Baseline, tool_nodes: set[str], job: Frame, wire: Wire, store: SandboxStore) -> None:
        super().__init__(baseline.recording, tool_nodes)
        self._baseline, self._job, self._wire, self._store = baseline, job, wire, store
        self._fakes = Fakes(job["fakes"], job["fakes_used"])
        self._steps_run: set[Any] = set()
        self.asks: dict[str, Frame] = {}
        self.paused = False
        self._last_error: Exception | None = None
        for result in self.recording.tools.values():
            result.used = False

    @contextmanager
    def task(self, task: Any) -> Iterator[None]:
        with self.entered(task) as running:
            try:
                self._pause_before(task, running)
                yield
            except GraphBubbleUp as bubble:
                if isinstance(bubble, ParentCommand):  # a hand-over, which ends the task
                    self._report(running, "ran")
                # A source of values alone has no answer to follow, but it has what came of it.
                recorded = self._baseline.results.get(running.input)
                untold = isinstance(bubble, GraphInterrupt) and self._job["follow"] and recorded and recorded.route
                if not (untold and self._copied(task, running)):
                    self._keep_memory(running)
                    raise
            except Unanswered as stop:
                if stop.settled or not self._copied(task, running):
                    stop.settled = True
                    self.asks.update({ask["key"]: ask for ask in running.asks})
                    raise
            except Exception as error:
                if not (running.blocked and self._copied(task, running)):
                    trace = "" if error is self._last_error else own_traceback(error)  # once, where it arose
                    self._last_error = error
                    self._report(running, "ran", error=type(error).__name__, trace=trace)
                    raise
            else:
                if not (running.blocked and self._copied(task, running)):
                    self._report(running, "ran", steadied=self._steadied(task, running))

    def _pause_before(self, task: Any, running: Running) -> None:
        """A fork that goes on from a pause runs at least the step that it was paused before."""
        until = self._job["until"]
        moved = bool(self._steps_run) and running.step not in self._steps_run
        reached = task.name == until and (moved or self._job["rows"] is None)
        if (reached or (until == ONE_STEP and moved)) and task.name != "__start__" and not in_a_call(task):
            self.paused = True
            stop = Unanswered("Paused")
            stop.settled = True
            raise stop

    def _copied(self, task: Any, running: Running) -> bool:
        """A copy would undo what the operator's own answers changed, so those rule it out."""
        recorded = self._baseline.results.get(running.input)
        if recorded is None or any(call["answer"] != "recording" for call in running.calls):
            return False
        self.copy_into(task, recorded)
        self._report(running, "copied")
        return True

    def _steadied(self, task: Any, running: Running) -> bool:
        """A fresh id or time would make every later request a new one, so the recorded one is kept."""
        recorded, first = self._baseline.results.get(running.input), self._baseline.outputs.get(running.input)
        if recorded is None or first is None or any(call["answer"] != "recording" for call in running.calls):
            return False
        was, second = output_of(self.recording.writes(recorded)), output_of(task.writes)
        if was == second or not only_chance(was, first, second):
            return False
        self.copy_into(task, recorded)
        return True

    def _keep_memory(self, running: Running) -> None:
        """Not for a task that stops to ask us: it runs again, and must then find the Store as it did now."""
        if running.remembered:
            rows = self._store.rows(running.remembered)
            running.remembered.clear()
            self._wire.send("memory", rows=rows, step=running.position[0][0], node=running.node)

    def _report(self, running: Running, how: str, error: str = "", trace: str = "", steadied: bool = False) -> None:
        if running.node == "__start__":
            return
        self._keep_memory(running)
        self._steps_run.add(running.step)
        step = {"node": running.node, "path": running.path, "step": running.position[0][0]}
        step |= {"how": how, "calls": running.calls, "blocked": running.blocked, "error": error, "steadied": steadied}
        detail = {"requests": running.sent, "traceback": trace, "output": "".join(running.printed)}
        self._wire.send("step", step=step, detail=shown(detail) if any(detail.values()) else None)

    def model(self, model: Any, messages: list[Any], options: dict[str, Any]) -> AIMessage:
        running, name = current(), model_name(model)
        key = _next_key(running, request_digest(model, messages, options), _exact(model, messages, options))
        if key in self._job["answers"]:
            running.note("model", name, "live" if key in self._job["live_keys"] else "operator")
            return model_reply(self._job["answers"][key], options)
        if self._job["live"] != "always" and (candidates := self._baseline.replies.get(running.requests[-1])):
            # Equal requests got different replies. Each is given once, at its own position if that matches.
            chosen = next((n for n, (position, _) in enumerate(candidates) if position == running.position), 0)
            running.note("model", name, "recording")
            return candidates.pop(chosen)[1].model_copy(deep=True)
        nearest = self.recording.tasks.get(running.position)
        ask = _ask(running, "model", key, name, messages, nearest.replies[0] if nearest and nearest.replies else None)
        if not self._job["live"]:
            raise self._stop(running, ask)
        running.going_live = ask
        try:
            reply: AIMessage = model._generate(messages, **options).generations[0].message
        finally:
            running.going_live = None
        calls = [{part: call[part] for part in ("name", "args", "id")} for call in reply.tool_calls]
        self._wire.send("reply", key=key, reply={"content": reply.content, "tool_calls": calls})
        running.note("model", name, "live")
        return reply

    def provider(self, request: Frame) -> Frame:
        running, body = current(), request["body"]
        if running.going_live:
            return self._relayed(running, request, running.going_live)
        name, key = str(body["model"]), _next_key(running, digest(body), body)
        if key in self._job["answers"]:
            live = key in self._job["live_keys"]
            running.note("model", name, "live" if live else "operator")
            return self._job["answers"][key] if live else model_clients.written_response(request, self._job["answers"][key])
        ask = _ask(running, "model", key, name, body.get("messages") or body.get("input"), None)
        if not self._job["live"]:
            raise self._stop(running, ask)
        response = self._relayed(running, request, ask)
        if response["status"] == 200:
            self._wire.send("reply", key=key, reply=response)
            running.note("model", name, "live")
        return response

    def _relayed(self, running: Running, request: Frame, ask: Frame) -> Frame:
        """The worker makes the call, with a key that this process never has."""
        reply = self._wire.send("live", **request)
        if "refusal" in reply:
            running.note("model", ask["name"], "refused")  # so that the node is not copied instead
            raise self._stop(running, {**ask, "why": reply["refusal"]})
        running.sent[-1] = reply["sent"]
        response: Frame = reply["response"]
        return response

    def tool(self, tool: Any, arguments: Any, call_id: str | None) -> Any:
        running = current()
        key = digest(["tool", tool.name, arguments])
        given = ("", self._job["answers"][key]) if key in self._job["answers"] else None
        if fake := given or self._fakes.take(tool.name, arguments):
            running.note("tool", tool.name, "fake", rule=fake[0])
            return tool_result(tool.name, fake[1], call_id)
        if (result := self.recorded_tool(tool.name, arguments, call_id)) is not None:
            running.note("tool", tool.name, "recording")
            return result
        nearest = self.recording.tools.get(call_id or "")
        raise self._stop(running, _ask(running, "tool", key, tool.name, arguments, nearest and nearest.message))

    def _stop(self, running: Running, ask: Frame) -> Unanswered:
        running.asks.append(ask)
        if not running.position:
            self.asks[ask["key"]] = ask
        return Unanswered(f"No answer for {ask['kind']} {ask['name']}")


def own_traceback(error: BaseException) -> str:
    """From the first frame that is neither ours nor LangGraph's."""
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _MACHINERY:
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__))


def _next_key(running: Running, request: str, exact: Any) -> str:
    running.requests.append(request)
    running.sent.append(exact)
    return digest(["model", running.position, len(running.requests)])


def _ask(running: Running, kind: str, key: str, name: str, request: Any, hint: Any) -> Frame:
    content = {"request": request, "hint": hint, "exact": running.sent[-1] if kind == "model" else None}
    return {"kind": kind, "key": key, "node": running.node, "name": name, "content": shown(content)}


def _exact(model: Any, messages: list[Any], options: dict[str, Any]) -> Any:
    """The body that the provider would get, where the model's class can say."""
    with suppress(Exception):
        return json.loads(json.dumps(model._get_request_payload(messages, **options), default=_spelt_out))
    given = json.loads(json.dumps({name: value for name, value in options.items() if value}, default=_spelt_out))
    return {"model": model_name(model), "messages": messages, **given}


def _spelt_out(value: Any) -> Any:
    return value.model_json_schema() if hasattr(value, "model_json_schema") else repr(value)


def shown(parts: Frame) -> Frame:
    """For the server to decode like any stored value."""

    def storable(value: Any) -> Any:
        try:
            serde.dumps_typed(value)
        except TypeError:
            return ascii(value)
        return value

    serde = JsonPlusSerializer()
    return packed(serde.dumps_typed({name: storable(value) for name, value in parts.items()}))
