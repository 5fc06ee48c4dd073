"""Describes the jobs that the server builds. A job's `mode` says which kind it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from .rows import Edit, JsonObject, MemoryRow, Rows, TaskRow, Turn, Update

if TYPE_CHECKING:
    from typing import NotRequired

Layout = Literal["whole", "split", "redis", "crewai", "temporal"]
"""How a thread is stored in rows, which also tells its framework. The first three are LangGraph's."""
LiveMode = Literal["", "fallback", "always"]
Ability = Literal["lookup", "compensate"]
CodeDigests = dict[str, JsonObject]
"""Digests of the tools and nodes that a fork did not run, by Python version, and of its requests to models."""


class ThreadOutline(TypedDict, total=False):
    """Lists what a thread has used, so that the runner can find its graph. It is empty if there is no stored thread."""

    id: str
    nodes: list[str]
    channels: list[str]
    tools: list[str]
    arguments: dict[str, list[str]]  # the names that each tool was called with
    first: list[str]  # the nodes that a turn began with
    labels: list[str]  # metadata values that may name the graph


class Graphs(TypedDict):
    """Names the graphs that the runner chooses from."""

    declared: dict[str, str]  # the references in langgraph.json, by name
    chosen: str  # a name or a reference, or "" to let the runner choose


class ThreadFacts(TypedDict):
    """Says which thread a job is about, and how its values are stored."""

    thread_id: str
    thread: ThreadOutline
    inherited: JsonObject  # the configuration that the thread's last run left in its metadata
    layout: Layout
    encrypted: bool
    pickled: bool


class StoredThread(ThreadFacts):
    """Describes a thread that exists in a source."""

    graph_hint: str  # the graph that its metadata names


class GraphChoice(TypedDict):
    """Says which graph a job loads, and what that graph is run with."""

    graphs: Graphs
    context: NotRequired[JsonObject | None]  # replaces the runtime context in the source's config
    metadata: NotRequired[JsonObject]  # is added to each new checkpoint
    imported_at: NotRequired[float | None]  # the time that the project sees while it is imported


class GraphJob(ThreadFacts, GraphChoice):
    """Holds what every job has that loads a graph."""


class ThreadJob(StoredThread, GraphChoice):
    """Holds what every job has that loads a stored thread into its graph."""

    rows: Rows


class Needs(TypedDict):
    """Lists what today's code must have for a thread to go on, beside the nodes that are due at its root."""

    classes: Sequence[Sequence[str]]  # the module and the name of each class in the state
    due_inside: list[list[str]]  # the path of each node that is due in a subgraph


class ExamineJob(ThreadJob, Needs):
    """Asks whether a thread still fits today's code, and where it broke an invariant."""

    mode: Literal["examine"]
    head_id: str
    invariants: Sequence[str]
    lineage: list[str]  # the checkpoints to check the invariants on, oldest first


class JudgeJob(ThreadJob):
    """Asks what a bisection's check has against some states."""

    mode: Literal["judge"]
    check: str  # a reference to the function
    check_text: str  # the text of its file, if that lies outside the project
    checkpoints: list[str]


class RebuildJob(ThreadJob):
    """Asks for the values of a thread's DeltaChannels."""

    mode: Literal["rebuild"]
    ns: str
    wanted: list[str]  # checkpoint ids; the runner may stop after the first


class StageJob(ThreadJob):
    """Asks for the rows of a repair's new checkpoint."""

    mode: Literal["stage"]
    edits: list[Edit]
    as_node: str
    send_index: int | None  # picks one task, where `as_node` has several
    goto: list[str]
    decided: list[str]  # state keys that no pending result may overwrite
    migration: str  # a reference to a function that makes the new state, in place of `edits`
    ns: str
    parent_id: str
    checkpoint_id: str  # of the new checkpoint
    invariants: Sequence[str]
    provenance: JsonObject  # is added to the new checkpoint's metadata


class CheckJob(ThreadJob, Needs):
    """Asks what today's code would do with a thread, before a resume is proposed."""

    mode: Literal["check"]
    invariants: Sequence[str]


class LedgerIdentity(TypedDict):
    """Identifies the ledger that the server has read, so that the runner can compare the agent's with it."""

    name: str
    file: str  # for SQLite
    database: str  # for PostgreSQL, what `query` returns there
    query: NotRequired[str]
    latest: str  # the id of its newest operation
    own_table: bool  # the source reads a table of the team's own, which cannot be compared


