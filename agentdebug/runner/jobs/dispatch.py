"""Hands each job to the function for its mode. Importing this module imports LangGraph."""

from ..protocol import received
from ..protocol.results import Result, ResultInSeries, SeriesResult
from ..wire import Wire
from . import drill, examine, fork, judge, rebuild, reconcile, resume, stage
from .refusals import refusal_for


def perform(job: received.Job, wire: Wire) -> Result:
    match job["mode"]:
        case "fork":
            return fork.fork(job, wire)
        case "stage":
            return stage.stage(job)
        case "check":
            return resume.check(job)
        case "resume":
            return resume.resume(job, wire)
        case "examine":
            return examine.examine(job)
        case "judge":
            return judge.judge(job)
        case "rebuild":
            return rebuild.rebuild(job)
        case "reconcile":
            return reconcile.reconcile(job, wire)
        case "drill":
            return drill.drill(job, wire)
        case "series":
            return _series(job, wire)


def _series(series: received.Series, wire: Wire) -> SeriesResult:
    """Performs job after job in this process, so that the project is imported once."""
    result: ResultInSeries | None = None
    while job := wire.next_job(series, result):
        try:
            result = fork.fork(job, wire) if job["mode"] == "fork" else examine.examine(job)
        except Exception as error:
            result = refusal_for(error)
    return {}
