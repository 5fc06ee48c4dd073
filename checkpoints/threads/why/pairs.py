"""Lays two threads side by side, for the page and the API."""

from typing import Any

from agentdebug.access.models import User
from agentdebug.access.reads import note_read
from agentdebug.masking import mask
from checkpoints.causes.alignment import aligned
from checkpoints.causes.events import Events
from checkpoints.doctor.case import Case
from checkpoints.threads.registry import store_named
from checkpoints.threads.why import stories

_WIDTH = 600


def side_by_side(source: str, left: str, right: str, offset: int, limit: int, *, by: User) -> dict[str, Any]:
    """Returns a page of rows. Each has an event of one thread, or of both."""
    for thread_id in (left, right):
        note_read(by, source, thread_id)
    with store_named(source).read() as reader:
        sides = [Events(Case(reader, thread_id, mask)) for thread_id in (left, right)]
        pairs = aligned(*sides)
        rows = [
            {
                "how": pair.how,
                "left": pair.left and stories.entry_of(sides[0], pair.left, _WIDTH),
                "right": pair.right and stories.entry_of(sides[1], pair.right, _WIDTH),
            }
            for pair in pairs[offset : offset + limit]
        ]
    return {"rows": rows, "total": len(pairs)}
