"""Lays two threads side by side, for the page and the API."""

from typing import Any

from agentdebug.access.models import User
from agentdebug.access.reads import note_read
from agentdebug.masking import mask
from checkpoints.causes.alignment import aligned
from checkpoints.causes.events import Events
from checkpoints.doctor.case import Case
from checkpoints.threads.registry import source_of
from checkpoints.threads.why import stories

_WIDTH = 600


def side_by_side(
    source: str, left: str, right: str, offset: int, limit: int, *, by: User, right_source: str = ""
) -> dict[str, Any]:
    """Returns a page of rows. Each has an event of one thread, or of both."""
    threads = (source, left), (right_source or source, right)
    for thread in threads:
        note_read(by, *thread)
    with source_of(*threads[0]).read() as one, source_of(*threads[1]).read() as other:
        sides = [Events(Case(one, left, mask)), Events(Case(other, right, mask))]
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
