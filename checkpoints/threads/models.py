"""The thread index. All of it can be rebuilt from the sources, apart from which groups are muted."""

from django.db import models

from agentdebug.core.encryption import PrivateJson
from agentdebug.core.fields import AnyText, JsonText


class SourceIndex(models.Model):
    """The index of one source.

    It is keyed by the source's database, because a name such as `default` can mean another database at each start.
    """

    key = models.CharField(max_length=32, unique=True)
    due_at = models.DateTimeField(null=True)  # of the next refresh, or the end of this one's lease
    marks = JsonText(default=dict)  # where each way of finding changes has got to
    checked_at = models.FloatField(null=True)  # when the source last answered
    error = AnyText(default="")
    read_errors = models.BigIntegerField(db_default=0)  # refreshes that failed, ever
    ledger_errors = models.BigIntegerField(db_default=0)
    counts = JsonText(default=dict)
    graphs = JsonText(default=list)


class ThreadStatus(models.TextChoices):
    """The values of `history.steps.Status`. That module cannot use Django, so they are repeated here."""

    FAILED = "failed"
    INTERRUPTED = "interrupted"
    PENDING = "pending"
    DONE = "done"
    UNREADABLE = "unreadable"


class IndexedThread(models.Model):
    """One thread as the list shows it."""

    index = models.ForeignKey(SourceIndex, models.CASCADE, db_index=False)
    key = models.CharField(max_length=32)
    thread_id = AnyText()
    status = models.CharField(max_length=12, choices=ThreadStatus.choices)
    head_id = AnyText()
    node = AnyText()
    graph = AnyText()
    summary = AnyText(default="")
    checkpoint_count = models.IntegerField()  # of the root namespace
    all_checkpoints = models.IntegerField()
    all_writes = models.IntegerField()
    updated_at = models.FloatField()
    problems = models.IntegerField(default=0)
    undecodable = models.BooleanField(null=True)  # some value of its latest state; None until it is examined
    # What the slower passes still owe it.
    text_due = models.BooleanField(default=True)
    examine_at = models.FloatField(null=True)
    code_due = models.BooleanField(default=False)
    code_report = PrivateJson(null=True, default=None)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["index", "key"], name="one_row_a_thread")]
        indexes = [
            models.Index(fields=["index", "updated_at", "id"], name="threads_by_time"),
            models.Index(fields=["index", "status", "updated_at", "id"], name="threads_by_status"),
            models.Index(fields=["index", "node", "updated_at", "id"], name="threads_by_node"),
            models.Index(fields=["index", "graph", "updated_at", "id"], name="threads_by_graph"),
            models.Index(fields=["index", "checkpoint_count", "id"], name="threads_by_length"),
            models.Index(fields=["index", "examine_at", "-updated_at"], name="threads_to_examine"),
            models.Index(fields=["index", "updated_at"], condition=models.Q(text_due=True), name="threads_to_read"),
            models.Index(fields=["index", "updated_at"], condition=models.Q(code_due=True), name="threads_to_check"),
            models.Index(fields=["index", "node"], condition=models.Q(status="failed"), name="threads_failed_at"),
            models.Index(fields=["index"], condition=models.Q(undecodable=True), name="threads_undecodable"),
        ]


class DroppedThread(models.Model):
    """A thread that has left the index. Its text may be in SQLite's file until an erasure rewrites that."""

    index = models.ForeignKey(SourceIndex, models.CASCADE, db_index=False)
    key = models.CharField(max_length=32, db_index=True)


class _Occupied(models.Manager["Group"]):
    def get_queryset(self) -> models.QuerySet["Group"]:
        return super().get_queryset().filter(count__gt=0)


class Group(models.Model):
    """A set of problems that differ only in ids and numbers. It keeps its figures, so the inbox need not count."""

    index = models.ForeignKey(SourceIndex, models.CASCADE)
    key = models.CharField(max_length=32)
    kind = models.CharField(max_length=40)
    node = AnyText()
    text = AnyText()
    count = models.IntegerField(default=0)
    latest = models.FloatField(default=0)
    hours = JsonText(default=list)  # [hour since 1970, threads last active in it]
    muted_at_count = models.IntegerField(null=True)

    objects = _Occupied()
    with_emptied = models.Manager["Group"]()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["index", "key"], name="one_row_a_group")]
        indexes = [models.Index(fields=["index", "latest"], name="groups_by_time")]


class Sighting(models.Model):
    """Records that one thread has the problem of one group."""

    group = models.ForeignKey(Group, models.CASCADE, db_index=False)
    thread = models.ForeignKey(IndexedThread, models.CASCADE)
    at = models.FloatField()

    class Meta:
        indexes = [models.Index(fields=["group", "at"], name="sightings_by_time")]
        constraints = [models.UniqueConstraint(fields=["group", "thread"], name="one_sighting_a_thread")]
