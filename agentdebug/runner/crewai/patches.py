"""Routes CrewAI's methods, tasks, models and tools through the run that is under way.

CrewAI's hooks cannot supply an answer, and let the real call through if they raise. So its classes are patched.
"""

import asyncio
import builtins
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from crewai import Crew, Flow, Task
from crewai.events.event_bus import CrewAIEventsBus
from crewai.flow.runtime import Flow as RuntimeFlow
from crewai.llms.base_llm import BaseLLM
from crewai.state import checkpoint_listener
from crewai.tools.agent_tools.base_agent_tools import BaseAgentTool
from crewai.tools.base_tool import BaseTool
from crewai.tools.structured_tool import CrewStructuredTool

from ..errors import CannotLoad
from ..sandbox import scopes

_MODEL_PARAMETERS = ("messages", "tools", "callbacks", "available_functions", "from_task", "from_agent")


class Answer(NamedTuple):
    """Holds what a call returns in the place of running."""

    value: Any


class Driver(Protocol):
    root: Any

    def saw(self, source: Any, event: Any) -> None: ...
    async def method(self, name: str, method: Any, arguments: Any, execute: Callable[..., Any]) -> Any: ...
    def task(self, task: Any, context: "str | None", execute: Callable[[], Any]) -> Any: ...
    def model(self, llm: Any, given: dict[str, Any], real: Callable[[], Any]) -> "Answer | None": ...
    def tool(self, tool: Any, given: dict[str, Any], real: Callable[[], Any]) -> "Answer | None": ...
    def question(self, message: str, output: Any, outcomes: Any) -> str: ...


class KickedOff(BaseException):
    """The project has started a run while it was being loaded."""

    def __init__(self, root: Any) -> None:
        self.root = root


_driver: "Driver | None" = None
_loading = _installed = False
_inside: ContextVar[tuple[int, ...]] = ContextVar("inside", default=())  # the models and tools that really run
_captured: ContextVar["list[Any] | None"] = ContextVar("captured", default=None)


@contextmanager
def driven_by(driver: Driver) -> Iterator[None]:
    global _driver
    _driver = driver
    try:
        yield
    finally:
        _driver = None


@contextmanager
def no_kickoff() -> Iterator[None]:
    global _loading
    _loading = True
    try:
        yield
    finally:
        _loading = False


def start_event_of(llm: Any, given: dict[str, Any]) -> Any:
    """Returns the event with which this model records this request, without emitting it."""
    token = _captured.set(events := list[Any]())
    try:
        asked = {name: given.get(name) for name in ("messages", "tools", "from_task", "from_agent")}
        BaseLLM._emit_call_started_event(llm, **asked)
    finally:
        _captured.reset(token)
    return events[0]


def install(*, contained: bool) -> None:
    global _installed
    if _installed:
        return
    _installed = True
    _replace(checkpoint_listener, "_should_checkpoint", lambda _: lambda *_: None)
    _replace(CrewAIEventsBus, "_prepare_event", _seen)
    _replace(CrewAIEventsBus, "emit", functools.partial(_emitted, contained=contained))
    _replace(RuntimeFlow, "_execute_method", _method)
    _replace(Task, "_execute_core", _task)
    _replace(Task, "_aexecute_core", _async_task)
    _replace(Task, "_execute_task_async", _task_in_thread)
    for kind, name in ((RuntimeFlow, "kickoff"), (RuntimeFlow, "kickoff_async"), (Crew, "kickoff"), (Crew, "akickoff")):
        _replace(kind, name, _kickoff)
    _wrap_family(BaseLLM, ("call", "acall"), _model)
    _wrap_family(BaseTool, ("run", "arun", "_run", "_arun"), _tool)
    _wrap_family(CrewStructuredTool, ("invoke", "ainvoke"), _tool)
    if contained:
        _keep_inside()


def _keep_inside() -> None:
    """Takes away what a flow shares with production: its `@persist` database, its memory and its people."""

    def asked(message: str, output: Any = None, outcomes: Any = None) -> str:
        if _driver is None:
            raise EOFError("Nobody can type an answer while the project is loaded.")
        return _driver.question(message, output, outcomes)

    def memory(*_: Any, **__: Any) -> None:
        scopes.note("connect to the flow's memory")
        raise PermissionError("The sandbox does not let a fork use the flow's memory.")

    person = types.SimpleNamespace(
        request_feedback=lambda context, _: asked(context.message, context.method_output, context.emit),
        request_input=lambda message, *_, **__: asked(message),
    )
    for name in ("_persist_method_completion", "_checkpoint_state_for_ask", "_persist_backend_for"):
        _replace(RuntimeFlow, name, lambda _: lambda *_: None)
    for name in ("_resolve_feedback_provider", "_resolve_input_provider"):
        _replace(RuntimeFlow, name, lambda _: lambda *_: person)
    for name in ("recall", "remember", "extract_memories"):
        _replace(RuntimeFlow, name, lambda _: memory)
    type.__setattr__(Flow, "_skip_auto_memory", True)  # opening that database takes seconds
    builtins.input = lambda prompt="": asked(str(prompt))


def _replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    if name not in vars(owner):
        raise CannotLoad(f"This release of CrewAI has no {owner.__name__}.{name}, so agentdebug cannot run its code.")
    setattr(owner, name, wrap(vars(owner)[name]))


