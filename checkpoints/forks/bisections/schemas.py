"""What the API for bisections takes and returns."""

from typing import Any, Literal

from pydantic import Field

from agentdebug.web.schemas import Body, Reply
from checkpoints.forks.bisections.lifecycle import SAMPLES
from checkpoints.forks.bisections.searches import Verdict
from checkpoints.forks.states import ReplayState


class BisectionRequest(Body):
    """Give exactly one of `commits`, `like` and `steps`."""

    source: str
    thread_id: str
    check: str = Field(description="A function of the final state in a file of the project, as ./checks.py:name")
    commits: str = Field(default="", description="OLD..NEW")
    like: str = Field(default="", description="The id of a good thread")
    steps: bool = False
    at: str = Field(default="", description="The earliest step that a fork starts from")
    fakes: dict[str, Any] = {}
    fake_set: str = ""
    live: bool = False
    any_wording: bool = Field(default=False, description="Give forks the later turns, whatever the agent has said")
    samples: int = SAMPLES
    max_calls: int | None = Field(default=None, le=10**6, description="The live calls of all forks together")
    base: str = Field(default="", description="A git ref for the code that the thread ran under")


class TrialReply(Reply):
    fork_id: str | None = Field(description="Null once the fork is deleted")
    tried: str
    verdict: Verdict | None = Field(description="Null until the fork is judged")
    reason: str


class StepCountsReply(Reply):
    step: int | None
    good: int
    bad: int
    undecided: int


class BisectionReply(Reply):
    id: int
    source: str
    thread_id: str
    state: ReplayState
    method: Literal["commits", "like", "steps"]
    message: str
    check: str
    commits: str | None
    like: str | None
    objection: str | None = Field(description="What the check has against the thread itself")
    culprit: dict[str, Any] | None = Field(description="It has `commit`, `paths` or `step`")
    cure: str | None = Field(description="A fork that ended well, to export as a test or to propose as a repair")
    live_calls: int
    max_calls: int
    forks: list[str]
    trials: list[TrialReply]
    counts: list[StepCountsReply]
