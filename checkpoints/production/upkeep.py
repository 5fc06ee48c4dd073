"""Ends the proposals that can no longer be approved, so that lists and counts show only those that wait."""

from contextlib import suppress

from agentdebug.approvals import review
from agentdebug.approvals.models import Proposal
from agentdebug.core.errors import Problem
from checkpoints.production.batches import lifecycle as batches
from checkpoints.production.common import interventions
from checkpoints.production.models import Batch, Intervention, Repair, Resume
from ledger import settlements
from ledger.models import Settlement


def end_if_out_of_date(proposal: Proposal) -> None:
    review.expire_if_due(proposal)
    if proposal.state != "proposed":
        return
    with suppress(Problem):  # a source that does not answer says nothing about its proposals
        if isinstance(proposal, Intervention):
            interventions.bring_up_to_date(proposal)
        elif isinstance(proposal, Batch):
            batches.end_if_stale(proposal)
        elif isinstance(proposal, Settlement):
            settlements.must_be_current(proposal)


def end_all_out_of_date() -> None:
    alone = (model.objects.filter(batch=None) for model in (Repair, Resume))
    for found in (*alone, Batch.objects.all(), Settlement.objects.all()):
        for proposal in found.filter(state="proposed"):
            end_if_out_of_date(proposal)
    for model in (Repair, Resume):  # a batch's own have no expiry, and wait for as long as it does
        orphans = model.objects.filter(state="proposed", batch__state__in=("expired", "rejected"))
        for batch in Batch.objects.filter(pk__in=orphans.values_list("batch", flat=True)):
            batches.withdraw(batch)
