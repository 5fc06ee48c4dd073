from typing import ClassVar

from django.db import models

from agentdebug.access.models import User
from agentdebug.access.records import Record
from agentdebug.core.fields import AnyText, JsonText


class Proposal(Record):
    """A proposal is a change that needs a second person's approval.

    While its state is `proposed`, its digest stands for exactly what the approver sees.
    """

    approving_role: ClassVar[str] = "approver"

    reason = AnyText()
    digest = models.CharField(max_length=64, default="")
    expires_at = models.DateTimeField(null=True)
    approvals_needed = models.IntegerField(default=1)
    approver_ids = JsonText(default=list)
    decided_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    decided_at = models.DateTimeField(null=True)

    class Meta:
        abstract = True

    @property
    def approvers(self) -> list[User]:
        """Returns the approvers in the order in which they approved, each read afresh from the database."""
        ids = self.approver_ids or ([self.decided_by_id] if self.decided_by_id and self.state != "rejected" else [])
        return sorted(User.objects.filter(pk__in=ids), key=lambda user: ids.index(user.pk))

    @property
    def withdrawn(self) -> bool:
        """Tells whether its own proposer rejected it."""
        return self.state == "rejected" and self.decided_by_id == self.created_by_id

    @property
    def shown_state(self) -> str:
        """Returns the state in a page's words, where only a reviewer rejects. A batch drops what it does not start."""
        if self.state == "rejected" and self.decided_by_id is None:
            return "dropped"
        return "withdrawn" if self.withdrawn else self.state
