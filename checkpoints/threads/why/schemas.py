"""What the API returns about a thread's story, the origins of its values, and its suspects."""

from typing import Any, Literal

from pydantic import Field

from agentdebug.web.schemas import MaskedText, Reply
from checkpoints.causes import events, origins, suspects
from checkpoints.history.steps import Status
from checkpoints.threads.schemas import ThreadFindingReply


class _AtAStep(Reply):
    step: int | None
    checkpoint_id: str
    namespace: str = Field(description="Empty, unless the step is inside a subgraph")


class MentionReply(_AtAStep):
    """One place in a thread that has a value."""

    kind: origins.Kind
    path: str = Field(description="Its path in the state at that step. It is empty for what no state holds.")
    source: str
    excerpt: list[str] = Field(description="The text before the value, the value as written, and the text after it")


class TraceReply(_AtAStep):
    """One plain value, with the earlier places that have it."""

    tool: MaskedText | None
    path: str = Field(description="Its path in the call's arguments, or else in the state")
    state_path: str
    value: Any
    origins: list[MentionReply] = Field(description="The earliest first")
    by_parts: bool = Field(description="True if the origins are those of the ids and figures inside a text")
    resembles: MentionReply | None = Field(description="A hundredth of an amount without an origin, or 100 times it")
    comes_from: str = Field(description="Says in words where it first appeared")
    from_nowhere: bool
    stands_in: str = Field(default="", description="Present if `path` was given")
    is_source: bool = Field(default=False, description="True for a message or the input, where values begin")
    uses: list[MentionReply] = Field(default=[], description="Present if `path` was given")


class SuspectReply(_AtAStep):
    kind: suspects.Kind
    message: str
    evidence: list[str]
    path: str | None = Field(description="The value in question, in the state at that step")
    good_thread: str | None


class WhyReply(Reply):
    compared_with: list[str]
    suspects: list[SuspectReply] = Field(description="The likeliest first")
    effects: list[str] = Field(description="The tools whose calls count as effects")
    summary: str
    notes: list[str] = Field(description="What could not be looked at")


class EventReply(_AtAStep):
    """Something that happened. `step` is the root graph's step, also for an event inside a subgraph."""

    kind: events.Kind
    who: str
    text: str
    cut: bool


class StoryOperationReply(Reply):
    id: str
    tool: MaskedText
    state: MaskedText
    arguments: Any
    result: Any
    error: MaskedText | None


class StoryGapReply(Reply):
    events: int
    first_step: int | None
    last_step: int | None
    after: int = Field(description="How many of the events that are shown come before the gap")


class StoryReply(Reply):
    thread_id: str
    status: Status
    last_step: int | None
    next: list[str]
    findings: list[ThreadFindingReply]
    more_findings: int
    operations: list[StoryOperationReply]
    more_operations: int
    events: list[EventReply]
    left_out: StoryGapReply | None


class PairReply(Reply):
    """One row of two threads side by side."""

    how: Literal["same", "differs", "left", "right"]
    left: EventReply | None
    right: EventReply | None


class SideBySideReply(Reply):
    rows: list[PairReply]
    total: int
