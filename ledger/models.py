from django.db import models

from agentdebug.access.records import Record
from agentdebug.approvals.models import Proposal
from agentdebug.fields import AnyText, JsonText


class Settlement(Record):
    """What is to become of an operation or a held call: queued here, then applied to the ledger by a worker."""

    operation_id = models.CharField(max_length=100, db_index=True)  # or the hold's
    seen_deadline = models.FloatField(default=0)  # moves with each attempt, so it tells whether one was made since
    outcome = models.CharField(max_length=20)  # a state, a decision, or `lookup`
    result = JsonText(default=None, null=True)  # for the decision `same`: the operation
    evidence = AnyText()


class Compensation(Proposal):
    operation_id = models.CharField(max_length=100, db_index=True)
    details = AnyText(default="")
