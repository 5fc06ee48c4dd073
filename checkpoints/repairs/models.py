from django.db import models

from agentdebug.approvals.models import Proposal
from agentdebug.fields import AnyText, JsonText, key_of


class Intervention(Proposal):
    """Something to be done to a production thread, valid only while the thread stays as it was."""

    store = models.CharField(max_length=32)  # which database the source's name stood for
    head_id = AnyText()
    fingerprint = models.CharField(max_length=32)
    graph = AnyText(default="")
    containment = models.CharField(max_length=10, default="")
    details = AnyText(default="")

    class Meta:
        abstract = True

    @property
    def lock(self) -> str:
        return key_of("thread", self.store, self.thread_id)


class Repair(Intervention):
    edits = JsonText(default=list)
    as_node = AnyText(default="")
    checkpoint_id = models.CharField(max_length=36)  # chosen beforehand, so that applying it twice is harmless
    layout = models.CharField(max_length=10)


class Staged(models.Model):
    """The rows that a repair adds, and those that they build on."""

    repair = models.OneToOneField(Repair, models.CASCADE, primary_key=True)
    base = models.BinaryField()
    rows = models.BinaryField()


class Resume(Intervention):
    answers = JsonText(default=dict)  # by interrupt id
    plan = JsonText(default=dict)  # the preflight that the approver saw
    started = models.BooleanField(default=False)  # from here on, the agent's code may have had effects
