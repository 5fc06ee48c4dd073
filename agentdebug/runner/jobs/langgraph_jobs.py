"""The runtime for LangGraph. It hands each job to the function for its mode."""

from ..protocol import received
from ..protocol.results import Level, Result
from ..replay.base_process import BaseProcess
from ..replay.patches import interceptor
from ..sandbox import containment
from ..stand_ins import backends, chance, clock, embeddings, listed_tools, tokens
from ..wire import Wire
from . import drill, examine, fork, judge, rebuild, reconcile, resume, stage


def contain(job: received.Job, level: Level, wire: Wire) -> None:
    """Starts the base's process if there is a base, and puts the stand-ins in place in both processes."""
    base = job.get("base") if job["mode"] == "fork" or job["mode"] == "series" else None

    def prepare() -> None:
        containment.install_hooks(job["containment"], level)
        for module in (backends, clock, chance, tokens, embeddings, listed_tools):
            module.install()
        if base:
            interceptor()

    if base and base.get("folder"):
        BaseProcess(base, job["root"], wire, prepare)
    prepare()


def perform(job: received.SingleJob, wire: Wire) -> Result:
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
