"""One job a process: lock down, load the graph, do the work, report."""

import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection
from functools import partial

from . import priority
from .replay import stubs
from .sandbox import containment
from .wire import Frame, Refusal, Wire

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
        # Before any thread starts, and before user code is imported or a checkpoint decoded.
        level = None if job["mode"] in ("resume", "reconcile") else containment.lock(job["containment"], job["paths"])
        wire.listen()
        if level:
            stubs.install()
        result: Frame = {**modes()[job["mode"]](job, wire), "containment": level}
    except BaseException as error:
        result = _refusal(error)
    sys.stdout.flush()
    sys.stderr.flush()
    wire.listen()
    imported = [name for name in list(sys.modules) if name not in preloaded and name.partition(".")[0] in libraries]
    wire.send("result", **result, imported=imported)
    os._exit(0)  # user code may have left threads behind


def modes() -> dict[str, Work]:
    try:
        from . import drilling, examining, forking, reconciling, resuming, staging
    except ImportError as error:
        raise Refusal(
            f"{sys.executable} cannot import a recent LangGraph ({error}). Name the agent's interpreter with --python."
        ) from None
    single: dict[str, Work] = {
        "fork": forking.fork,
        "stage": staging.stage,
        "check": resuming.check,
        "resume": resuming.resume,
        "examine": examining.examine,
        "reconcile": reconciling.reconcile,
        "drill": drilling.drill,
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
    return {"refusal": reason, "traceback": "".join(traceback.format_exception(cause)) if cause else ""}
