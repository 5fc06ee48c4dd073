from django.db import models

from agentdebug.access.records import Record
from agentdebug.fields import AnyText, JsonText


class Settlement(Record):
    """What a person found out about an operation: queued here, then applied to the ledger by a worker."""

    operation_id = models.CharField(max_length=100, db_index=True)
    seen_deadline = models.FloatField()  # moves with each attempt, so it tells whether one was made since
    outcome = models.CharField(max_length=20)
    result = JsonText(default=None, null=True)
    evidence = AnyText()
