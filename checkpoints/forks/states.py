"""The states of forks and replays, and which may follow each."""

from collections.abc import Collection, Mapping

from django.db import models


class ForkState(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    NEEDS_ANSWER = "needs_answer"  # a tool, a model or a node has no fake and no recording
    INTERRUPTED = "interrupted"  # the agent asks a question, or has reached a breakpoint
    PAUSED = "paused"  # it has got as far as the operator asked
    FINISHED = "finished"
    FAILED = "failed"  # the agent's code raised, or its runner was stopped
    REFUSED = "refused"  # it could not be run at all
    CANCELLED = "cancelled"


WORKING = (ForkState.QUEUED, ForkState.RUNNING)
WAITING = (ForkState.NEEDS_ANSWER, ForkState.INTERRUPTED, ForkState.PAUSED)
HAS_RUN = (ForkState.FINISHED, ForkState.FAILED, ForkState.INTERRUPTED, ForkState.NEEDS_ANSWER)  # as far as it can
_FINAL = (ForkState.FINISHED, ForkState.FAILED, ForkState.REFUSED, ForkState.CANCELLED)

FORK_TRANSITIONS: Mapping[str, Collection[str]] = {
    # A running fork goes to `running` again when another worker takes its run over.
    **{state: {ForkState.RUNNING, *WAITING, *_FINAL} for state in WORKING},
    **{state: {ForkState.QUEUED, ForkState.CANCELLED} for state in WAITING},
}


class ReplayState(models.TextChoices):
    """The states of a replay, and of a bisection."""

    RUNNING = "running"
    FINISHED = "finished"
    REFUSED = "refused"
    CANCELLED = "cancelled"


REPLAY_TRANSITIONS: Mapping[str, Collection[str]] = {
    ReplayState.RUNNING: {ReplayState.FINISHED, ReplayState.REFUSED, ReplayState.CANCELLED},
}
