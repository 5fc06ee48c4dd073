"""Formats the agent's errors for a person."""

import traceback

from ..sandbox import origins

_FRAMEWORKS = ("langgraph", "langchain_core", "crewai", "temporalio")
_MACHINERY = (__name__.partition(".")[0], *_FRAMEWORKS, "contextlib", "concurrent", "asyncio")


def own_traceback(error: BaseException) -> str:
    """Formats a traceback from the project's first frame on, without the frames of the runner and the framework."""
    report = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = report
    raised: BaseException | None = error
    while part and raised:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(raised.__traceback__)]
        first = next((n for n, frame in enumerate(part.stack) if origins.project_name(frame.filename)), 0)
        frames = list(zip(modules, part.stack, strict=False))[first:]
        part.stack[:] = [frame for module, frame in frames if module.partition(".")[0] not in _MACHINERY]
        part, raised = part.__cause__ or part.__context__, raised.__cause__ or raised.__context__
    return "".join(report.format())


def reason_of(error: BaseException) -> str:
    """Describes an error without the offending values, which pydantic would print."""
    if hasattr(error, "errors"):
        return "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()) + "."
    return f"{type(error).__name__}: {error}."
