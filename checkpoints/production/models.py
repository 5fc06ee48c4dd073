"""The records of all that changes production. Each stands below its states, and lists its transitions."""

from typing import ClassVar

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.records import Record, state_field
from agentdebug.approvals.models import Proposal
from agentdebug.core.encryption import PrivateJson, PrivateText
from agentdebug.core.fields import AnyText, JsonText, key_of

# A run that fails before it has changed anything leaves its record in the `ending` of the `Problem` that stopped it.
_GIVEN_UP = ("refused", "stale", "expired")


class BatchState(models.TextChoices):
    PREPARING = "preparing"  # each thread gets a repair or a resume of its own
    PROPOSED = "proposed"
    APPROVED = "approved"
    RUNNING = "running"
    PAUSED = "paused"  # after its first thread, if that was asked for
    FINISHED = "finished"
    STOPPED = "stopped"  # too many threads failed, or the run did
    CANCELLED = "cancelled"
    REJECTED = "rejected"
    REFUSED = "refused"
    STALE = "stale"
    EXPIRED = "expired"


class Batch(Proposal):
    """A batch is one approval for the repairs or resumes of a frozen set of threads. Its `thread_id` is empty."""

    transitions = {
        BatchState.PREPARING: [BatchState.PROPOSED, BatchState.CANCELLED, *_GIVEN_UP],
        BatchState.PROPOSED: [
            BatchState.APPROVED,
            BatchState.REJECTED,
            BatchState.CANCELLED,
            BatchState.STALE,  # every one of its threads has moved
            BatchState.EXPIRED,
        ],
        BatchState.APPROVED: [BatchState.RUNNING, BatchState.CANCELLED, *_GIVEN_UP],
        BatchState.RUNNING: [BatchState.PAUSED, BatchState.FINISHED, BatchState.STOPPED, BatchState.CANCELLED],
        BatchState.PAUSED: [BatchState.RUNNING, BatchState.CANCELLED, BatchState.EXPIRED],
    }

    state = state_field(BatchState)
    encrypted_with = models.CharField(max_length=16, default="")
    action = models.CharField(max_length=10)  # `repair` or `resume`
    origin = AnyText()  # where the set came from
    request = PrivateJson(default=dict)  # what each member is proposed with
    include_uncertain = models.BooleanField(default=False)
    per_minute = models.FloatField()
    failures_allowed = models.IntegerField(default=0)
    pause_after_first = models.BooleanField(default=False)
    sealed = JsonText(default=dict)  # the digests that the approval is for, by the id of each repair or resume
    pause_over = models.BooleanField(default=False)
    last_start = models.FloatField(default=0)

    @property
    def place(self) -> Place:
        return Place(self.source)


class RepairState(models.TextChoices):
    REHEARSING = "rehearsing"  # the sandbox builds the new checkpoint
    PROPOSED = "proposed"  # it waits for approval
    APPROVED = "approved"  # it waits for a production worker
    APPLYING = "applying"
    APPLIED = "applied"
    SUPERSEDED = "superseded"  # it was applied, but the thread's head no longer descends from it
    REJECTED = "rejected"
    REFUSED = "refused"  # a check failed, or its run did
    STALE = "stale"  # the thread moved before it was applied
    EXPIRED = "expired"  # it was not approved, or not started, in time


class ResumeState(models.TextChoices):
    CHECKING = "checking"  # the sandbox checks that today's code fits the thread
    PROPOSED = "proposed"  # it waits for approval
    APPROVED = "approved"  # it waits for a production worker
    RUNNING = "running"
    CANCELLING = "cancelling"  # it stops when its step ends
    FINISHED = "finished"  # the thread ran to its end
    INTERRUPTED = "interrupted"  # the thread ran, and waits again
    FAILED = "failed"  # the agent raised an error, or stored nothing
    HELD = "held"  # it stopped part-way, and a person must look before anything runs again
    CANCELLED = "cancelled"
    REJECTED = "rejected"
    REFUSED = "refused"  # a check failed before the agent ran
    STALE = "stale"  # the thread moved before the agent ran
    EXPIRED = "expired"  # it was not approved, or not started, in time


class Intervention(Proposal):
    """An intervention is a repair or a resume. It is valid only while its thread stays as it was."""

    states: ClassVar[type[RepairState] | type[ResumeState]]

    store = models.CharField(max_length=32)  # which database the source's name stood for
    head_id = AnyText()
    fingerprint = models.CharField(max_length=32)
    encrypted_with = models.CharField(max_length=16, default="")
    message = PrivateText(default="")
    graph = AnyText(default="")
    containment = models.CharField(max_length=10, default="")
    details = PrivateText(default="")
    revision = models.CharField(max_length=80, default="")  # of the agent's code
    # How the thread stood when it was proposed.
    status_before = models.CharField(max_length=12, default="")
    findings = JsonText(default=list)
    batch = models.ForeignKey(Batch, models.PROTECT, null=True, related_name="+")

    class Meta:
        abstract = True

    @property
    def lock(self) -> str:
        return lock_of(self.store, self.thread_id)


