"""Places and releases the holds that keep retention away from a thread."""

from django.db import transaction

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.core.errors import Conflict
from agentdebug.masking import mask_text
from checkpoints.production.common import source_writes
from checkpoints.production.models import Hold, HoldState
from checkpoints.production.retention.lifecycle import must_be_known
from checkpoints.threads.registry import store_named


def place(source: str, thread_id: str, reason: str, *, by: User) -> Hold:
    require(by, "operator", "put a thread on hold", Place(source, thread_id))
    review.require_reason(reason)
    must_be_known(store := store_named(source), thread_id)
    place = {"source": source, "thread_id": thread_id, "store": source_writes.store_key(store)}
    with transaction.atomic():
        hold = Hold.objects.create(**place, state=HoldState.ACTIVE, reason=mask_text(reason.strip()), created_by=by)
        hold.audit(by, "placed", reason=hold.reason)
    return hold


def release(hold: Hold, *, by: User) -> None:
    """Releases a hold. A standing policy may then delete the thread, so only an approver releases another's."""
    require(by, "operator" if by.pk == hold.created_by_id else "approver", f"release hold {hold.pk}", hold.place)
    if not hold.move([HoldState.ACTIVE], HoldState.RELEASED, by):
        raise Conflict("This hold has been released already.")
