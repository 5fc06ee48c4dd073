"""Runs a bisection's check on stored states."""

from ..common.checks import judged
from ..protocol import received
from ..protocol.results import JudgeResult
from .examine import States


def judge(job: received.Judge) -> JudgeResult:
    return judged(job, States(job).at)
