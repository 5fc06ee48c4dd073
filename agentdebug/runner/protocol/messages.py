"""Describes the messages that a runner sends while it works. The reply is `null`, unless a docstring names another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, final

from .results import Ending, Finding, ResultInSeries, Retry
from .rows import JsonObject, MemoryRow, Packed, Rows

if TYPE_CHECKING:
    from typing import NotRequired

CallKind = Literal["model", "tool"]
AnsweredBy = Literal["recording", "inferred", "fake", "operator", "live", "code"]
StepEnding = Literal["ran", "copied", "answered", "stopped"]
RowsReply = Literal["drain"] | None


class RowsMessage(TypedDict):
    """Hands over new rows to store. The reply "drain" asks a resume to stop after this step."""

    type: Literal["rows"]
    rows: Rows


class StartingMessage(TypedDict):
    """Says that the next thing the runner does may have a real effect. The worker kills it if it may not go on."""

    type: Literal["starting"]


class CallReport(TypedDict):
    """Says how one call to a model or a tool was answered."""

    kind: CallKind
    name: str
    answer: AnsweredBy
    rule: NotRequired[str]  # the rule of the fake that answered


class StepReport(TypedDict):
    """Says how one task of a fork went."""

    node: str
    path: Sequence[str]  # the node's name, after those of the nodes around it
    step: int
    how: StepEnding
    calls: list[CallReport]
    blocked: list[str]  # what the task tried to reach outside the sandbox
    steadied: bool  # its result differed only by chance, so the recorded result was kept
    error: str  # the class of what it raised


class StepMessage(TypedDict):
    """Reports a task that a fork has run."""

    type: Literal["step"]
    step: StepReport
    detail: Packed | None  # its model `requests`, its `traceback` and its `output`


class MemoryMessage(TypedDict):
    """Hands over what a task of a fork wrote to long-term memory."""

    type: Literal["memory"]
    rows: list[MemoryRow]
    step: int
    node: str


class ModelRequest(TypedDict):
    """Describes an HTTP request to a model's provider, without its host and its key."""

    route: str  # such as "/chat/completions"
    headers: dict[str, str]
    body: JsonObject
    # These are Azure's own parts of the address.
    deployment: NotRequired[str]
    api_version: NotRequired[str]


class ModelResponse(TypedDict):
    """Holds the HTTP response of a model's provider."""

    status: int
    type: str  # the content type
    text: str


class LiveMessage(ModelRequest):
    """Asks the worker to send a request to a live model. The reply is a `LiveReply`."""

    type: Literal["live"]


@final
class LiveResponse(TypedDict):
    """Holds what a live model answered, and the body that the worker sent it."""

    sent: JsonObject
    response: ModelResponse


@final
class LiveRefusal(TypedDict):
    """Says why a live model was not asked, or did not answer."""

    refusal: str


LiveReply = LiveResponse | LiveRefusal


class KeepReplyMessage(TypedDict):
    """Hands over a live model's reply to store in the fork's `answers`, so that it is not paid for twice."""

    type: Literal["reply"]
    key: str
    reply: Any


class OperationsMessage(TypedDict):
    """Names the operations whose provider drops a repeated call, at the start of a drill."""

    type: Literal["operations"]
    idempotent: list[str]


class EffectMessage(TypedDict):
    """Stands for an effect in a drill. The worker counts it, and may kill the runner."""

    type: Literal["effect"]
    name: str
    key: str | None  # the operation's id, if the ledger guards the effect


class RecordedMessage(TypedDict):
    """Says that the agent has recorded an effect in a drill. The worker may kill the runner."""

    type: Literal["recorded"]


class LookupMessage(TypedDict):
    """Asks whether an operation of a drill has happened. The reply is true or false."""

    type: Literal["lookup"]
    key: str


class NextMessage(TypedDict):
    """Hands over the last job's result in a series. The reply is a `JobInSeries`, or `null` at the end."""

    type: Literal["next"]
    result: ResultInSeries | None  # None before this process has done a job


class ResultMessage(Ending):
    """Ends the exchange. It also has the keys of the job's `Result`, of `Refused` or of `Again`.

    Those of them that the launcher itself reads are listed here.
    """

    type: Literal["result"]
    imported: list[str]  # the libraries that the fork server should load for the next runner
    refusal: NotRequired[str]
    cannot_load: NotRequired[bool]
    stopped: NotRequired[bool]  # only in the launcher's stand-in for a runner that met a limit or died
    again: NotRequired[Retry]
    findings: NotRequired[list[Finding]]


ForkMessage = RowsMessage | StepMessage | MemoryMessage | LiveMessage | KeepReplyMessage
ResumeMessage = RowsMessage | StartingMessage
DrillMessage = RowsMessage | LiveMessage | OperationsMessage | EffectMessage | RecordedMessage | LookupMessage
Message = ForkMessage | ResumeMessage | DrillMessage | NextMessage
