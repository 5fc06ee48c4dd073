"""Routes every task, model call and tool call of this process through the current pass."""

import functools
import sys
from contextlib import AbstractContextManager
from typing import Any, Protocol

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import BaseTool
from langgraph.pregel import _runner

from ..wire import Frame, Refusal
from . import model_clients
from .baseline import current

_PRINTS_KEPT, _PRINTED_CHARACTERS = 200, 2_000


class Answerer(Protocol):
    def task(self, task: Any) -> AbstractContextManager[None]: ...

    def model(self, model: Any, messages: list[Any], options: dict[str, Any]) -> AIMessage: ...

    def tool(self, tool: Any, arguments: Any, call_id: str | None) -> Any: ...
    def provider(self, request: Frame) -> Frame: ...


class Interceptor:
    answerer: Answerer

    def install(self) -> None:
        """These names are private. If one has gone, a call could reach the real thing, so refuse."""
        run_task, arun_task = _original(_runner, "run_with_retry"), _original(_runner, "arun_with_retry")

        def task(task: Any, *arguments: Any, **options: Any) -> Any:
            result = None
            with self.answerer.task(task):
                result = run_task(task, *arguments, **options)
            return dict(task.writes).get("__return__", result)  # a `@task` that was copied returns the copy

        async def atask(task: Any, *arguments: Any, **options: Any) -> Any:
            result = None
            with self.answerer.task(task):
                result = await arun_task(task, *arguments, **options)
            return dict(task.writes).get("__return__", result)

        def model(model: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Any:
            reply = self.answerer.model(model, messages, {"stop": stop, **options})
            return ChatResult(generations=[ChatGeneration(message=reply)])

        def tool(tool: Any, tool_input: Any, *_: Any, tool_call_id: str | None = None, **__: Any) -> Any:
            return self.answerer.tool(tool, _without_injected(tool, tool_input), tool_call_id)

        async def amodel(*arguments: Any, **options: Any) -> Any:
            return model(*arguments, **options)

        async def atool(*arguments: Any, **options: Any) -> Any:
            return tool(*arguments, **options)

        for owner, name, replacement in (
            (_runner, "run_with_retry", task),
            (_runner, "arun_with_retry", atask),
            (BaseChatModel, "_generate_with_cache", model),
            (BaseChatModel, "_agenerate_with_cache", amodel),
            (BaseChatModel, "_should_stream", lambda *_, **__: False),
            (BaseTool, "run", tool),
            (BaseTool, "arun", atool),
        ):
            _original(owner, name)
            setattr(owner, name, replacement)
        model_clients.install(lambda request: self.answerer.provider(request))
        sys.stdout, sys.stderr = _Tee(sys.stdout), _Tee(sys.stderr)


@functools.cache
def interceptor() -> Interceptor:
    made = Interceptor()
    made.install()
    return made


class _Tee:
    """Keeps what a task prints for its step."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        printed = current().printed
        printed.append(text[-_PRINTED_CHARACTERS:])
        del printed[:-_PRINTS_KEPT]
        return int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _original(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise Refusal(f"This LangChain or LangGraph has no {owner.__name__}.{name}, so calls cannot be intercepted.")
    return getattr(owner, name)


def _without_injected(tool: Any, arguments: Any) -> Any:
    """The arguments that the model chose, without the state, store and runtime that LangGraph adds."""
    if not isinstance(arguments, dict):
        return arguments
    offered = getattr(tool.tool_call_schema, "model_fields", None)
    declared = getattr(tool.args_schema, "model_fields", None)
    injected = set(declared) - set(offered) if offered is not None and declared is not None else set()
    injected |= set(getattr(tool, "_injected_args_keys", ()))
    return {name: value for name, value in arguments.items() if name not in injected}
