"""Every read of a thread passes here. It is checked and audited, and the thread's secrets are masked from then on."""

import time
from functools import partial
from typing import Any

from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.access.places import Place, secrets_of
from agentdebug.access.roles import require
from agentdebug.masking import repeats

_AUDIT_AGAIN_SECONDS = 600
_audited: dict[tuple[int, str, str], float] = {}


def note_read(user: User, source: str, thread_id: str, *, reveal: bool = False, **what: Any) -> None:
    """Checks and audits a read.

    Stepping through a thread is audited as one read. Every reveal is audited, with `what` it showed.
    """
    require(user, "viewer", "read this thread", Place(source, thread_id))
    repeats.hide_too(partial(secrets_of, Place(source, thread_id)))
    if reveal:
        require(user, "reveal", "reveal secrets", Place(source, thread_id))
        audit.record(user, "thread.revealed", source=source, thread_id=thread_id, **what)
    elif time.time() - _audited.get((user.pk, source, thread_id), 0) > _AUDIT_AGAIN_SECONDS:
        audit.record(user, "thread.read", source=source, thread_id=thread_id)
        if len(_audited) > 10_000:
            _audited.clear()
        _audited[user.pk, source, thread_id] = time.time()
