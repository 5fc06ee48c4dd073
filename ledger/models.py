from django.db import models

from agentdebug.approvals.models import Proposal
from agentdebug.core.fields import AnyText, JsonText


class Settlement(Proposal):
    """What is to become of an operation or a held call. Its `reason` is the evidence.

    One that lets a call be sent is proposed and approved. Any other is queued at once. A worker then applies it.
    """

    operation_id = models.CharField(max_length=100, db_index=True)  # or the hold's
    seen = models.CharField(max_length=32, default="")  # how the call stood, so that a later change shows
    outcome = models.CharField(max_length=20)  # a state, a decision, or `lookup`
    result = JsonText(default=None, null=True)  # for the decision `same`: the operation


class Compensation(Proposal):
    operation_id = models.CharField(max_length=100, db_index=True)
    details = AnyText(default="")
