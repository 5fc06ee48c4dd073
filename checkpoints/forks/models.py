import secrets

from django.db import models

from agentdebug.access.records import Record
from agentdebug.fields import AnyText, JsonText

WORKING = ("queued", "running")
WAITING = ("needs_answer", "interrupted")


def new_id() -> str:
    return f"fork-{secrets.token_hex(6)}"


class Fork(Record):
    """A sandbox thread. `source` and `thread_id` name the production thread that it comes from."""

    id = models.CharField(primary_key=True, max_length=20, default=new_id)
    parent = models.ForeignKey("self", models.PROTECT, null=True)  # where it was forked from a fork
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    step = models.IntegerField(null=True)
    layout = models.CharField(max_length=10)
    edits = JsonText(default=list)
    as_node = AnyText(default="")
    fakes = JsonText(default=dict)
    follow = models.BooleanField(default=False)
    answers = JsonText(default=dict)
    # What running it gave.
    steps = JsonText(default=list)
    asks = JsonText(default=list)
    graph = AnyText(default="")
    containment = models.CharField(max_length=10, default="")
    same_as_source = models.BooleanField(null=True)
    details = AnyText(default="")


class Origin(models.Model):
    """What was copied when the fork was made, so that it no longer depends on its source."""

    fork = models.OneToOneField(Fork, models.CASCADE, primary_key=True)
    start = models.BinaryField()
    job = models.BinaryField()


class Batch(models.Model):
    """Rows that the fork wrote. A later row replaces an earlier one with its key."""

    fork = models.ForeignKey(Fork, models.CASCADE)
    rows = models.BinaryField()
