"""One job a process: lock down, load the graph, do the work, report."""

import os
import sys
import traceback

from . import containment
from .wire import Frame, Refusal, Wire


def main(descriptor: int) -> None:
    wire = Wire(descriptor)
    job = wire.receive_job()
    try:
        # Before any thread starts, and before user code is imported or a checkpoint decoded.
        level = None if job["mode"] == "resume" else containment.lock(job["containment"], job["paths"])
        wire.listen()
        result: Frame = {**_work(job, wire), "containment": level}
    except Refusal as refusal:
        result = {"refusal": str(refusal), "traceback": _traceback(refusal.__cause__)}
    except BaseException as error:
        result = {"refusal": f"{type(error).__name__}: {error}", "traceback": _traceback(error)}
    sys.stdout.flush()
    sys.stderr.flush()
    wire.listen()
    wire.send("result", **result)
    os._exit(0)  # user code may have left threads behind


def _work(job: Frame, wire: Wire) -> Frame:
    try:
        from . import examining, forking, resuming, staging
    except ImportError as error:
        raise Refusal(
            f"{sys.executable} cannot import a recent LangGraph ({error}). Name the agent's interpreter with --python."
        ) from None
    modes = {
        "fork": forking.fork,
        "stage": staging.stage,
        "check": resuming.check,
        "resume": resuming.resume,
        "examine": examining.examine,
    }
    return modes[job["mode"]](job, wire)


def _traceback(error: BaseException | None) -> str:
    return "".join(traceback.format_exception(error)) if error else ""