def lock_of(store: str, thread_id: str) -> str:
    """Returns the key that stands for one thread of one database, whatever the source is called."""
    return key_of("thread", store, thread_id)


class Repair(Intervention):
    """A repair is a proposal to append one checkpoint to a real thread."""

    states = RepairState
    transitions = {
        RepairState.REHEARSING: [RepairState.PROPOSED, RepairState.REJECTED, *_GIVEN_UP],
        RepairState.PROPOSED: [RepairState.APPROVED, RepairState.REJECTED, RepairState.STALE, RepairState.EXPIRED],
        RepairState.APPROVED: [RepairState.APPLYING, *_GIVEN_UP],
        RepairState.APPLYING: [RepairState.APPLIED, *_GIVEN_UP],
        RepairState.APPLIED: [RepairState.SUPERSEDED],
    }

    state = state_field(RepairState)
    edits = PrivateJson(default=list)
    as_node = AnyText(default="")
    send_index = models.IntegerField(null=True)  # of the one task of that node which it stands in for
    goto = JsonText(default=list)
    decided = JsonText(default=list)  # the keys that it names, changed or not: no pending result may overrule them
    migration = AnyText(default="")  # a function that makes the edits
    checkpoint_id = models.CharField(max_length=36)  # chosen beforehand, so that applying it twice is harmless
    layout = models.CharField(max_length=10)
    ns = AnyText(default="")
    inner_head_id = AnyText(default="")  # of that namespace, if it is not the root
    rewind_to = AnyText(default="")
    origin = AnyText(default="")
    undoes = models.ForeignKey("self", models.PROTECT, null=True, related_name="undone_by")
    rehearsal = PrivateJson(default=dict)
    lost_to_a_writer = models.BooleanField(default=False)  # it was superseded by a run, and not by a later repair

    @property
    def undone(self) -> bool:
        """Tells whether a later repair went back past it. That was somebody's wish, and no conflict."""
        return self.state == RepairState.SUPERSEDED and not self.lost_to_a_writer

    @property
    def shown_state(self) -> str:
        return "undone" if self.undone else super().shown_state

    @property
    def replaced_id(self) -> str:
        """This is the id of the checkpoint whose place the repair takes."""
        return self.inner_head_id or self.head_id

    @property
    def parent_id(self) -> str:
        return self.rewind_to or self.replaced_id


class Staged(models.Model):
    """This holds the rows that a repair adds, and the rows that they build on."""

    repair = models.OneToOneField(Repair, models.CASCADE, primary_key=True)
    base = models.BinaryField()
    rows = models.BinaryField()
    rebuilt = models.BinaryField(default=b"")  # the DeltaChannels of the base, as the agent's reducers made them


class Resume(Intervention):
    """A resume is a proposal to run a real thread onward."""

    states = ResumeState
    transitions = {
        ResumeState.CHECKING: [ResumeState.PROPOSED, ResumeState.REJECTED, ResumeState.CANCELLED, *_GIVEN_UP],
        ResumeState.PROPOSED: [
            ResumeState.APPROVED,
            ResumeState.REJECTED,
            ResumeState.CANCELLED,
            ResumeState.STALE,
            ResumeState.EXPIRED,
        ],
        ResumeState.APPROVED: [ResumeState.RUNNING, ResumeState.CANCELLED, *_GIVEN_UP],
        ResumeState.RUNNING: [
            ResumeState.RUNNING,  # another worker takes it over
            ResumeState.CANCELLING,
            ResumeState.FINISHED,
            ResumeState.INTERRUPTED,
            ResumeState.FAILED,
            ResumeState.HELD,
        ],
        ResumeState.CANCELLING: [
            ResumeState.CANCELLED,
            ResumeState.FINISHED,
            ResumeState.INTERRUPTED,
            ResumeState.FAILED,
            ResumeState.HELD,
        ],
    }

    state = state_field(ResumeState)
    answers = PrivateJson(default=dict)  # by interrupt id
    context = PrivateJson(null=True)  # the graph's runtime context, as far as the proposer gave it
    guarded = JsonText(default=dict)  # the nodes whose effects all go through the ledger, with the tools that do
    plan = PrivateJson(default=dict)  # the preflight that the approver saw
    started = models.BooleanField(default=False)  # from here on, the agent's code may have had effects
    started_at = models.FloatField(default=0)
    paused_at = models.CharField(max_length=32, default="")  # the fingerprint, if it was stopped between two steps
    stopped_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    steps = PrivateJson(default=list)  # those that it made


class Member(models.Model):
    """A member is one thread of a batch. It waits until it gets a repair or a resume, or is left out."""

    batch = models.ForeignKey(Batch, models.CASCADE, related_name="members")
    thread_id = AnyText()
    head_id = AnyText()
    left_out = PrivateText(default="")
    context = PrivateJson(null=True, default=None)  # the runtime context of its resume
    repair = models.ForeignKey(Repair, models.PROTECT, null=True, related_name="+")
    resume = models.ForeignKey(Resume, models.PROTECT, null=True, related_name="+")

    @property
    def encrypted_with(self) -> str:
        return self.batch.encrypted_with

    @property
    def record(self) -> Repair | Resume | None:
        return self.repair or self.resume


