"""Loads today's flow or crew for a thread."""

import dataclasses
import inspect
import random
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from crewai import Crew, Flow

from ..common import failures, references
from ..errors import CannotLoad, Refusal, StartOver
from ..protocol import received
from ..protocol.crewai_rows import task_name
from ..sandbox import scopes
from ..stand_ins.clock import Clock
from . import discovery, patches
from .threads import Thread

_HOW = "Name it with --graph, as in --graph ./main.py:MyFlow or --graph './crew.py:MyCrew().crew()'."
_kicked_off: dict[str, "Loaded"] = {}  # by reference: such a module cannot be imported a second time


@dataclasses.dataclass
class Loaded:
    reference: str
    root: Any  # a flow or a crew
    before_kickoff: Sequence[str] = ()  # what a script tried outside the sandbox on its way to the kickoff

    @property
    def is_flow(self) -> bool:
        return isinstance(self.root, Flow)

    @property
    def nodes(self) -> list[str]:
        return list(self.root._methods) if self.is_flow else [name_of(task) for task in self.root.tasks]


def name_of(task: Any) -> str:
    return task_name(task.name or task.description)


def load(job: received.WithGraph, thread: Thread) -> Loaded:
    """Returns the flow or the crew that the job names, or else the only one in the project that fits the thread."""
    is_flow = thread.progress.flow is not None
    kind = "flow" if is_flow else "crew"
    if "containment" in job and any(Path(job["folder"]).is_relative_to(path) for path in job["containment"]["hidden"]):
        raise CannotLoad(
            "The project lies inside the source's folder, which the sandbox hides because checkpoints hold keys."
            " Give the checkpoints' own folder as the source, such as ./.checkpoints."
        )
    if reference := job["graphs"]["chosen"]:
        loaded = evaluate(job, reference)
        if loaded.is_flow != is_flow:
            raise CannotLoad(f"{reference} is not a {kind}, and this thread is a {kind}'s. {_HOW}")
        return loaded
    if "containment" not in job:  # outside the sandbox, nothing is imported on a guess
        raise CannotLoad(f"The thread's {kind} is not known. {_HOW}")
    found = discovery.candidates(job["folder"], thread.run["name"], is_flow=is_flow)
    if len(found) == 1:
        return evaluate(job, found[0])
    fitting: list[Loaded] = []
    for reference in found:
        with suppress(CannotLoad):
            loaded = evaluate(job, reference)
            if _has_all(loaded, thread) and all(loaded.root is not other.root for other in fitting):
                fitting.append(loaded)
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        names = " or ".join(f"--graph '{loaded.reference}'" for loaded in fitting)
        raise CannotLoad(f"Several {kind}s of the project fit this thread. Choose one with {names}.")
    tried = f" These do not load or do not fit: {', '.join(found[:8])}." if found else ""
    raise CannotLoad(f"No {kind} for this thread was found in the project.{tried} {_HOW}")


def _has_all(loaded: Loaded, thread: Thread) -> bool:
    progress = thread.progress
    if loaded.is_flow:
        return {*progress.open, *(name for name, _ in progress.returned)} <= set(loaded.nodes)
    with suppress(Exception):  # it takes other inputs
        loaded.root._interpolate_inputs(progress.inputs) if progress.inputs else None
    return loaded.nodes == [name for _, name in thread.run["tasks"]]


def evaluate(job: received.WithGraph, reference: str) -> Loaded:
    """Returns what a reference gives. A script that kicks off as it loads is stopped there, and gives what it ran."""
    if reference in _kicked_off:
        return _kicked_off[reference]
    sys.path[:0] = [path for path in job["paths"] if path not in sys.path[: len(job["paths"])]]
    moment = job.get("imported_at")
    scope = scopes.Scope(clock=moment and Clock(moment, moment), chance=random.Random(0))
    try:
        with scopes.entered(scope if "containment" in job else None), patches.no_kickoff():
            found = _made(references.attribute(reference))
    except patches.KickedOff as stopped:
        return _kicked_off.setdefault(reference, Loaded(reference, stopped.root, scope.blocked))
    except (Refusal, StartOver):
        raise
    except BaseException as error:
        if "containment" in job:
            failures.ask_for_secrets(job, error)
        raise failures.explained(reference, error, scope.blocked) from error
    if not isinstance(found, Flow | Crew):
        raise CannotLoad(f"{reference} is a {type(found).__name__}, not a flow or a crew. {_HOW}")
    return Loaded(reference, found)


def _made(found: Any) -> Any:
    if inspect.isclass(found) or inspect.isroutine(found):
        found = found()
    return found.crew() if hasattr(found, "__crew_metadata__") and hasattr(found, "crew") else found
