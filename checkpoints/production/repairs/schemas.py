"""What the API takes and returns about repairs."""

from typing import Any, Literal, Self

from pydantic import Field

from agentdebug.masking import mask
from agentdebug.web.schemas import Body, Masked, MaskedText, Reply
from checkpoints.doctor.fixes import Fix
from checkpoints.production.common.schemas import InterventionReply, Texts, ThreadRequest
from checkpoints.threads.documents import change_json
from checkpoints.threads.schemas import ThreadChangeReply


class RepairRequest(ThreadRequest):
    set: dict[str, Any] = {}
    insert: dict[str, Any] = {}
    remove: list[str] = []
    reason: str
    head: str | None = None
    as_node: str | None = None
    goto: list[str] = []
    at: str = ""
    fix: str = ""
    fork: str = ""
    migration: str = ""
    signal: dict[str, Any] | None = Field(None, description="For a Temporal workflow: one signal's name and value.")


class UndoRequest(Body):
    reason: str = ""


class RepairFixReply(Reply):
    """A fix is a repair that the doctor suggests for a finding."""

    id: str
    check: str
    title: MaskedText
    as_node: MaskedText | None
    at: MaskedText | None = Field(description="The checkpoint that the fix goes back to.")
    needs: MaskedText | None = Field(description="What the proposer has to supply by setting a value.")
    editable: Texts = Field(description="The paths that the proposer may want to word differently.")
    changes: list[ThreadChangeReply]

    @classmethod
    def of(cls, fix: Fix) -> Self:
        optional = {name: getattr(fix, name) or None for name in ("as_node", "at", "needs")}
        words = mask({"title": fix.title, **optional, "editable": fix.editable})
        changes = [change_json(change) for change in fix.changes]
        return cls.model_validate({"id": fix.id, "check": fix.check, **words, "changes": changes})


class RepairEditReply(Reply):
    kind: Literal["added", "removed", "changed"]
    path: str
    new: Any


class RepairSchemaErrorReply(Reply):
    path: MaskedText
    message: MaskedText
    new: bool = Field(description="It is false if the state had this error before the repair.")


class RepairInvariantReply(Reply):
    """`before` and `after` say how the invariant is broken. Each is null where it holds."""

    name: MaskedText
    before: MaskedText | None
    after: MaskedText | None


class RepairTrialReply(Reply):
    """A copy of the repaired thread was run in the sandbox, and this is how far it got."""

    outcome: MaskedText
    nodes: Texts
    stopped_at: MaskedText | None = Field(description="The tool or model that only production can answer.")
    error: MaskedText | None


class RepairRerunReply(Reply):
    """An activity, a child workflow or a message that a reset repeats, and how it went the first time."""

    id: MaskedText = Field(description="The operation's id. Only an activity has one.")
    tool: MaskedText
    state: MaskedText


class RepairRehearsalReply(Reply):
    """The sandbox learnt this about the repair. A repair that an earlier release stored may lack some keys."""

    schema_errors: list[RepairSchemaErrorReply] | Masked = []
    invariants: list[RepairInvariantReply] | Masked = []
    rewound: Texts = Field([], description="The nodes whose results a rewind leaves behind.")
    replaced: Texts = Field([], description="The ids of the tasks that the repair stands in for.")
    overruled: list[Texts] | Masked = Field([], description="Pairs of a task's id and a key of its pending result.")
    breakpoints: Texts = Field([], description="The nodes that are due, and that the graph pauses before.")
    skipped: Texts = Field([], description="The nodes whose subgraphs had not finished, and will not run on.")
    runs_again: list[RepairRerunReply] | Masked = Field([], description="Only a Temporal workflow's repair has it.")
    run: RepairTrialReply | Masked | None = None


class RepairOverruledReply(Reply):
    node: str
    key: str


class RepairReply(InterventionReply):
    """The keys from `changes` on are present once the repair has been rehearsed, until its thread is deleted."""

    edits: list[RepairEditReply]
    as_node: str | None
    goto: list[str] | None
    rewind_to: str | None
    origin: str | None
    migration: str | None
    namespace: str
    undoes: int | None
    undone: bool = Field(description="Whether it is `superseded` because a later repair went back past it.")
    checkpoint_id: str = Field(description="The id of the checkpoint that the repair adds.")
    rehearsal: RepairRehearsalReply | None
    changes: list[ThreadChangeReply] = []
    next_before: list[str] = []
    next: list[str] = []
    lost_work: list[str] = []
    stands_in_for: list[str] = []
    dropped_tasks: list[str] = []
    overruled: list[RepairOverruledReply] = []
    lost_questions: list[str] = []
    warnings: list[str] = []
