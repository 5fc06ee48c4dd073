"""Guards named tools of a `create_agent`. It needs LangChain, so only `Ledger.middleware` imports it."""

import dataclasses
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from . import names
from .guards import Guard
from .values import as_json


class _ToolFailed(Exception):
    """Carries a tool's error message through the guard, so that the ledger records the call as having raised."""


class LedgerMiddleware(AgentMiddleware):
    """Sends the calls of the guarded tools through the ledger. `Ledger.middleware` makes one."""

    def __init__(self, guards: dict[str, Guard], ledger: str) -> None:
        self._guards, self._ledger = guards, ledger

    @property
    def name(self) -> str:
        return f"Ledger[{','.join(self._guards)}]"

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        if (guard := self._guard_for(request)) is None:
            return handler(request)
        try:
            return _addressed(guard.run(request.tool_call["args"], lambda _: _sound(handler(request))), request)
        except _ToolFailed as failure:
            return failure.args[0]

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        async def send(_: str) -> Any:
            return _sound(await handler(request))

        if (guard := self._guard_for(request)) is None:
            return await handler(request)
        try:
            return _addressed(await guard.arun(request.tool_call["args"], send), request)
        except _ToolFailed as failure:
            return failure.args[0]

    def _guard_for(self, request: Any) -> "Guard | None":
        """Returns the guard for a tool call, or None if the call needs none.

        A call that does not fit the tool's schema needs none, because it never reaches the tool.
        """
        guard = self._guards.get(request.tool_call["name"]) if request.tool else None
        if guard:
            own = getattr(request.tool, "func", None) or getattr(request.tool, "coroutine", None) or type(request.tool)
            names.claim(self._ledger, guard.tool, own)
        if guard and hasattr(schema := request.tool.tool_call_schema, "model_validate"):
            try:
                schema.model_validate(request.tool_call["args"])
            except ValueError:
                return None
        return guard


def _sound(result: Any) -> Any:
    """Returns a tool's result, or raises `_ToolFailed` if that result is an error message."""
    if isinstance(result, ToolMessage) and result.status == "error":
        raise _ToolFailed(result)
    return result


def _addressed(result: Any, request: Any) -> Any:
    """Returns the result as an answer to this tool call. A stored result still has the id of the first call."""
    call = request.tool_call
    if isinstance(result, ToolMessage):
        return (
            result
            if result.tool_call_id == call["id"]
            else result.model_copy(update={"tool_call_id": call["id"], "id": None})
        )
    if not isinstance(result, Command):  # a person or a lookup gave it
        return ToolMessage(
            result if isinstance(result, str) else as_json(result), tool_call_id=call["id"], name=call["name"]
        )
    messages = result.update.get("messages") if isinstance(result.update, dict) else None
    if isinstance(messages, list) and messages and isinstance(messages[-1], ToolMessage) and result.update:
        return dataclasses.replace(
            result, update={**result.update, "messages": [*messages[:-1], _addressed(messages[-1], request)]}
        )
    return result