def _wrap_family(base: type, names: tuple[str, ...], decide: Callable[..., "Answer | None"]) -> None:
    """Wraps these methods in a class and in every subclass, including those that are not defined yet."""

    def wrap(kind: type) -> None:
        for name in names:
            if inspect.isfunction(real := vars(kind).get(name)) and not getattr(real, "__isabstractmethod__", False):
                setattr(kind, name, _intercepted(real, decide))

    def subclassed(kind: type, /, **options: Any) -> None:
        inherited.__func__(kind, **options) if inherited else None
        wrap(kind)

    inherited, known, due = vars(base).get("__init_subclass__"), set(), [base]
    while due:
        if (kind := due.pop()) not in known:
            known.add(kind)
            wrap(kind)
            due += kind.__subclasses__()
    type.__setattr__(base, "__init_subclass__", classmethod(subclassed))


def _intercepted(real: Any, decide: Callable[..., "Answer | None"]) -> Any:
    @contextmanager
    def running(this: Any) -> Iterator[None]:
        token = _inside.set((*_inside.get(), id(this), id(getattr(this, "_original_tool", this))))
        try:
            yield
        finally:
            _inside.reset(token)

    @functools.wraps(real)
    def call(this: Any, /, *arguments: Any, **options: Any) -> Any:
        def run() -> Any:
            with running(this):
                return real(this, *arguments, **options)

        if _driver and id(this) not in _inside.get() and (answer := decide(_driver, this, arguments, options, run)):
            return answer.value
        return run()

    @functools.wraps(real)
    async def acall(this: Any, /, *arguments: Any, **options: Any) -> Any:
        async def run() -> Any:
            with running(this):
                return await real(this, *arguments, **options)

        if _driver and id(this) not in _inside.get():
            asked = _driver, this, arguments, options, lambda: asyncio.run(run())
            if answer := await asyncio.to_thread(decide, *asked):  # it may wait for its turn
                return answer.value
        return await run()

    return acall if inspect.iscoroutinefunction(real) else call


def _model(driver: Driver, llm: Any, arguments: Any, options: Any, real: Any) -> "Answer | None":
    return driver.model(llm, {**dict(zip(_MODEL_PARAMETERS, arguments, strict=False)), **options}, real)


def _tool(driver: Driver, tool: Any, arguments: Any, options: Any, real: Any) -> "Answer | None":
    if isinstance(tool, CrewStructuredTool):
        given, tool = options.get("input", next(iter(arguments), {})), getattr(tool, "_original_tool", None) or tool
    else:
        given = {**dict(zip(getattr(tool.args_schema, "model_fields", ()), arguments, strict=False)), **options}
    # A delegation does nothing but have another agent work.
    return None if isinstance(tool, BaseAgentTool) else driver.tool(tool, given, real)


def _seen(real: Any) -> Any:
    def prepare(bus: Any, source: Any, event: Any) -> None:
        real(bus, source, event)
        if _driver:
            _driver.saw(source, event)

    return prepare


def _emitted(real: Any, *, contained: bool) -> Any:
    def emit(bus: Any, source: Any, event: Any) -> Any:
        if (captured := _captured.get()) is not None:
            return captured.append(event)
        # Listeners only report, to the console or to some service.
        return bus._prepare_event(source, event) if contained else real(bus, source, event)

    return emit


def _kickoff(real: Any) -> Any:
    @functools.wraps(real)
    def kickoff(root: Any, *arguments: Any, **options: Any) -> Any:
        if _loading and not getattr(root, "is_crewai_internal", False):
            raise KickedOff(root)
        return real(root, *arguments, **options)

    @functools.wraps(real)
    async def later(root: Any, *arguments: Any, **options: Any) -> Any:
        return await kickoff(root, *arguments, **options)

    return later if inspect.iscoroutinefunction(real) else kickoff


def _method(real: Any) -> Any:
    async def execute(flow: Any, name: str, method: Any, *arguments: Any, **options: Any) -> Any:
        if _driver is None or flow is not _driver.root:
            return await real(flow, name, method, *arguments, **options)
        return await _driver.method(name, method, arguments, functools.partial(real, flow, name, **options))

    return execute


def _task(real: Any) -> Any:
    def execute(task: Any, agent: Any, context: "str | None", tools: Any) -> Any:
        run = functools.partial(real, task, agent, context, tools)
        return _driver.task(task, context, run) if _driver else run()

    return execute


def _async_task(real: Any) -> Any:
    async def execute(task: Any, agent: Any, context: "str | None", tools: Any) -> Any:
        if _driver is None:
            return await real(task, agent, context, tools)
        loop = asyncio.get_running_loop()

        def run() -> Any:
            return asyncio.run_coroutine_threadsafe(real(task, agent, context, tools), loop).result()

        return await asyncio.to_thread(_driver.task, task, context, run)

    return execute


def _task_in_thread(real: Any) -> Any:
    def execute(task: Any, agent: Any, context: Any, tools: Any, future: Any) -> None:
        try:
            real(task, agent, context, tools, future)
        except BaseException as error:  # CrewAI passes on only an Exception, and would wait for ever
            future.set_exception(error)

    return execute
