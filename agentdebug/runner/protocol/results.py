"""Describes the result of each kind of job, and the two ways in which any job can end without one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypedDict, final

from .jobs import CodeDigests
from .rows import Packed, Rows

if TYPE_CHECKING:
    from typing import NotRequired

Level = Literal["kernel", "weak"]
"""What enforces the sandbox: the kernel, or only Python's own checks."""
ForkOutcome = Literal["finished", "failed", "interrupted", "paused", "needs_answer"]
AskKind = Literal["model", "tool", "node", "interrupt"]
FindingKind = Literal[
    "diverged", "departed", "request", "changed", "unverified", "unknown", "unreproduced", "wrong_base"
]


class Ending(TypedDict, total=False):
    """Holds the keys that any result may have. `run_job` returns "" for each text that the runner left out."""

    error: str  # what the agent's code raised
    traceback: str
    output: str  # the end of what the process printed, which the launcher adds
    containment: Level | None  # None outside the sandbox; a job in a series lacks it


@final
class Refused(Ending):
    """Says why a job could not be done."""

    refusal: str
    cannot_load: NotRequired[bool]  # the project does not load, or has no graph for the thread


class Retry(TypedDict, total=False):
    """Holds the changes to a job's set-up with which a project may load in a new process."""

    placeholders: list[str]  # secret variables that the project cannot do without
    called_tools: dict[str, list[str]]  # the tools that a server's listing must have, with their arguments
    listing_form: int  # which format to guess for that listing


@final
class Again(TypedDict):
    """Asks the launcher to start the job over in a new process."""

    again: Retry


class Ask(TypedDict):
    """Describes a call, a node or a question that a fork needs the operator to answer."""

    kind: AskKind
    key: str
    node: str
    name: str
    content: Packed  # the `request`, a `hint` at the answer, and for a model the `exact` body
    why: NotRequired[str]
    any_value: NotRequired[bool]  # the node is a `@task`, whose result need not be an object
    asked: NotRequired[str]  # a digest of an interrupt's question


class Finding(TypedDict):
    """Describes a difference between today's code and the source thread, or something that could not be checked."""

    kind: FindingKind
    step: int | None
    cause: str  # holds nothing of one thread, so that threads can be grouped by it
    text: str
    name: NotRequired[str]  # lets an exported test know whether its fork had this finding already
    content: NotRequired[Packed]  # a changed request as it `was` and as it is `now`


class ForkStop(Ending):
    """Says where a fork has stopped."""

    outcome: ForkOutcome
    asks: list[Ask]


@final
class ForkResult(ForkStop):
    """Answers a `ForkJob`."""

    graph: str
    nodes: list[str]  # also those of the graphs inside it
    findings: list[Finding]
    files: list[str]  # the project's files that were imported or read
    code: CodeDigests


class Pauses(TypedDict):
    """Names the nodes at which a graph has breakpoints."""

    before: list[str]
    after: list[str]


class GraphFit(Ending):
    """Lists, as a part of a result, what today's graph has and which of a thread's `Needs` it lacks."""

    nodes: list[str]
    keys: list[str]
    pauses: Pauses
    missing_inside: list[list[str]]
    missing_classes: list[Sequence[str]]
    # A framework that keeps a log says here why the thread cannot go on, or "" if it can. Its nodes are not compared.
    misfit: NotRequired[str]
    signals: NotRequired[list[str]]  # those that a Temporal workflow handles


class SchemaError(TypedDict):
    """Describes a value that does not fit the state's schema."""

    path: str
    message: str
    new: NotRequired[bool]  # in a `Validation`: the state did not have this error before


class InvariantCheck(TypedDict):
    """Holds an invariant's complaint about a state before and after a change, or None where it has none."""

    name: str
    before: str | None
    after: str | None


class Validation(Ending):
    """Says, as a part of a result, what the schema and the invariants make of a new state."""

    schema_enforced: bool  # LangGraph itself would refuse a state with an error
    schema_errors: list[SchemaError]
    invariants: list[InvariantCheck]


class Violation(TypedDict):
    """Says where an invariant's latest breach began, and whether that breach lasts up to the head."""

    name: str
    checkpoint_id: str
    message: str
    lasting: bool


@final
class ExamineResult(GraphFit):
    """Answers an `ExamineJob`."""

    graph: str
    tools: list[str]  # those that the project builds when it is imported
    edges: list[list[str]]
    schema_errors: list[SchemaError]
    violations: list[Violation]


@final
class JudgeResult(Ending):
    """Answers a `JudgeJob`."""

    objections: list[str | None]  # one for each checkpoint; None where the check passes


class RebuildResult(Ending):
    """Answers a `RebuildJob`."""

    values: dict[str, dict[str, Packed]]  # by checkpoint id, and then by channel
    of_deepagents: list[str]  # the channels whose reducers are deepagents' own


@final
class StageResult(Validation):
    """Answers a `StageJob`."""

    graph: str
    rows: Rows
    next: list[str]
    absorbs: list[str]  # for the ledger: the tasks whose results the new state keeps or replaces
    replaced: list[str]  # the tasks that the repair takes the place of
    overruled: Sequence[Sequence[str]]  # a task and a state key, for each pending result that is dropped
    breakpoints: list[str]
    skipped: list[str]  # the nodes whose subgraphs have not finished, and would not run on


class ContextSchema(TypedDict):
    """Names the fields of a graph's runtime context."""

    fields: list[str]
    required: list[str]


GuardedNodes = dict[str, list[str] | None]
"""None for each node that is one operation, and for each tool node those of its tools that are operations."""


@final
class CheckResult(GraphFit, Validation):
    """Answers a `CheckJob`."""

    graph: str
    tasks: list[str]  # the nodes that would run next
    context: ContextSchema | None
    guarded: GuardedNodes


@final
class ResumeResult(Ending):
    """Answers a `ResumeJob`."""

    drained: NotRequired[bool]  # the run stopped between two steps, as it was asked to
    held: NotRequired[bool]  # the error is the ledger's, which held a call back


@final
class ReconcileResult(Ending):
    """Answers a `ReconcileJob`."""

    found: NotRequired[bool]  # for a lookup: the provider knows the operation


@final
class DrillResult(Ending):
    """Answers a `DrillJob`."""

    outcome: Literal["finished", "failed", "held"]
    tools: NotRequired[list[str]]  # the graph's tools, if it finished


@final
class SeriesResult(Ending):
    """Answers a `SeriesJob`. The results of its jobs have come in `NextMessage`s."""


ResultInSeries = ForkResult | ExamineResult | Refused
Result = (
    ForkResult
    | ExamineResult
    | JudgeResult
    | RebuildResult
    | StageResult
    | CheckResult
    | ResumeResult
    | ReconcileResult
    | DrillResult
    | SeriesResult
)
