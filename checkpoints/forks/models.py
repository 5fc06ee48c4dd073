"""The tables of forks, drafts, replays and bisections."""

import secrets
from typing import Self

from django.db import models

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.records import Record, state_field
from agentdebug.config import SANDBOX_SOURCE
from agentdebug.core.encryption import PrivateJson, PrivateText
from agentdebug.core.fields import AnyText, JsonText, escaped
from checkpoints.forks.states import FORK_TRANSITIONS, REPLAY_TRANSITIONS, ForkState, ReplayState

AT_ONCE, ONE_STEP = "^", "*"  # the values of `Fork.until` that name no node


def new_id() -> str:
    return f"fork-{secrets.token_hex(6)}"


def new_revision() -> str:
    return secrets.token_hex(8)


def _copied_from(record: "Fork | Draft") -> tuple[str, str]:
    return (SANDBOX_SOURCE, record.parent_id) if record.parent_id else (record.source, record.thread_id)


class Fork(Record):
    """A copy of a thread that runs in the sandbox. `source` and `thread_id` name the production thread."""

    transitions = FORK_TRANSITIONS

    id = models.CharField(primary_key=True, max_length=20, default=new_id)
    state = state_field(ForkState)
    parent_id = models.CharField(max_length=20, default="")  # where it was forked from a fork, which may be gone
    expires_at = models.DateTimeField(db_index=True)
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    step = models.IntegerField(null=True)
    layout = models.CharField(max_length=10)
    encrypted_with = models.CharField(max_length=16, default="")
    message = PrivateText(default="")
    # What the operator asked for.
    edits = PrivateJson(default=list)
    as_node = AnyText(default="")
    fakes = PrivateJson(default=dict)
    replies = PrivateJson(default=list)  # written in the place of a model's
    follow = models.BooleanField(default=False)
    context = PrivateJson(null=True, default=None)
    live = JsonText(null=True, default=None)
    memory = JsonText(default=list)  # the namespaces of long-term memory that it has a copy of, masked
    base = AnyText(default="")  # a git ref or a folder; empty to have it found
    commit = models.CharField(max_length=64, default="")  # whose code it runs under; empty for today's
    until = AnyText(default="")  # where to pause: AT_ONCE, ONE_STEP, or before a node
    answers = PrivateJson(default=dict)
    interrupt_answers = PrivateJson(default=list)  # those that were used: a digest of the question, and the answer
    # What running it gave.
    steps = PrivateJson(default=list)
    asks = PrivateJson(default=list)
    live_keys = JsonText(default=list)  # the answers that a live model gave
    live_calls = models.IntegerField(default=0)
    graph = AnyText(default="")
    nodes = JsonText(default=list)  # of the graph and of the graphs inside it
    revision = AnyText(default="")  # of the code that last ran it
    containment = models.CharField(max_length=10, default="")
    same_as_source = models.BooleanField(null=True)
    divergence = PrivateJson(null=True, default=None)
    details = PrivateText(default="")
    findings = PrivateJson(default=list)
    base_used = JsonText(default=dict)  # its words and commit, and digests of the code that the fork used

    @classmethod
    def find(cls, pk: str | int) -> Self:
        return super().find(escaped(str(pk)))  # PostgreSQL refuses even to look for NUL

    @property
    def place(self) -> Place:
        """Returns the origin thread. A fork with long-term memory takes that permission too, since it may quote it."""
        return Place(self.source, self.thread_id, ("memory",) if self.memory else ())

    @property
    def copied_from(self) -> tuple[str, str]:
        """Returns the source and the thread that the fork was copied from, which may be another fork."""
        return _copied_from(self)


class Draft(models.Model):
    """What one person has edited of a thread or a fork. `source` and `thread_id` name the production thread."""

    user = models.ForeignKey(User, models.CASCADE, related_name="+")
    key = models.CharField(max_length=32)  # of the source and the thread that it edits
    source = models.CharField(max_length=64)
    thread_id = AnyText()
    parent_id = models.CharField(max_length=20, default="")  # where it edits a fork
    revision = models.CharField(max_length=16, default=new_revision)  # a page sends it back with each button
    expires_at = models.DateTimeField(db_index=True)
    encrypted_with = models.CharField(max_length=16, default="")
    ns = AnyText(default="")
    checkpoint_id = AnyText(default="")  # whose state the edits are about
    edits = PrivateJson(default=list)
    fakes = PrivateJson(default=dict)
    replies = PrivateJson(default=list)
    options = PrivateJson(default=dict)  # the other choices of the fork that it was reopened from
    fork_id = models.CharField(max_length=20, default="")  # that ran it as it is now

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "key"], name="one_draft_a_thread")]

    @property
    def copied_from(self) -> tuple[str, str]:
        """Returns the source and the thread that the draft edits, which may be a fork."""
        return _copied_from(self)


