"""Keeps a resume whose worker was given up on from sending anything, should its process live on."""

from contextlib import suppress

from agentdebug.config import SourceConfig
from agentdebug.errors import Problem
from agentdebug.sdk import tables
from ledger import operations

_REVOKED = "revoked"


def grant(source: SourceConfig, thread_id: str, lease: str) -> None:
    """A ledger that we may only read has no fence, which is no reason to refuse the resume."""
    with suppress(Problem), operations.opened(source, write=True) as session:
        if session:
            tables.set_fence(session, thread_id, "lease", lease)


def revoke(source: SourceConfig, thread_id: str) -> None:
    grant(source, thread_id, _REVOKED)


def quarantine_of(source: SourceConfig, thread_id: str) -> str | None:
    with operations.opened(source) as session:
        return tables.fence(session, thread_id)[0] if session else None
