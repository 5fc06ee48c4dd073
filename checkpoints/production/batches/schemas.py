"""What the API takes and returns about batches and state shapes."""

from collections import Counter
from typing import Any, Literal, Self

from pydantic import Field

from agentdebug.approvals import review
from agentdebug.approvals.schemas import ProposalReply
from agentdebug.masking import mask, mask_text
from agentdebug.web.schemas import Body, Offset, Reply
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.common.schemas import Texts
from checkpoints.production.models import Batch


class BatchRequest(Body):
    source: str
    action: Literal["repair", "resume"]
    reason: str
    group: Offset = 0
    shape: str = ""
    repaired_by: Offset = 0
    thread_ids: list[str] = []
    set: dict[str, Any] = {}
    as_node: str = ""
    fix: str = ""
    migration: str = ""
    per_minute: float = 30
    failures_allowed: int = 0
    include_uncertain: bool = False
    pause_after_first: bool = False
    contexts: dict[str, dict[str, Any]] = {}


class BatchEditsReply(Reply):
    """Each repair of the batch is proposed with these. Only the keys that were given are present."""

    set: dict[str, Any] = {}
    as_node: str = ""
    fix: str = ""
    migration: str = ""


class BatchMemberReply(Reply):
    """A member has the key `repair` or `resume`, as the batch's action says. It is null until one is proposed."""

    thread_id: str
    state: str = Field(description="It is `queued`, `ready`, `left_out`, or the state of its repair or resume.")
    message: str
    namespace: str = Field("", description="The subgraph that its repair is made inside, if any.")
    skipped: Texts = Field([], description="The nodes whose subgraphs its repair keeps from running on.")
    repair: int | None = None
    resume: int | None = None


class BatchReply(ProposalReply):
    action: Literal["repair", "resume"]
    origin: str
    per_minute: int | float
    failures_allowed: int
    include_uncertain: bool
    pause_after_first: bool
    request: BatchEditsReply
    counts: dict[str, int] = Field(description="How many threads are in each state.")
    threads: list[BatchMemberReply]

    @classmethod
    def of(cls, batch: Batch) -> Self:
        plain = ("action", "origin", "per_minute", "failures_allowed", "include_uncertain", "pause_after_first")
        threads = []
        for member in batches.members_of(batch):
            state, message = batches.outcome_of(member)
            record: dict[str, Any] = {batch.action: member.repair_id or member.resume_id}
            if repair := member.repair:
                record |= {"namespace": repair.ns, "skipped": mask(repair.rehearsal.get("skipped", []))}
            threads.append({"thread_id": member.thread_id, "state": state, "message": mask_text(message), **record})
        return cls.model_validate(
            {
                **review.describe(batch),
                **{name: getattr(batch, name) for name in plain},
                "request": batches.request_of(batch),
                "counts": dict(Counter(thread["state"] for thread in threads)),
                "threads": threads,
            }
        )


class ShapeReply(Reply):
    id: str
    graph: str | None
    markers: dict[str, Any] = Field(description="The values that look like a schema version.")
    keys: dict[Any, str] = Field(description="The type of each key of the state.")
    threads: int
    examples: list[str]


class ShapeListReply(Reply):
    shapes: list[ShapeReply]
    threads: int
    unread: int = Field(description="How many older threads were not read.")
