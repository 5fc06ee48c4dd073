"""Hands each job about a CrewAI thread to the function for its mode."""

import os
from importlib import metadata

from ..errors import CannotLoad, Refusal
from ..protocol import received
from ..protocol.results import Level, Result
from ..sandbox import containment
from ..stand_ins import chance, clock
from ..wire import Wire
from .preload import QUIET
from .threads import SERIES, is_supported

if not is_supported(_installed := metadata.version("crewai")):
    raise CannotLoad(f"The project has CrewAI {_installed}. agentdebug can run only the code of CrewAI {SERIES}.")
if os.environ.get("AGENTDEBUG_SANDBOX"):
    os.environ.update(QUIET)

from . import answers, forks, inspection, patches, resumes, staging


def contain(job: received.Job, level: Level, wire: Wire) -> None:
    os.environ.update(QUIET)
    containment.install_hooks(job["containment"], level)
    clock.install()
    chance.install()
    answers.install()
    patches.install(contained=True)


def perform(job: received.SingleJob, wire: Wire) -> Result:
    if "containment" not in job:
        patches.install(contained=False)
    match job["mode"]:
        case "fork":
            return forks.fork(job, wire)
        case "examine":
            return inspection.examine(job)
        case "judge":
            return inspection.judge(job)
        case "check":
            return inspection.check(job)
        case "stage":
            return staging.stage(job)
        case "resume":
            return resumes.resume(job, wire)
        case "reconcile":
            return resumes.reconcile(job, wire)
    raise Refusal("A crash drill needs LangGraph's checkpoints, which are saved before each step. CrewAI's are not.")
