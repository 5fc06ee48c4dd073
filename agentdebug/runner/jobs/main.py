"""One job a process: lock down, load the graph, do the work, report."""

import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection
from functools import partial
from importlib import metadata

from ..protocol import Again, CannotLoad, Frame, Refusal, Wire
from ..sandbox import containment, origins
from . import priority

Work = Callable[[Frame, Wire], Frame]


def main(descriptor: int, libraries: Collection[str]) -> None:
    wire = Wire(descriptor)
    job = wire.receive_job()
    os.environ.clear()
    os.environ.update(job.pop("environment"))
    tempfile.tempdir = None
    preloaded = set(sys.modules)
    try:
        os.chdir(job["folder"])
        if job["yields"]:
            priority.lower()
        origins.set_roots(job["root"], *job["paths"])
        # Before any thread starts, and before user code is imported or a checkpoint decoded.
        level = job["level"] = _contain(job, wire) if "containment" in job else None
        wire.listen()
        result: Frame = {**modes()[job["mode"]](job, wire), "containment": level}
    except Again as again:
        result = {"again": again.changes}
    except BaseException as error:
        result = _refusal(error)
    sys.stdout.flush()
    sys.stderr.flush()
    wire.listen()
    imported = [name for name in list(sys.modules) if name not in preloaded and name.partition(".")[0] in libraries]
    wire.send("result", **result, imported=imported)
    os._exit(0)  # user code may have left threads behind


def _contain(job: Frame, wire: Wire) -> str:
    """Locks this process, starts the base's if there is one, and puts the stand-ins in place in both."""
    base = job.get("base") or {}
    level = containment.lock(job["containment"], [*job["paths"], *filter(None, [base.get("root")])])
    os.environ.update(dict.fromkeys(job.get("placeholders", ()), "unused"))
    modes()
    from ..replay.base_process import BaseProcess
    from ..replay.patches import interceptor
    from ..stand_ins import backends, chance, clock, embeddings, listed_tools, tokens

    def prepare() -> None:
        containment.furnish(job["containment"], level)
        for module in (backends, clock, chance, tokens, embeddings, listed_tools):
            module.install()
        if "base" in job:
            interceptor()

    if base.get("folder"):
        BaseProcess(job, wire, prepare)
    prepare()
    return level


def modes() -> dict[str, Work]:
    try:
        from . import drill, examine, fork, rebuild, reconcile, resume, stage
    except ImportError as error:
        found = next((found.version for found in metadata.distributions(name="langgraph")), "")
        if found.startswith(tuple(f"0.{minor}." for minor in range(6))):
            raise CannotLoad(f"The project has LangGraph {found}. Running its code needs 0.6 or later.") from None
        raise CannotLoad(
            f"{sys.executable} cannot import a recent LangGraph ({error}). Name the agent's interpreter with --python."
        ) from None
    single: dict[str, Work] = {
        "fork": fork.fork,
        "stage": stage.stage,
        "check": resume.check,
        "resume": resume.resume,
        "examine": examine.examine,
        "rebuild": rebuild.rebuild,
        "reconcile": reconcile.reconcile,
        "drill": drill.drill,
    }
    return {**single, "series": partial(_series, single)}


def _series(single: dict[str, Work], common: Frame, wire: Wire) -> Frame:
    """Many jobs in one process, so that the project is imported once."""
    result = None
    while job := wire.send("next", result=result):
        try:
            result = single[job["mode"]]({**common, **job}, wire)
        except Exception as error:
            result = _refusal(error)
    return {}


def _refusal(error: BaseException) -> Frame:
    cause = error.__cause__ if isinstance(error, Refusal) else error
    reason = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    trace = "".join(traceback.format_exception(cause)) if cause else ""
    return {"refusal": reason, "traceback": trace, "cannot_load": isinstance(error, CannotLoad)}
