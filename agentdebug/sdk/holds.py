"""Stores the calls that were held instead of sent, and what a person decided about each.

A hold starts as `open`. A person moves it to `same` (it repeats an earlier operation), `new` (it is to be sent) or
`dismissed`. They can change that decision until a call has used it.
"""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from typing import Any

from .tables import HOLDS, Session, Site, columns, insert

DECISIONS = ("same", "new", "dismissed")


@dataclasses.dataclass
class Hold:
    """A row of the table of holds: one call that waits for a person's decision."""

    id: str
    subject: str  # equal for the calls that one decision covers
    kind: str  # `place`, `key` or `approval`
    reason: str
    tool: str
    arguments: str
    candidates: str  # JSON: the operations that it may repeat
    thread_id: "str | None"
    checkpoint_id: "str | None"
    node: "str | None"
    created_at: float
    state: str = "open"
    operation_id: "str | None" = None  # the one that it is the same as
    decided_by: "str | None" = None
    evidence: "str | None" = None
    used: int = 0


def select(session: Session, clause: str, params: Sequence[Any] = ()) -> list[Hold]:
    return [Hold(*row) for row in session.rows(f"SELECT {columns(Hold)} FROM {session.table(HOLDS)} {clause}", params)]


def ensure(
    session: Session, subject: str, kind: str, reason: str, tool: str, arguments: str, candidates: str, site: Site
) -> str:
    """Returns the id of the open hold on this subject, and creates the hold if there is none."""
    for hold in select(session, "WHERE subject = ? AND state = 'open'", [subject]):
        return hold.id
    place = site.thread_id, site.checkpoint_id, site.node
    hold = Hold(f"hold-{uuid.uuid4().hex}", subject, kind, reason, tool, arguments, candidates, *place, time.time())
    insert(session, HOLDS, hold)
    return hold.id


def take_decision(session: Session, subject: str, *, once: bool) -> "Hold | None":
    """Returns the hold on this subject that a person decided as `same` or `new`, and marks it as used.

    Returns None if there is no such hold. With `once`, a decision that was already used does not count.
    """
    decided = "state IN ('same', 'new')"
    for hold in select(session, f"WHERE subject = ? AND {decided}{' AND used = 0' * once}", [subject]):
        # It is read again once it is marked, as a person may just have corrected it.
        session.rows(f"UPDATE {HOLDS} SET used = 1 WHERE id = ? AND {decided}", [hold.id])
        return next(iter(select(session, f"WHERE id = ? AND {decided}", [hold.id])), None)
    return None


def decide(session: Session, hold: Hold, state: str, operation_id: "str | None", by: str, evidence: str) -> bool:
    """Stores a person's decision. Returns False if the hold has been used or decided since it was read."""
    sql = (
        f"UPDATE {session.table(HOLDS)} SET state = ?, operation_id = ?, decided_by = ?, evidence = ?"
        " WHERE id = ? AND state = ? AND used = 0 RETURNING id"
    )
    return bool(session.rows(sql, [state, operation_id, by, evidence, hold.id, hold.state]))
