from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from agentdebug.fields import AnyText

ACTIVE = ("queued", "running")


class Run(models.Model):
    """Work for a worker. What it means is up to the app that registered its kind."""

    kind = models.CharField(max_length=30)
    subject = models.CharField(max_length=64)
    lock = models.CharField(max_length=64)  # active runs never share one
    state = models.CharField(max_length=20, default="queued")
    epoch = models.IntegerField(default=0)  # counts claims, so that a replaced worker can tell
    due_at = models.DateTimeField(db_default=Now())  # queued: when to wake a worker again; running: the lease's end
    error = AnyText(default="")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        indexes = [models.Index(fields=["state", "due_at"])]
        constraints = [models.UniqueConstraint(fields=["lock"], condition=Q(state__in=ACTIVE), name="one_active_run")]