class ResumeJob(ThreadJob):
    """Asks for a production thread to be run onward, outside the sandbox."""

    mode: Literal["resume"]
    answers: JsonObject  # by interrupt id
    lease: str  # the ledger lets only the holder of this lease send
    ledger: LedgerIdentity


class ReconcileJob(GraphJob):
    """Asks for an operation's own lookup or compensation to be run, outside the sandbox."""

    mode: Literal["reconcile"]
    ability: Ability
    tool: str
    operation_id: str


class DrillJob(GraphJob):
    """Asks for one run of a crash drill, from its input or from the rows that the killed run left."""

    mode: Literal["drill"]
    rows: Rows
    input: Any
    effects: Sequence[str]  # the tools that count as effects, beside the ledger's operations
    fakes: Mapping[str, Any]
    answer: Any  # is given to every question
    durability: str


class BaseCode(TypedDict):
    """Describes the base, which is the project's code as it was when a thread ran."""

    changed: Sequence[str]  # the files that differ from today's
    unversioned: dict[str, float]  # when each file last changed whose older form is not known
    settings_changed_at: float
    # These say where the base's files are laid out. They are there only if some file has changed.
    root: NotRequired[str]
    folder: NotRequired[str]
    paths: NotRequired[list[str]]
    graphs: NotRequired[dict[str, str]]


class ThreadCopy(StoredThread):
    """Holds what a fork takes from its source thread, beside the rows that it starts from."""

    due: list[str]  # the nodes that ran next
    recording: list[TaskRow]
    turns: list[Turn]
    updates: list[Update]
    times: NotRequired[Mapping[str, Sequence[float]] | None]  # when each step began and ended, by its number
    began: float  # when the run began that wrote the fork's first checkpoint
    commit: str
    sequel: Sequence[tuple[int | None, str]]  # the number and the id of each checkpoint from the fork's start on
    record: NotRequired[Rows]  # of a framework that keeps a log: what came next, in place of the three lists above
    own_fakes: NotRequired[list[str]]  # the fakes that must name a tool of this graph
    any_wording: NotRequired[bool]  # the later turns are given whatever the agent has said


class Said(TypedDict):
    """Names a reply of the source's by its step, its text and the ids of its tool calls."""

    step: int
    text: str
    calls: list[str | None]


class WrittenReply(TypedDict):
    """Holds what the operator wrote in the place of a model's reply."""

    replaces: Said
    answer: JsonObject


class ForkJob(ThreadCopy, GraphChoice):
    """Asks for a copy of a thread to be run in the sandbox."""

    mode: Literal["fork"]
    start: Rows
    rows: Rows | None  # what the fork has written so far, if it has run before
    turns_taken: int
    ns: str
    edits: list[Edit]
    as_node: str
    follow: bool  # the fork gets the source's later turns and answers
    until: str  # the node to pause before, "*" for the next step, or "^" for at once
    last_step: int | None  # the tasks of later steps do not run
    fakes: JsonObject
    replies: list[WrittenReply]
    fakes_used: Mapping[str, int]  # how often each rule of a fake has answered
    answers: JsonObject  # by the key of the `Ask`
    interrupt_answers: list[list[Any]]  # pairs of a question's digest and the answer that it got
    live: LiveMode
    live_keys: list[str]  # the `answers` that a live model gave
    memory: list[MemoryRow]
    memory_written: list[MemoryRow]
    base: NotRequired[BaseCode]  # a job in a series has the series' base
    replay: bool  # the fork only compares, so it repeats the source's errors and pays for no unchanged call
    checking: bool  # a tool that may have changed is tried
    own_thread_id: bool  # the agent sees the source thread's id, if the kernel has locked the sandbox
    gap: str  # says why some steps of the thread cannot be run again
    fingerprints: CodeDigests  # from an exported test


class SeriesJob(TypedDict):
    """Asks for one process that takes job after job, so that the project is imported once."""

    mode: Literal["series"]
    layout: NotRequired[Layout]  # the launcher takes it from the first job
    base: NotRequired[BaseCode]
    imported_at: NotRequired[float | None]


JobInSeries = ForkJob | ExamineJob
Job = JobInSeries | JudgeJob | RebuildJob | StageJob | CheckJob | ResumeJob | ReconcileJob | DrillJob | SeriesJob

UNCONTAINED_MODES = ("resume", "reconcile")
"""The jobs that run with production's settings. Every other job runs in the sandbox."""
