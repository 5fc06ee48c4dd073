from celery import shared_task
from django.apps import apps
from django.utils import timezone

from agentdebug.approvals import review
from agentdebug.approvals.models import Proposal


@shared_task(name="agentdebug.expire_proposals")
def expire_proposals() -> None:
    for model in (model for model in apps.get_models() if issubclass(model, Proposal)):
        for proposal in model.objects.filter(state="proposed", expires_at__lt=timezone.now()):
            review.expire_if_due(proposal)
