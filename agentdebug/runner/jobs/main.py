"""Runs one job in this process: locks the sandbox, does the work, and reports the result."""

import os
import sys
import tempfile
from collections.abc import Collection
from typing import cast

from ..errors import StartOver
from ..protocol import received
from ..protocol.results import Again, Level, Refused, Result, ResultInSeries, SeriesResult
from ..sandbox import containment, origins
from ..wire import Wire
from . import priority, runtimes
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
    level = job["level"] = _lock(job) if "containment" in job else None
    runtime = runtimes.load(job.get("layout", ""))
    if level:
        runtime.contain(job, level, wire)
    wire.listen()
    result = _series(job, runtime, wire) if job["mode"] == "series" else runtime.perform(job, wire)
    result["containment"] = level
    return result


def _lock(job: received.Job) -> Level:
    base = job.get("base") if job["mode"] == "fork" or job["mode"] == "series" else None
    level = containment.lock(job["containment"], [*job["paths"], *filter(None, [base and base.get("root")])])
    os.environ.update(dict.fromkeys(job.get("placeholders", ()), "unused"))
    return level


def _series(series: received.Series, runtime: runtimes.Runtime, wire: Wire) -> SeriesResult:
    """Performs job after job in this process, so that the project is imported once."""
    result: ResultInSeries | None = None
    while job := wire.next_job(series, result):
        try:
            result = cast(ResultInSeries, runtime.perform(job, wire))
        except Exception as error:
            result = refusal_for(error)
    return {}
