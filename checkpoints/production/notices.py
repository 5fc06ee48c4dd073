"""All that forks, repairs and quarantine add to a thread's page."""

from typing import Any

from agentdebug.access.models import User
from agentdebug.core.errors import Problem
from agentdebug.web.glances import any_row
from checkpoints.forks import family, visibility
from checkpoints.forks.models import Bisection, Fork
from checkpoints.production import upkeep
from checkpoints.production.common import source_writes
from checkpoints.production.models import Quarantine, Repair, Resume, lock_of
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.sources.stores import Store
from ledger import fences

_LISTED = 8


def there_are_any(store: Store, thread_id: str) -> bool:
    """Says whether the thread has a notice. Most have none, and their pages are spared a request."""
    marks = Quarantine.objects.filter(key=lock_of(source_writes.store_key(store), thread_id)).exclude(state="released")
    if any_row((Repair, Resume, Fork, Bisection), source=store.name, thread_id=thread_id) or marks.exists():
        return True
    try:
        return fences.quarantine_of(store.config, thread_id) is not None
    except Problem:  # the request for them will say what is wrong
        return True


def of_thread(store: Store, thread_id: str, user: User) -> dict[str, Any]:
    its = {"source": store.name, "thread_id": thread_id}
    items = [item for model in (Repair, Resume) for item in model.objects.filter(**its).order_by("-pk")[:_LISTED]]
    items.sort(key=lambda item: item.created_at, reverse=True)
    for item in items:
        upkeep.end_if_out_of_date(item)
    last = next((item for item in items if isinstance(item, Repair) and item.state in ("applied", "superseded")), None)
    if last:
        repairs.bring_up_to_date(last)
    context: dict[str, Any] = {
        "source": store.name,
        "thread_id": thread_id,
        "mark": quarantines.of_thread(store, thread_id),
        "family": Fork.objects.filter(**its).exists() and family.tree(user, store.name, thread_id),
        "bisections": visibility.bisections_for(user).filter(**its)[:_LISTED],
    }
    context |= {"items": items, "overtaken": last if last and last.lost_to_a_writer else None}
    if mark := context["mark"]:
        there = quarantines.protection(store)
        layers = [layer for layer in ("sdk", "fence") if there[layer] and layer not in mark["reaches"]]
        context["telling"] = mark["state"] == "releasing" or (
            there["writes"] and layers and "id" in mark and not mark["message"]
        )
    return context