class Origin(models.Model):
    """Holds what was copied when the fork was made, so that the fork does not depend on its source."""

    fork = models.OneToOneField(Fork, models.CASCADE, primary_key=True)
    start = models.BinaryField()
    job = models.BinaryField()
    memory = models.BinaryField(null=True)


class Batch(models.Model):
    """Holds rows that the fork wrote. A later row replaces an earlier one with its key."""

    fork = models.ForeignKey(Fork, models.CASCADE)
    rows = models.BinaryField()


class MemoryWrite(models.Model):
    """Holds what one task put into the fork's own Store, or deleted from it."""

    fork = models.ForeignKey(Fork, models.CASCADE)
    step = models.IntegerField()
    node = AnyText()
    content = PrivateJson()

    @property
    def encrypted_with(self) -> str:
        return self.fork.encrypted_with


class StepDetail(models.Model):
    """Holds a step's model requests, traceback and output, stored like a row of its thread."""

    fork = models.ForeignKey(Fork, models.CASCADE)
    number = models.IntegerField()
    content = PrivateJson()

    @property
    def encrypted_with(self) -> str:
        return self.fork.encrypted_with


class FakeSet(models.Model):
    """A named set of fake tools, which every source of one project can use."""

    project = models.CharField(max_length=32)
    name = models.CharField(max_length=60)
    fakes = JsonText()
    saved_by = models.ForeignKey(User, models.PROTECT, related_name="+")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "name"], name="one_set_a_name")]


class Replay(Record):
    """A run of many threads under today's code. Its own `thread_id` is empty."""

    transitions = REPLAY_TRANSITIONS

    state = state_field(ReplayState)
    expires_at = models.DateTimeField(db_index=True)
    revision = AnyText(default="")
    base = AnyText(default="")  # a git ref or a folder; empty to have each thread's found
    live = models.BooleanField(default=False)

    @property
    def place(self) -> Place:
        return Place(self.source)


class Replayed(models.Model):
    """One thread of a replay. Its `verdict` is empty until the thread has been run."""

    replay = models.ForeignKey(Replay, models.CASCADE)
    lane = models.IntegerField()  # the run that it belongs to
    thread_id = AnyText()
    verdict = models.CharField(max_length=20, default="")
    detail = PrivateText(default="")
    cause = PrivateText(default="")
    base = AnyText(default="")  # in words
    graph = AnyText(default="")
    diff = PrivateJson(null=True, default=None)  # of a changed request, stored like a row of its thread
    checkpoint_id = AnyText(default="")  # from where a fork would show it

    encrypted_with = ""  # set while it is replayed, if its thread is encrypted


class Method(models.TextChoices):
    COMMITS = "commits"
    LIKE = "like"
    STEPS = "steps"


class Bisection(Record):
    """A search for the cause of a thread's outcome, by forks. Its `message` is the conclusion."""

    transitions = REPLAY_TRANSITIONS

    state = state_field(ReplayState)
    expires_at = models.DateTimeField(db_index=True)
    encrypted_with = models.CharField(max_length=16, default="")
    message = PrivateText(default="")
    head_id = AnyText()
    # What the operator asked for.
    method = models.CharField(max_length=10, choices=Method.choices)
    check_name = AnyText()
    check_text = AnyText(default="")  # of the check's file, if that lies outside the project
    commits = AnyText(default="")
    like = AnyText(default="")  # the good thread
    like_head_id = AnyText(default="")
    fakes = PrivateJson(default=dict)
    base = AnyText(default="")
    samples = models.IntegerField()
    max_calls = models.IntegerField()  # live calls of all its forks together; 0 if none is allowed
    by_command = models.BooleanField()
    # What came of it.
    plan = PrivateJson(default=dict)
    live_calls = models.IntegerField(default=0)
    culprit = PrivateJson(null=True, default=None)
    cure_id = models.CharField(max_length=20, default="")  # a fork that ended well, which may be gone

    def trials(self) -> list["Trial"]:
        return list(self.trial_set.select_related("fork").order_by("pk"))


class Trial(models.Model):
    """One fork of a bisection. Its `verdict` is empty until the fork has been judged."""

    bisection = models.ForeignKey(Bisection, models.CASCADE)
    fork = models.OneToOneField(Fork, models.SET_NULL, null=True)
    probe = JsonText()  # what the fork tries
    verdict = models.CharField(max_length=10, default="")
    reason = PrivateText(default="")

    @property
    def encrypted_with(self) -> str:
        return self.bisection.encrypted_with
