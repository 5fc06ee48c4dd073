"""Routes every task, model call and tool call of this process through the current pass."""

import asyncio
import functools
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.tools import BaseTool
from langgraph.pregel import _runner

from ..common import model_clients
from ..errors import Refusal, StartOver
from ..protocol.messages import ModelRequest, ModelResponse
from ..sandbox import scopes
from .answers import live
from .answers.calls import ModelCall, ToolCall
from .attempts import Attempt, Plan, Unanswered

_PRINTS_KEPT, _PRINTED_CHARACTERS = 200, 2_000
_SIBLING_SECONDS = 10


class Interceptor:
    answerer: Any = None
    """The pass that is running. There is none while the project is imported."""

    def __init__(self) -> None:
        self._under_way: Counter[Any] = Counter()  # async tasks, by the step that they run side by side in

    def install(self) -> None:
        """Patches LangChain and LangGraph. It refuses if a private name has gone, as a real call could get out."""
        self._patch_tasks()
        self._patch_models()
        self._patch_tools()
        _finish_parallel_calls()
        model_clients.install(self._http)
        sys.stdout, sys.stderr = _Tee(sys.stdout), _Tee(sys.stderr)

    def _attempt(self) -> Attempt:
        attempt: Attempt | None = scopes.attempt() or (self.answerer and self.answerer.outside)
        if attempt is None or ((scope := scopes.active()) and scope.attempt is None):
            raise RuntimeError(
                "The sandbox has no answer for a model or tool that is called at import."
                " Have the project skip that call when AGENTDEBUG_SANDBOX is set."
            )
        return attempt

    @contextmanager
    def _own_work(self, *faults: type[BaseException]) -> Iterator[None]:
        """Makes an error of the runner's end the job. Otherwise that error would become the agent's result."""
        try:
            yield
        except faults as error:
            self.answerer.fault = self.answerer.fault or error
            raise self._attempt().stop("") from None

    def _patch_tasks(self) -> None:
        run_task, arun_task = _original(_runner, "run_with_retry"), _original(_runner, "arun_with_retry")

        def task(task: Any, *arguments: Any, **options: Any) -> Any:
            if not (self.answerer and self.answerer.owns(task)):
                return run_task(task, *arguments, **options)
            with self._own_work(Exception, StartOver):
                for attempt in (plan := Plan(self.answerer.task(task))):
                    with attempt.running():
                        attempt.result = run_task(attempt.task, *arguments, **options)
            return _result(plan.value)

        async def atask(task: Any, *arguments: Any, **options: Any) -> Any:
            if not (self.answerer and self.answerer.owns(task)):
                return await arun_task(task, *arguments, **options)
            step = scopes.attempt()
            self._under_way[step] += 1
            try:
                with self._own_work(Exception, StartOver):
                    for attempt in (plan := Plan(self.answerer.task(task))):
                        with attempt.running():
                            attempt.result = await arun_task(attempt.task, *arguments, **options)
            finally:
                self._under_way[step] -= 1
            # An error cancels the tasks beside it, and their calls would go unseen.
            deadline = time.monotonic() + _SIBLING_SECONDS
            while plan.value.error and (await asyncio.sleep(0.002, True)) and time.monotonic() < deadline:
                if not self._under_way[step]:
                    break
            self._under_way += Counter()
            return _result(plan.value)

        _runner.run_with_retry, _runner.arun_with_retry = task, atask  # type: ignore[attr-defined]

    def _patch_models(self) -> None:
        should_stream, agenerate = _original(BaseChatModel, "_should_stream"), BaseChatModel.agenerate

        def generate(model: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Any:
            attempt = self._attempt()
            with self._own_work(Exception):
                call = ModelCall.of_chat(attempt, model, messages, {"stop": stop, **options})
            with attempt.lock, self._own_work(Refusal):
                return ChatResult(generations=[ChatGeneration(message=attempt.answerer.model(attempt, call))])

        async def generate_async(*arguments: Any, **options: Any) -> Any:
            return generate(*arguments, **options)

        async def gathered(*arguments: Any, **options: Any) -> Any:
            """Raises our own stops again. LangChain takes whatever is not an `Exception` for a result, and fails."""
            try:
                return await agenerate(*arguments, **options)
            except AttributeError as error:
                if isinstance(error.obj, Unanswered | scopes.Blocked):
                    raise error.obj from None
                raise

        for name, replacement in (
            ("_generate_with_cache", generate),
            ("_agenerate_with_cache", generate_async),
            ("agenerate", gathered),
            ("_should_stream", lambda *a, **o: bool(live.under_way.get()) and should_stream(*a, **o)),
        ):
            _original(BaseChatModel, name)
            setattr(BaseChatModel, name, replacement)

    def _http(self, request: ModelRequest) -> ModelResponse | None:
        if under_way := live.under_way.get():
            return live.relayed(*under_way, request)
        if (attempt := scopes.attempt()) is None:
            return None
        with attempt.lock, self._own_work(Exception):
            is_embedding, answerer = request["route"] == model_clients.EMBEDDINGS, attempt.answerer
            call = request if is_embedding else ModelCall.of_http(attempt, request)
            response: ModelResponse | None = (answerer.embedding if is_embedding else answerer.model)(attempt, call)
        return response

    def _patch_tools(self) -> None:
        run, arun = _original(BaseTool, "run"), _original(BaseTool, "arun")

        def plan_for(tool: Any, given: Any, options: dict[str, Any]) -> Plan[Any]:
            attempt = self._attempt()
            with self._own_work(Exception):
                call = ToolCall(attempt, tool, given, options.get("tool_call_id"))
            return Plan(attempt.answerer.tool(attempt, call))

        def tool(tool: Any, tool_input: Any, *arguments: Any, **options: Any) -> Any:
            with self._own_work(Refusal):
                for attempt in (plan := plan_for(tool, tool_input, options)):
                    with attempt.running():
                        attempt.result = run(tool, tool_input, *arguments, **options)
            return plan.value

        async def atool(tool: Any, tool_input: Any, *arguments: Any, **options: Any) -> Any:
            with self._own_work(Refusal):
                for attempt in (plan := plan_for(tool, tool_input, options)):
                    with attempt.running():
                        attempt.result = await arun(tool, tool_input, *arguments, **options)
            return plan.value

        BaseTool.run, BaseTool.arun = tool, atool  # type: ignore[method-assign,assignment]


def _result(attempt: Attempt) -> Any:
    if attempt.error:
        raise attempt.error
    return dict(attempt.task.writes).get("__return__", attempt.result)  # a `@task` that was copied returns the copy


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
        if attempt := scopes.attempt():
            attempt.printed.append(text[-_PRINTED_CHARACTERS:])
            del attempt.printed[:-_PRINTS_KEPT]
        return int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _finish_parallel_calls() -> None:
    """Lets every call of a batch run, although one stops. Otherwise a race decides which calls a pass gets to see."""
    start = ContextThreadPoolExecutor.map

    def map_(pool: Any, work: Any, *batches: Any, **options: Any) -> Iterator[Any]:
        def caught(*arguments: Any) -> tuple[Any, BaseException | None]:
            try:
                return work(*arguments), None
            except BaseException as error:
                return None, error

        def results(outcomes: Iterator[tuple[Any, BaseException | None]]) -> Iterator[Any]:
            for result, error in outcomes:
                if error:
                    list(outcomes)
                    raise error
                yield result

        return results(start(pool, caught, *batches, **options))

    ContextThreadPoolExecutor.map = map_  # type: ignore[method-assign,assignment]


def _original(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise Refusal(
            f"This LangChain or LangGraph has no {owner.__name__}.{name}, so calls cannot be intercepted."
            " Use a version that agentdebug supports, or upgrade agentdebug."
        )
    return getattr(owner, name)
