"""Runs one job in this process: locks the sandbox, does the work, and reports the result."""

import os
import sys
import tempfile
from collections.abc import Callable, Collection
from importlib import metadata

from ..errors import CannotLoad, StartOver
from ..protocol import received
from ..protocol.results import Again, Level, Refused, Result
from ..sandbox import containment, origins
from ..wire import Wire
from . import priority
from .refusals import refusal_for


def main(descriptor: int, libraries: Collection[str]) -> None:
    """Performs the job that arrives on the socket, and then ends the process."""
    wire = Wire(descriptor)
    job = wire.receive_job()
    os.environ.clear()
    os.environ.update(job["environment"])
    tempfile.tempdir = None
    preloaded = set(sys.modules)
    ending: Result | Refused | Again
    try:
        ending = _perform(job, wire)
    except StartOver as request:
        ending = {"again": request.changes}
    except BaseException as error:
        ending = refusal_for(error)
    sys.stdout.flush()
    sys.stderr.flush()
    wire.listen()
    imported = [name for name in list(sys.modules) if name not in preloaded and name.partition(".")[0] in libraries]
    wire.finish(ending, imported)
    os._exit(0)  # the agent's code may have left threads behind


def _perform(job: received.Job, wire: Wire) -> Result:
    os.chdir(job["folder"])
    if job["yields"]:
        priority.lower()
    origins.set_roots(job["root"], *job["paths"])
    # The lock must come before any thread starts, and before the project is imported or a checkpoint is decoded.
    level = job["level"] = _contain(job, wire) if "containment" in job else None
    wire.listen()
    result = import_jobs()(job, wire)
    result["containment"] = level
    return result


def _contain(job: received.Job, wire: Wire) -> Level:
    """Locks this process, starts the base's process if there is a base, and puts the stand-ins in place in both."""
    base = job.get("base") if job["mode"] == "fork" or job["mode"] == "series" else None
    level = containment.lock(job["containment"], [*job["paths"], *filter(None, [base and base.get("root")])])
    os.environ.update(dict.fromkeys(job.get("placeholders", ()), "unused"))
    import_jobs()
    from ..replay.base_process import BaseProcess
    from ..replay.patches import interceptor
    from ..stand_ins import backends, chance, clock, embeddings, listed_tools, tokens

    def prepare() -> None:
        containment.install_hooks(job["containment"], level)
        for module in (backends, clock, chance, tokens, embeddings, listed_tools):
            module.install()
        if base:
            interceptor()

    if base and base.get("folder"):
        BaseProcess(base, job["root"], wire, prepare)
    prepare()
    return level


def import_jobs() -> Callable[[received.Job, Wire], Result]:
    """Imports LangGraph and the code of every job, and returns the function that performs a job."""
    try:
        from .dispatch import perform
    except ImportError as error:
        found = next((found.version for found in metadata.distributions(name="langgraph")), "")
        if found.startswith(tuple(f"0.{minor}." for minor in range(6))):
            raise CannotLoad(
                f"The project has LangGraph {found}. Running its code needs 0.6 or later, so upgrade LangGraph there."
            ) from None
        raise CannotLoad(
            f"{sys.executable} cannot import a recent LangGraph ({error}). Name the agent's interpreter with --python."
        ) from None
    return perform
