"""What the API takes and returns about sources, the inbox and threads.

A field with a default is absent from some replies, so a route that returns one sets `exclude_unset=True`.
"""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field

from agentdebug.web.schemas import Body, Masked, Reply
from checkpoints.doctor.findings import Severity
from checkpoints.history.deltas import Caveat
from checkpoints.history.steps import Status
from checkpoints.threads.inbox import IndexStatus


class IndexProgressReply(Reply):
    work: str
    done: int
    total: int


class SourceReply(Reply):
    name: str
    down: bool
    error: str | None
    checked_at: float | None = Field(description="When the source last answered, in seconds since 1970.")
    threads: dict[Status, int]
    progress: IndexProgressReply | None
    skipped: list[str] = Field(description="What the source holds and agentdebug does not read.")

    @classmethod
    def of(cls, source: IndexStatus) -> Self:
        return cls(
            name=source.name,
            down=bool(source.index.error),
            error=source.index.error or None,
            checked_at=source.index.checked_at,
            threads=source.statuses,
            progress=IndexProgressReply(**progress) if (progress := source.progress) else None,
            skipped=source.skipped,
        )


class InboxTotalsReply(Reply):
    """Counts threads over all sources. A status that no thread has is left out."""

    failed: int = 0
    interrupted: int = 0
    pending: int = 0
    done: int = 0
    unreadable: int = 0
    troubled: int = Field(0, description="Threads that have a problem.")
    unknown: int = Field(0, description="Operations whose outcome is unknown, and held calls.")
    threads: int = 0
    stalled: int


class InboxGroupReply(Reply):
    id: int
    source: str
    check: str
    title: str
    node: str
    severity: Severity
    message: str = Field(description="The finding of its latest thread.")
    threads: int
    began: float = Field(description="When the first of its threads got the finding, in seconds since 1970.")
    latest: float = Field(description="When one of its threads was last active, in seconds since 1970.")
    trend: list[int] = Field(description="Its threads by the hour or day of their last activity, oldest first.")
    muted: bool


class InboxReply(Reply):
    totals: InboxTotalsReply
    groups: list[InboxGroupReply] = Field(description="The groups of problems.")
    notes: list[InboxGroupReply]


class InboxMute(Body):
    muted: bool = True


class InboxMuteReply(Reply):
    id: int
    muted: bool


class UsageReply(Reply):
    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int = Field(description="Those of the input tokens that were read from the provider's cache.")
    cost_usd: float | None = Field(description="Null if any of the calls was to a model without a known price.")
    known_cost_usd: float = Field(description="The cost of the calls that have a price.")
    unpriced_calls: int


class UsageRowReply(UsageReply):
    key: str


class MarkRequest(Body):
    verdict: Literal["good", "wrong", "none"]
    comment: str = ""


class MarkReply(Reply):
    verdict: Literal["good", "wrong", "none"]
    comment: str
    by: str
    created_at: datetime


class ThreadCheckReply(Reply):
    check: str
    severity: Severity


class ThreadSummaryReply(Reply):
    """The keys from `nodes` on are null until the index has examined the thread."""

    thread_id: str
    status: Status
    head_checkpoint_id: str
    checkpoint_count: int
    updated_at: str = Field(json_schema_extra={"format": "date-time"})
    node: str | None
    graph: str | None
    summary: str | None = Field(description="The error or the question at which it stands, once it is examined.")
    nodes: list[str] | None = Field(None, description="Every node at which it stands, as in `policy > decide`.")
    request: str | None = Field(None, description="What the user first asked for.")
    tools: list[str] | None = None
    findings: list[ThreadCheckReply] | None = None
    usage: UsageReply | None = None
    metadata: dict[str, str] | None = None
    mark: Literal["good", "wrong"] | None = None


class ThreadCountsReply(Reply):
    """Counts the threads that meet every filter but `status`. A status that no thread has is left out."""

    threads: dict[Status, int]
    capped: list[Status] = Field(description="The statuses that have more threads than were counted.")


class ThreadListReply(Reply):
    threads: list[ThreadSummaryReply]
    next: str | None
    counts: ThreadCountsReply | None = Field(description="Null unless you ask with `counts=true`.")
    source: SourceReply


class ThreadQuestionReply(Reply):
    id: Any = Field(description="The interrupt's id as it was stored: text, or null for an old LangGraph.")
    value: Any


class ThreadFindingReply(Reply):
    thread_id: str
    namespace: str
    checkpoint_id: str
    step: int | None
    check: str
    severity: Severity
    message: str
    node: str
    evidence: list[str]
    advice: str


class ThreadReply(Reply):
    thread_id: str
    status: Status
    head_checkpoint_id: str
    checkpoint_count: int
    next: list[str]
    questions: list[ThreadQuestionReply]
    namespaces: list[str]
    findings: list[ThreadFindingReply]
    metadata: dict[str, Any]


class ThreadTaskReply(Reply):
    id: str | Masked
    name: str | Masked
    error: Any
    interrupts: list[Any] | Masked


class ThreadStepReply(Reply):
    """A step is masked like any value, so a masking rule for a key such as `source` hides that field here too."""

    checkpoint_id: str | Masked
    parent_id: str | Masked | None
    created_at: str | Masked | None
    step: int | Masked | None
    source: str | Masked | None
    next: list[str | Masked] | Masked
    tasks: list[ThreadTaskReply] | Masked
    values: Any = Field(None, description="Present if `values` was asked for.")
    caveats: dict[str, str | Masked] | Masked = Field({}, description="Present if a state key is not known for sure.")


class ThreadHistoryReply(Reply):
    steps: list[ThreadStepReply]
    next: str | None


class ThreadStateReply(Reply):
    checkpoint_id: str
    value: Any
    next: int | None = None  # only in the reply for a part
    caveats: dict[str, Caveat]


class ThreadChangeReply(Reply):
    """One difference between two states. An added value has no `old`, and a removed value has no `new`."""

    kind: Literal["added", "removed", "changed"]
    path: str
    old: Any = None
    new: Any = None
    caveat: Literal["updates"] | None = None


class ThreadRevisionReply(Reply):
    """One step that changed a value. `old` or `new` is left out where the value did not exist."""

    checkpoint_id: str
    step: int | None
    nodes: list[str]
    caveat: Literal["updates"] | None = None
    old: Any = None
    new: Any = None


class ThreadHitReply(Reply):
    namespace: str
    checkpoint_id: str
    excerpt: str


class ThreadSearchReply(Reply):
    hits: list[ThreadHitReply]
    more: bool
