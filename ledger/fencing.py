"""What the SDK is told through the ledger: which threads are quarantined, and which resume may still send."""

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


def give_up_waiting(source: SourceConfig, thread_id: str, since: float) -> None:
    with suppress(Problem), operations.opened(source, write=True) as session:
        if session:
            tables.give_up_waiting(session, thread_id, since)


def set_quarantine(source: SourceConfig, thread_id: str, reason: str | None) -> bool:
    """Whether there is a ledger, through which the SDK learns of it."""
    with operations.opened(source, write=True) as session:
        if session:
            tables.set_fence(session, thread_id, "quarantine", reason and reason.replace("\0", ""))
        return session is not None


def quarantined(source: SourceConfig) -> dict[str, str] | None:
    """The reasons by thread. None where there is no ledger."""
    with operations.opened(source) as session:
        if session is None:
            return None
        return dict(
            session.rows(
                f"SELECT thread_id, quarantine FROM {session.table(tables.FENCES)} WHERE quarantine IS NOT NULL"
            )
        )
