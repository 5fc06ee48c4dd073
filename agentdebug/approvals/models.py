from django.db import models

from agentdebug.access.models import User
from agentdebug.access.records import Record
from agentdebug.fields import AnyText


class Proposal(Record):
    """Something that needs a second person. While `proposed`, its digest stands for exactly what they see."""

    reason = AnyText()
    digest = models.CharField(max_length=64, default="")
    expires_at = models.DateTimeField(null=True)
    decided_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    decided_at = models.DateTimeField(null=True)

    class Meta:
        abstract = True
