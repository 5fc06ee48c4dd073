"""Approval by a second person: bound to a digest, given once, and only for a while."""

import hashlib
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from agentdebug.access.models import User
from agentdebug.access.roles import deny, require
from agentdebug.approvals.models import Proposal
from agentdebug.errors import BadInput, Conflict

LIFETIME = timedelta(hours=1)


def require_reason(reason: str) -> None:
    if not reason.strip():
        raise BadInput("Give a reason. The approver and the audit log will show it.")


def digest_of(*content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def open_review(proposal: Proposal, after: str, digest: str, **changes: Any) -> None:
    proposal.move([after], "proposed", digest=digest, expires_at=timezone.now() + LIFETIME, **changes)


def expire_if_due(proposal: Proposal) -> None:
    if proposal.state == "proposed" and proposal.expires_at and proposal.expires_at < timezone.now():
        proposal.move(["proposed"], "expired", message="Nobody approved it in time. Propose it again.")


def obstacle(proposal: Proposal, user: User) -> str | None:
    """Why this user cannot approve it."""
    if not user.has_role("approver"):
        return "It takes the approver role to approve this."
    if user.pk == proposal.created_by_id and not settings.SELF_APPROVE:
        return "You proposed this, so another person has to approve it."
    return None


def approve(proposal: Proposal, digest: str, by: User, check: Callable[[], None], then: Callable[[], Any]) -> None:
    """`check` raises if the world has moved on. `then` shares the approval's transaction."""
    name = proposal._meta.model_name
    if reason := obstacle(proposal, by):
        deny(by, f"approve {name} {proposal.pk}", reason)
    _must_be_open(proposal)
    if digest != proposal.digest:
        raise Conflict(f"That is not the digest of this {name}. Look at it again before you approve.")
    check()
    with transaction.atomic():
        if not proposal.move(["proposed"], "approved", by, decided_by=by, decided_at=timezone.now()):
            _must_be_open(proposal)
        if by.pk == proposal.created_by_id:
            proposal.audit(by, "self_approved")
        then()


def reject(proposal: Proposal, note: str, by: User) -> None:
    """Whoever proposed it may withdraw it."""
    role = "operator" if by.pk == proposal.created_by_id else "approver"
    require(by, role, f"reject {proposal._meta.model_name} {proposal.pk}")
    _must_be_open(proposal)
    if not proposal.move(["proposed"], "rejected", by, decided_by=by, decided_at=timezone.now(), message=note):
        _must_be_open(proposal)


def recheck_people(proposal: Proposal) -> None:
    """A role can be taken away between the approval and the act."""
    for user_id, role in ((proposal.created_by_id, "operator"), (proposal.decided_by_id, "approver")):
        user = User.objects.get(pk=user_id or 0)
        if not user.has_role(role):
            raise Conflict(f"{user.name} no longer has the {role} role.")


def _must_be_open(proposal: Proposal) -> None:
    expire_if_due(proposal)
    if proposal.state != "proposed":
        raise Conflict(f"This {proposal._meta.model_name} is {proposal.state}, not waiting for approval.")
