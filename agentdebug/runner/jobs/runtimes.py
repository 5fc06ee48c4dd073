"""Finds the runtime for a job. A runtime is the module that runs one framework's code."""

import importlib
import sys
from importlib import metadata
from typing import NamedTuple, Protocol, cast

from ..errors import CannotLoad
from ..protocol import received
from ..protocol.results import Level, Result
from ..wire import Wire


class Runtime(Protocol):
    def contain(self, job: received.Job, level: Level, wire: Wire) -> None:
        """Puts the sandbox's hooks and the stand-ins in place. The process is locked, and has no threads yet."""

    def perform(self, job: received.SingleJob, wire: Wire) -> Result:
        """Does a job, or raises `Refusal` if the framework has no such thing."""


class _Framework(NamedTuple):
    title: str
    distribution: str
    oldest: tuple[int, int]
    module: str


_LANGGRAPH = _Framework("LangGraph", "langgraph", (0, 6), ".langgraph_jobs")
_BY_LAYOUT = {
    "crewai": _Framework("CrewAI", "crewai", (1, 15), "..crewai.jobs"),
    "temporal": _Framework("Temporal's SDK", "temporalio", (1, 19), "..temporal.jobs"),
}


def load(layout: str) -> Runtime:
    """Imports the framework whose threads have this layout, and returns its runtime."""
    framework = _BY_LAYOUT.get(layout, _LANGGRAPH)
    if f"{__package__}{framework.module}" not in sys.modules:
        _must_be_recent(framework)
    try:
        return cast(Runtime, importlib.import_module(framework.module, __package__))
    except ImportError as error:
        raise CannotLoad(
            f"{sys.executable} cannot import a recent {framework.title} ({error})."
            " Name the agent's interpreter with --python."
        ) from None


def _must_be_recent(framework: _Framework) -> None:
    for found in metadata.distributions(name=framework.distribution):
        numbers = tuple(int(part) for part in found.version.split(".")[:2] if part.isdecimal())
        if len(numbers) == 2 and numbers < framework.oldest:
            raise CannotLoad(
                f"The project has {framework.title} {found.version}. Running its code needs"
                f" {'.'.join(map(str, framework.oldest))} or later, so upgrade {framework.title} there."
            )
        return
