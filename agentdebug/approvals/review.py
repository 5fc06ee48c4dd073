"""Takes a second person's approval. An approval covers one digest, is given once, and expires."""

import hashlib
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from agentdebug import config
from agentdebug.access.models import User
from agentdebug.access.roles import allowed, deny, require
from agentdebug.approvals.models import Proposal
from agentdebug.config.policy import PolicyConfig
from agentdebug.core.errors import BadInput, Conflict, Expired
from agentdebug.masking import mask_text

_TIME_TO_START = timedelta(minutes=5)  # for an approval that was given at the last moment


def require_reason(reason: str) -> None:
    if not reason.strip():
        raise BadInput("Give a reason. The approver and the audit log will show it.")


def digest_of(*content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def policy_of(source: str) -> PolicyConfig:
    known = config.sources().get(source)
    return (known and known.policy) or config.config().policy


def open_review(proposal: Proposal, after: str, digest: str, **changes: Any) -> None:
    policy = policy_of(proposal.source)
    terms = {
        "expires_at": timezone.now() + timedelta(minutes=policy.expire_minutes),
        "approvals_needed": policy.approvals,
    }
    proposal.move([after], "proposed", digest=digest, **{**terms, **changes})


def _is_overdue(proposal: Proposal) -> bool:
    return bool(proposal.expires_at and proposal.expires_at < timezone.now())


def expire_if_due(proposal: Proposal) -> None:
    if proposal.state == "proposed" and _is_overdue(proposal):
        proposal.move(["proposed"], "expired", message="Nobody approved it in time. Propose it again.")


def obstacle(proposal: Proposal, user: User) -> str | None:
    """Returns the reason why this user cannot approve the proposal, or None if they can."""
    if not allowed(user, proposal.approving_role, proposal.place):
        return f"It takes the {proposal.approving_role} role to approve this."
    if user.pk == proposal.created_by_id and not settings.SELF_APPROVE:
        return "You proposed this, so another person has to approve it."
    return None


def approve(proposal: Proposal, digest: str, by: User, check: Callable[[], None], then: Callable[[], Any]) -> None:
    """Records one person's approval, and marks the proposal as approved once it has enough approvals.

    `check` is called first, and raises if the proposal is out of date. `then` is called in the transaction of the last
    approval.
    """
    if reason := obstacle(proposal, by):
        deny(by, f"approve {proposal.kind} {proposal.pk}", reason, proposal.place)
    _must_be_open(proposal)
    proposal.must_be_readable()
    if digest != proposal.digest:
        raise Conflict(f"That is not the digest of this {proposal.kind}. Look at it again before you approve.")
    check()
    with transaction.atomic():
        proposal.refresh_from_db(from_queryset=type(proposal).objects.select_for_update())
        _must_be_open(proposal)
        if by.pk in proposal.approver_ids:
            raise Conflict(f"You have approved this {proposal.kind} already. It needs another person's approval.")
        approver_ids = [*proposal.approver_ids, by.pk]
        if len(approver_ids) < proposal.approvals_needed:
            proposal.approver_ids = approver_ids
            proposal.save(update_fields=["approver_ids"])
            proposal.audit(by, "approved_in_part", digest=digest)
        else:
            then()  # first: a worker locks its run before the audit log, and the other order could deadlock
            decided = {"decided_by": by, "decided_at": timezone.now(), "approver_ids": approver_ids}
            proposal.move(["proposed"], "approved", by, **decided)
        if by.pk == proposal.created_by_id:
            proposal.audit(by, "self_approved")


def may_reject(proposal: Proposal, user: User) -> bool:
    return allowed(user, _rejecting_role(proposal, user), proposal.place)


def _rejecting_role(proposal: Proposal, user: User) -> str:
    """Returns the role that this user needs to reject the proposal. The proposer needs less, to withdraw it."""
    return "operator" if user.pk == proposal.created_by_id else "approver"


def reject(proposal: Proposal, note: str, by: User) -> None:
    require(by, _rejecting_role(proposal, by), f"reject {proposal.kind} {proposal.pk}", proposal.place)
    _must_be_open(proposal)
    with transaction.atomic():
        moved = proposal.move(["proposed"], "rejected", by, decided_by=by, decided_at=timezone.now(), message=note)
        if moved and proposal.withdrawn:
            proposal.audit(by, "withdrawn")
    if not moved:
        _must_be_open(proposal)


def recheck_people(proposal: Proposal) -> None:
    """Raises if the proposer or an approver has lost their role, or if the policy asks for more approvals."""
    people = [(User.objects.get(pk=proposal.created_by_id), "operator")]
    for user, role in people + [(user, proposal.approving_role) for user in proposal.approvers]:
        if not allowed(user, role, proposal.place):
            raise Conflict(f"{user.name} no longer has the {role} role.")
    must_have_approvals(proposal, policy_of(proposal.source).approvals)


def must_have_approvals(proposal: Proposal, needed: int) -> None:
    if len(proposal.approvers) < needed:
        raise Conflict(f"The policy now asks for {needed} approvals. Propose it again.")


def must_still_hold(proposal: Proposal) -> None:
    """Raises if the approval has expired or its people fail `recheck_people`. Call it just before acting.

    Without this check, work that no worker took in time could be done hours later, with nobody watching.
    """
    if _is_overdue(proposal) and proposal.decided_at and timezone.now() > proposal.decided_at + _TIME_TO_START:
        raise Expired("Its approval expired before a worker took it up, so nothing was done. Propose it again.")
    recheck_people(proposal)


def describe(proposal: Proposal) -> dict[str, Any]:
    plain = ("id", "state", "digest", "source", "created_at", "expires_at", "approvals_needed", "withdrawn")
    return {
        **{name: getattr(proposal, name) for name in plain},
        **{name: mask_text(getattr(proposal, name)) for name in ("reason", "message")},
        "proposed_by": proposal.created_by.name,
        "approved_by": [user.name for user in proposal.approvers],
        "decided_by": proposal.decided_by.name if proposal.decided_by else None,
    }


def _must_be_open(proposal: Proposal) -> None:
    expire_if_due(proposal)
    if proposal.state != "proposed":
        raise Conflict(f"This {proposal.kind} is {proposal.shown_state}, not waiting for approval.")
