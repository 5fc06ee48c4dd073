"""Stores what the health page remembers. No row holds a thread's id, so an erased thread leaves nothing here."""

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from agentdebug.core.fields import AnyText, JsonText
from checkpoints.threads.models import IndexedThread, SourceIndex


class Survey(models.Model):
    """A survey holds the figures that were read from a source, so that no page or scrape waits for the source."""

    index = models.OneToOneField(SourceIndex, models.CASCADE, primary_key=True)
    due_at = models.DateTimeField(null=True)  # of the next survey, or the end of this one's lease
    open_since = JsonText(default=dict)  # when each unknown operation or held call began, by its id
    bytes = models.BigIntegerField(null=True)
    sized_at = models.FloatField(default=0)
    scan_due_at = models.DateTimeField(null=True)
    scanned_at = models.FloatField(null=True)
    threads = JsonText(default=list)  # [the index's key, bytes]
    channels = JsonText(default=list)  # [name, bytes]
    scan_error = AnyText(default="")


class Sample(models.Model):
    index = models.ForeignKey(SourceIndex, models.CASCADE, db_index=False)
    at = models.BigIntegerField()  # the start of its five minutes
    hourly = models.BooleanField()  # the first of its hour, which is kept for longer
    statuses = JsonText()
    bytes = models.BigIntegerField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["index", "at"], name="one_sample_a_period")]


class Failure(models.Model):
    """Records that a thread was seen to have failed, and later its outcome, whoever moved the thread on."""

    index = models.ForeignKey(SourceIndex, models.CASCADE, db_index=False)
    thread = models.ForeignKey(IndexedThread, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+")
    head_id = AnyText(db_index=True)
    node = AnyText()
    outcome = models.CharField(max_length=20, default="")  # recovered, failed_again or deleted
    ended_at = models.FloatField(null=True)

    class Meta:
        indexes = [models.Index(fields=["index", "ended_at"], name="failures_by_end")]
        constraints = [models.UniqueConstraint(fields=["thread"], condition=Q(outcome=""), name="one_open_failure")]


class Alert(models.Model):
    """An alert is a message for the webhook. Its row stays while its event lasts, so the event is announced once."""

    key = models.CharField(max_length=32, unique=True)
    event = models.CharField(max_length=30)
    source = models.CharField(max_length=64)
    text = AnyText()
    path = AnyText()
    state = models.CharField(max_length=10, default="waiting")  # then delivered or dropped
    attempts = models.IntegerField(default=0)
    due_at = models.DateTimeField(db_default=Now())  # of the next attempt, or the end of this one's lease
    error = AnyText(default="")
    created_at = models.FloatField()

    class Meta:
        indexes = [models.Index(fields=["state", "due_at"], name="alerts_to_send")]