class QuarantineState(models.TextChoices):
    ACTIVE = "active"
    RELEASING = "releasing"  # a worker still has to tell the ledger and the fence
    RELEASED = "released"


class Quarantine(Record):
    """A quarantine stops a thread's resumes at once. A worker then tells the ledger and the fence of it."""

    # It becomes active again, with a message, when the source could not be told.
    transitions = {
        QuarantineState.ACTIVE: [QuarantineState.ACTIVE, QuarantineState.RELEASING, QuarantineState.RELEASED],
        QuarantineState.RELEASING: [QuarantineState.ACTIVE, QuarantineState.RELEASED],
    }

    state = state_field(QuarantineState)
    key = models.CharField(max_length=32)  # of the database and the thread
    reason = AnyText()
    reaches = JsonText(default=list)  # `sdk` and `fence`, once they know of it

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["key"], condition=~Q(state="released"), name="one_quarantine_a_thread")
        ]


class FenceChangeState(models.TextChoices):
    QUEUED = "queued"
    APPLIED = "applied"
    REFUSED = "refused"


class FenceChange(Record):
    """This is a request to install or remove a source's database fence. Its `thread_id` is empty."""

    transitions = {
        FenceChangeState.QUEUED: [FenceChangeState.APPLIED, FenceChangeState.REFUSED],
    }

    state = state_field(FenceChangeState)
    install = models.BooleanField()

    @property
    def place(self) -> Place:
        return Place(self.source)


class HoldState(models.TextChoices):
    ACTIVE = "active"
    RELEASED = "released"


class Hold(Record):
    """While a hold is active, retention leaves its thread alone."""

    transitions = {
        HoldState.ACTIVE: [HoldState.RELEASED],
    }

    state = state_field(HoldState)
    store = models.CharField(max_length=32)
    reason = AnyText()


class PruneState(models.TextChoices):
    PLANNING = "planning"
    PROPOSED = "proposed"
    APPROVED = "approved"
    DELETING = "deleting"
    FINISHED = "finished"
    STOPPED = "stopped"  # its run failed after the deleting had begun
    CANCELLED = "cancelled"
    REJECTED = "rejected"
    REFUSED = "refused"
    STALE = "stale"  # the thread that was to be erased had to be spared
    EXPIRED = "expired"


class Prune(Proposal):
    """A prune is a plan of what to delete. With `every`, its approval also stands for the later plans that it makes."""

    transitions = {
        PruneState.PLANNING: [
            PruneState.PROPOSED,
            PruneState.APPROVED,  # a standing policy made it
            PruneState.FINISHED,  # there is nothing to delete
            PruneState.CANCELLED,
            *_GIVEN_UP,
        ],
        PruneState.PROPOSED: [PruneState.APPROVED, PruneState.REJECTED, PruneState.EXPIRED],
        PruneState.APPROVED: [PruneState.DELETING, PruneState.CANCELLED, *_GIVEN_UP],
        PruneState.DELETING: [PruneState.FINISHED, PruneState.STOPPED, PruneState.CANCELLED, PruneState.STALE],
    }

    state = state_field(PruneState)
    store = models.CharField(max_length=32)
    erases = models.BooleanField(default=False)  # the one thread that `thread_id` names, however recent
    older_than = models.CharField(max_length=12, default="")
    keep_last = models.IntegerField(default=0)  # checkpoints of each thread; 0 deletes the thread
    plan = JsonText(default=dict)
    every = models.CharField(max_length=12, default="")
    next_at = models.DateTimeField(null=True)  # set while it is a standing policy
    policy = models.ForeignKey("self", models.PROTECT, null=True, related_name="runs")

    @property
    def place(self) -> Place:
        return Place(self.source, self.thread_id if self.erases else None)


class PlanPart(models.Model):
    """This is a part of a source's threads that one worker plans for a prune. It lasts until the whole plan is made."""

    prune = models.ForeignKey(Prune, models.CASCADE, related_name="parts", db_index=False)
    done = models.BooleanField(default=False)
    due_at = models.DateTimeField(db_default=Now())  # the end of its lease
    thread_ids = JsonText()
    doomed = JsonText(default=list)
    kept = JsonText(default=dict)

    class Meta:
        indexes = [models.Index(fields=["prune", "done", "id"], name="plan_parts_to_take")]


class Doomed(models.Model):
    """This is one thread that a prune plans to delete, as the thread was when the plan was made."""

    prune = models.ForeignKey(Prune, models.CASCADE, related_name="threads")
    thread_id = AnyText()
    stamp = models.CharField(max_length=32)  # of its head and its row counts
    updated_at = models.FloatField()
    checkpoints = models.IntegerField()
    size = models.BigIntegerField()
    outcome = AnyText(default="")  # `deleted`, or why it was spared after all
