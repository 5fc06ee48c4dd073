"""Runs an agent once in a crash drill. Each effect is a message to the worker, which counts it and may kill us."""

import asyncio
import sys
import uuid
from collections.abc import Callable
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from ..common import model_clients
from ..common.ledgers import guards
from ..common.tracebacks import own_traceback
from ..errors import Refusal
from ..graphs.loader import Agent
from ..graphs.objects import revive
from ..graphs.saver import RowSaver
from ..graphs.structure import node_bodies, tools_of
from ..protocol import received
from ..protocol.messages import ModelRequest, ModelResponse
from ..protocol.results import DrillResult
from ..replay.answers.fakes import tool_result
from ..wire import Wire

_MAX_QUESTIONS = 50


def drill(job: received.Drill, wire: Wire) -> DrillResult:
    """Runs the agent until it ends, and gives the job's one answer to every question."""
    model_clients.install(lambda request: _model(wire, request))
    agent = Agent(job)
    effects = _Effects(job, wire)
    effects.stand_in_for_operations()
    effects.stand_in_for_tools()
    saver = RowSaver(job, job["rows"], agent.serde, lambda rows: wire.send({"type": "rows", "rows": rows}))
    graph, config = agent.on(saver, store=InMemoryStore()), agent.config(job["thread_id"])
    config["recursion_limit"] = job["max_steps"]
    value = None if saver.checkpoints else revive(job["input"])
    for _ in range(_MAX_QUESTIONS):
        try:
            agent.invoke(graph, value, config, job["durability"])
        except Refusal:
            raise
        except BaseException as error:
            held = type(error).__name__ in ("Held", "LedgerUnavailable")
            reason = f"{type(error).__name__}: {error}"
            return {"outcome": "held" if held else "failed", "error": reason, "traceback": own_traceback(error)}
        state = graph.get_state(config)
        if not state.next and not state.interrupts:
            return {"outcome": "finished", "tools": [name for _, body in node_bodies(graph) for name in tools_of(body)]}
        answers = {question.id: revive(job["answer"]) for question in state.interrupts}
        value = Command(resume=answers) if answers else None
    return {"outcome": "failed", "error": f"The agent was still asking after {_MAX_QUESTIONS} answers."}


def _model(wire: Wire, request: ModelRequest) -> ModelResponse:
    reply = wire.send({"type": "live", **request})
    if "refusal" in reply:
        raise Refusal(reply["refusal"])
    return reply["response"]


class _Effects:
    """Replaces the agent's operations and named tools with messages to the worker."""

    def __init__(self, job: received.Drill, wire: Wire) -> None:
        self._fakes, self._named, self._wire = job["fakes"], job["effects"], wire

    def _happen(self, name: str, key: str | None, returns: Any) -> Any:
        self._wire.send({"type": "effect", "name": name, "key": key})
        return self._result(name, returns)

    def _result(self, name: str, returns: Any) -> Any:
        receipt = f"drill-{uuid.uuid4().hex[:8]}"
        defaults = {"str": receipt, "int": 1, "bool": True}
        default = defaults.get(
            getattr(returns, "__name__", str(returns)), {"id": receipt, "receipt": receipt, "status": "ok"}
        )
        return self._fakes.get(name, default)

    def stand_in_for_operations(self) -> None:
        if (sdk := sys.modules.get("agentdebug.sdk.guards")) is None:
            return
        record = sdk.Guard.record

        def sender(guard: Any, ticket: Any, send: Callable[[str], Any]) -> Callable[[str], Any]:
            if guard.wraps_a_tool:
                return send
            return lambda id_: revive(self._happen(guard.tool, id_, guard.returns))

        def recorded(guard: Any, ticket: Any, **outcome: Any) -> None:
            record(guard, ticket, **outcome)
            self._wire.send({"type": "recorded"})

        sdk.Guard.sender, sdk.Guard.record = sender, recorded
        for guard in guards().values():
            guard.lookup = guard.lookup and self._lookup(guard)
        idempotent = [name for name, guard in guards().items() if guard.idempotent]
        self._wire.send({"type": "operations", "idempotent": idempotent})

    def _lookup(self, guard: Any) -> Any:
        def look_up(operation_id: str) -> Any:
            happened = self._wire.send({"type": "lookup", "key": operation_id})
            return self._result(guard.tool, guard.returns) if happened else None

        return look_up

    def stand_in_for_tools(self) -> None:
        run, arun = BaseTool.run, BaseTool.arun

        def is_effect(tool: Any) -> bool:
            guard = guards().get(tool.name)
            return bool(guard.wraps_a_tool if guard else tool.name in self._named)

        def stand_in(tool: Any, call_id: str | None) -> Any:
            key = sys.modules["agentdebug.sdk"].current_operation_id() if tool.name in guards() else None
            result = tool_result(tool.name, self._happen(tool.name, key, str), call_id)
            if key is None:
                self._wire.send({"type": "recorded"})
            return result

        def sync(tool: Any, *arguments: Any, **options: Any) -> Any:
            return stand_in(tool, options.get("tool_call_id")) if is_effect(tool) else run(tool, *arguments, **options)

        async def asynchronous(tool: Any, *arguments: Any, **options: Any) -> Any:
            if is_effect(tool):
                return await asyncio.to_thread(stand_in, tool, options.get("tool_call_id"))
            return await arun(tool, *arguments, **options)

        BaseTool.run, BaseTool.arun = sync, asynchronous  # type: ignore[method-assign,assignment]
