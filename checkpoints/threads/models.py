"""The thread index, and people's marks. The index can be rebuilt from the sources, apart from what is muted."""

from django.conf import settings
from django.db import models

from agentdebug.core.encryption import PrivateJson, PrivateText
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

    def lock(self) -> None:
        """Keeps other workers from the index's ranges and groups until this transaction ends."""
        list(SourceIndex.objects.filter(pk=self.pk).select_for_update(no_key=True).values_list("pk"))


class Range(models.Model):
    """Some threads that one worker at a time lists or examines.

    The threads to list are named here. A thread to examine has the range's `stamp` as its `examine_at`, so whatever
    makes it due again also takes it out of the range, and a result that is out of date is never stored.
    """

    index = models.ForeignKey(SourceIndex, models.CASCADE, db_index=False)
    due_at = models.DateTimeField()  # the end of its lease
    failed = models.BooleanField(default=False)
    unlisted = models.IntegerField(default=0)  # the number of `thread_ids`
    thread_ids = JsonText(default=list)

    class Meta:
        indexes = [models.Index(fields=["index", "due_at", "unlisted"], name="ranges_by_lease")]

    @property
    def stamp(self) -> float:
        return -float(self.pk)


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
    summary = AnyText(default="")  # the error or the question at which it stands
    details = JsonText(default=dict)  # its profile as JSON; empty until it is examined
    checkpoint_count = models.IntegerField()  # of the root namespace
    all_checkpoints = models.IntegerField()
    all_writes = models.IntegerField()
    updated_at = models.FloatField()
    problems = models.IntegerField(default=0)
    undecodable = models.BooleanField(null=True)  # some value of its latest state; None until it is examined
    # What the slower passes still owe it.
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
            models.Index(fields=["index", "updated_at"], condition=models.Q(code_due=True), name="threads_to_check"),
            models.Index(fields=["index", "node"], condition=models.Q(status="failed"), name="threads_failed_at"),
            models.Index(fields=["index"], condition=models.Q(undecodable=True), name="threads_undecodable"),
        ]


class ThreadText(models.Model):
    """A thread's words in their order, against which a quoted phrase is checked."""

    thread = models.OneToOneField(IndexedThread, models.CASCADE, primary_key=True)
    words = models.TextField()


class FilterValue(models.Model):
    """A value that a filter of the thread list offers, such as the name of a tool."""

    index = models.ForeignKey(SourceIndex, models.CASCADE, db_index=False)
    label = models.CharField(max_length=32)  # the word under which the text index has its threads
    kind = models.CharField(max_length=12)
    value = AnyText()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["index", "label"], name="one_row_a_filter_value")]


class Spending(models.Model):
    """What one node of a thread used of one model on one day."""

    index = models.ForeignKey(SourceIndex, models.CASCADE, db_index=False)
    thread = models.ForeignKey(IndexedThread, models.CASCADE)
    day = models.CharField(max_length=10)  # in UTC, as in 2026-03-01; empty if the source has no times
    model = AnyText()
    node = AnyText()
    calls = models.IntegerField()
    input_tokens = models.BigIntegerField()
    output_tokens = models.BigIntegerField()
    cached_tokens = models.BigIntegerField()
    known_cost_usd = models.FloatField()
    unpriced_calls = models.IntegerField()

    class Meta:
        indexes = [models.Index(fields=["index", "day"], name="spending_by_day")]


class DroppedThread(models.Model):
    """A thread that has left the index. Its text may be in SQLite's file until an erasure rewrites that."""

    index = models.ForeignKey(SourceIndex, models.CASCADE, db_index=False)
    key = models.CharField(max_length=32, db_index=True)


class _Occupied(models.Manager["Group"]):
    def get_queryset(self) -> models.QuerySet["Group"]:
        return super().get_queryset().filter(count__gt=0)


class Group(models.Model):
    """A set of findings that differ only in ids and numbers. It keeps its figures, so the inbox need not count."""

    index = models.ForeignKey(SourceIndex, models.CASCADE)
    key = models.CharField(max_length=32)
    kind = models.CharField(max_length=40)
    severity = models.CharField(max_length=8, default="problem")
    node = AnyText()
    text = AnyText()  # the finding of its latest thread
    count = models.IntegerField(default=0)
    began = models.FloatField(default=0)
    latest = models.FloatField(default=0)
    hours = JsonText(default=list)  # [hour since 1970, threads last active in it]
    muted_at_count = models.IntegerField(null=True)
    stale = models.BooleanField(db_default=False)  # its figures have yet to be counted again

    objects = _Occupied()
    with_emptied = models.Manager["Group"]()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["index", "key"], name="one_row_a_group")]
        indexes = [models.Index(fields=["index", "latest"], name="groups_by_time")]


class Sighting(models.Model):
    """Records that one thread has the finding of one group."""

    group = models.ForeignKey(Group, models.CASCADE, db_index=False)
    thread = models.ForeignKey(IndexedThread, models.CASCADE)
    at = models.FloatField()  # when the thread was last active
    began = models.FloatField(default=0)  # when the finding's step was made
    text = AnyText(default="")

    class Meta:
        indexes = [models.Index(fields=["group", "at"], name="sightings_by_time")]
        constraints = [models.UniqueConstraint(fields=["group", "thread"], name="one_sighting_a_thread")]


class MarkVerdict(models.TextChoices):
    GOOD = "good"
    WRONG = "wrong"
    NONE = "none"  # takes the earlier marks back


class Mark(models.Model):
    """What a person, or an application on behalf of its customer, said about a thread."""

    store = models.CharField(max_length=32)  # the key of its `SourceIndex`, which it outlives
    thread = models.CharField(max_length=32)  # the key of its `IndexedThread`
    verdict = models.CharField(max_length=8, choices=MarkVerdict.choices)
    comment = PrivateText(default="")
    encrypted_with = models.CharField(max_length=16, default="")
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        indexes = [models.Index(fields=["store", "thread"], name="marks_by_thread")]
