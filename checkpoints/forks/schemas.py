"""What the API for forks and replays takes and returns."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from agentdebug.web.schemas import Body, Masked, MaskedText, Reply
from checkpoints.forks.models import AT_ONCE, ONE_STEP
from checkpoints.forks.states import ForkState, ReplayState
from checkpoints.threads.schemas import ThreadChangeReply

_Decoded = str | dict[str, Any]  # text, or a form such as {"$masked": true} that stands for it


class PausingRequest(Body):
    pause: Literal["at_once", "after_a_step"] | None = None
    until: str | None = Field(default=None, description="A node to pause before")

    def place(self) -> str:
        """Returns where to pause, as `Fork.until` stores it."""
        return {"at_once": AT_ONCE, "after_a_step": ONE_STEP}[self.pause] if self.pause else self.until or ""


class ForkLiveRequest(Body):
    prompt: str | None = None
    model: str | None = None
    temperature: float | None = None
    max_calls: int | None = None


class ForkRequest(PausingRequest):
    source: str
    thread_id: str
    at: str | None = None
    set: dict[str, Any] = {}
    as_node: str | None = None
    fakes: dict[str, Any] = {}
    fake_set: str | None = None
    replies: dict[str, Any] = Field(
        default={}, description="What the model says instead, by the path of its reply in the thread's latest state"
    )
    follow: bool = False
    context: dict[str, Any] | None = None
    live: ForkLiveRequest | None = None
    memory: list[str] = Field(default=[], description="The namespaces of long-term memory to copy, or `*` for all")
    base: str = Field(default="", description="A git ref for the code that the thread ran under")


class ForkAnswersRequest(PausingRequest):
    answers: dict[str, Any] = {}


class ForkExportRequest(Body):
    outcome: str | None = None
    values: dict[str, Any] | None = None


class FakeSetRequest(Body):
    fakes: dict[str, Any]


class ReplayRequest(Body):
    source: str
    status: str = ""
    limit: int = 100
    threads: list[str] = Field(default=[], description="The threads to replay, in place of the newest")
    base: str = Field(default="", description="A git ref for the code that the threads ran under")
    live: bool = False


class ForkCallReply(Reply):
    """One call to a model or a tool, and how the fork answered it."""

    kind: MaskedText = Field(description="model or tool")
    name: MaskedText
    answer: MaskedText = Field(description="recording, inferred, fake, operator, live or code")
    rule: MaskedText = Field(default="", description="The case of the fake that answered. Only a faked call has it.")


class ForkStepReply(Reply):
    """One task that a fork has run."""

    node: MaskedText
    path: list[MaskedText] | Masked = Field(description="The node's name, after those of the nodes around it")
    step: int | Masked
    how: MaskedText
    calls: list[ForkCallReply] | Masked
    blocked: list[MaskedText] | Masked = Field(description="What the task tried to reach outside the sandbox")
    steadied: bool = Field(description="True if the result differed only by chance, so the source's was kept")
    error: MaskedText = Field(description="The class of what the task raised, or an empty string")
    has_detail: bool


class ForkStepDetailReply(ForkStepReply):
    """A task with its details. If they cannot be read, `traceback`, `request`, `hint` and `exact` say why."""

    requests: Any = Field(description="The requests that its models got, or would have got")
    traceback: _Decoded
    output: _Decoded
    request: str = ""
    hint: str = ""
    exact: str = ""


class ForkAskReply(Reply):
    """Something that a fork needs an answer to. If it cannot be read, `request` and `traceback` say why."""

    kind: Literal["model", "tool", "node", "interrupt"]
    key: str = Field(description="Names this ask in `answers`")
    node: str
    name: str
    why: str
    request: Any
    hint: Any = Field(description="What the source got in this place")
    exact: Any = Field(default=None, description="A model's whole request. An interrupt does not have this key.")
    traceback: str = ""


class ForkDivergenceReply(Reply):
    """The first step at which a fork differs from its source."""

    step: int | Masked
    node: MaskedText | None
    text: MaskedText


class ForkEditReply(Reply):
    kind: str = Field(description="added, changed or removed")
    path: str
    new: Any


class ForkWrittenReply(Reply):
    """What was written in the place of a model's reply."""

    step: int
    reply: Any
    used: bool


class ForkLiveReply(Reply):
    """How a fork uses the live model. A choice that was not made is left out."""

    prompt: MaskedText = ""
    model: MaskedText = ""
    temperature: int | float | Masked | None = None
    fresh: bool = Field(default=False, description="True if unchanged requests go to the live model too")
    max_calls: int | Masked


class ForkFindingReply(Reply):
    """Something that a fork noticed about changed code or a changed request."""

    kind: str
    step: int | None
    text: str
    diff: str


class ForkReply(Reply):
    """A copy of a thread that runs in the sandbox. `source` and `thread_id` name the production thread."""

    id: str
    state: ForkState
    message: str
    source: str
    thread_id: str
    checkpoint_id: str
    follow: bool
    expires_at: datetime
    steps: list[ForkStepReply]
    details: str = Field(description="The traceback and the output of its last run")
    same_as_source: bool | None = Field(description="Null where that is not known")
    divergence: ForkDivergenceReply | None
    live_calls: int
    memory: list[str]
    as_node: str | None
    graph: str | None
    containment: str | None
    revision: str | None
    commit: str | None = Field(description="Set if a bisection ran it under this commit's code")
    parent_fork_id: str | None
    created_by: str
    edits: list[ForkEditReply]
    fakes: dict[str, Any]
    live: ForkLiveReply | None
    asks: list[ForkAskReply]
    base: str | None
    findings: list[ForkFindingReply]
    replies: list[ForkWrittenReply]
    unused_fakes: list[str]


class ForkDeletedReply(Reply):
    id: str
    state: Literal["deleted"]


class ForkMemoryWriteReply(Reply):
    step: int
    node: str
    namespace: str
    key: str
    deleted: bool
    value: Any


class ForkMemoryReply(Reply):
    namespaces: list[str]
    writes: list[ForkMemoryWriteReply]


class ForkComparisonReply(Reply):
    divergence: ForkDivergenceReply | None
    changes: list[ThreadChangeReply]


class FakeSetSavedReply(Reply):
    name: str


class ReplayVerdictsReply(Reply):
    """How many threads have each verdict so far."""

    cannot_load: int
    cannot_resume: int
    diverged: int
    needs_answer: int
    unverified: int
    same: int


class ReplayReply(Reply):
    """A run of many threads under today's code."""

    id: int
    source: str
    state: ReplayState
    message: str
    revision: str | None
    live: bool
    threads: int
    verdicts: ReplayVerdictsReply


class ReplayCauseReply(Reply):
    verdict: str
    cause: str
    threads: int


class ReplayBaseReply(Reply):
    base: str
    graph: str
    threads: int


class ReplayResultReply(Reply):
    thread_id: str
    verdict: str
    detail: str
    checkpoint_id: str = Field(description="A fork from this checkpoint shows what the verdict says")
    cause: str
    base: str
    graph: str
    diff: str


class ReplayDetailReply(ReplayReply):
    causes: list[ReplayCauseReply]
    bases: list[ReplayBaseReply]
    results: list[ReplayResultReply]
