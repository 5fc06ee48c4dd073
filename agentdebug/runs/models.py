from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from agentdebug.core.fields import AnyText

QUEUES = ("index", "sandbox", "production")
ACTIVE = ("queued", "running")


class Run(models.Model):
    """A run is one piece of work for a worker. The app that lists its kind decides what the work is."""

    kind = models.CharField(max_length=30)
    subject = models.CharField(max_length=64)
    lock = models.CharField(max_length=64)  # active runs never share one
    needs = models.CharField(max_length=64, default="", db_default="")  # a source that its worker must have
    state = models.CharField(max_length=20, default="queued")
    epoch = models.IntegerField(default=0)  # counts claims, so that a replaced worker can tell
    lapses = models.IntegerField(db_default=0)  # claims that were never handed back: their workers died, or have it now
    setbacks = models.IntegerField(db_default=0)  # claims that ended because something was down
    due_at = models.DateTimeField(db_default=Now())  # queued: when a worker may take it; running: the lease's end
    error = AnyText(default="")  # why it failed, or is being tried again
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        indexes = [models.Index(fields=["state", "due_at"])]
        constraints = [models.UniqueConstraint(fields=["lock"], condition=Q(state__in=ACTIVE), name="one_active_run")]


class Worker(models.Model):
    """This row says that a worker process is alive. A worker deletes its row when it stops in good order."""

    id = models.UUIDField(primary_key=True)
    name = models.CharField(max_length=300)
    queues = models.CharField(max_length=100)  # with commas between
    running = models.IntegerField()
    draining = models.BooleanField()
    broker_up = models.BooleanField()
    started_at = models.DateTimeField(db_default=Now())
    seen_at = models.DateTimeField()
