"""What a framework that records events has stored of a thread, as rows for a runner.

These rows hold the framework's own form. So a fork's rows and a repair's are told by the code that tells the source's.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Protocol, runtime_checkable

from checkpoints.history.diffs import Change
from checkpoints.history.storage.rows import Blob, Rows, StoredRows

_ID_TIME = "%Y%m%dT%H%M%S.%f"


class Start(NamedTuple):
    """Where a fork begins."""

    moment_id: str  # it may lie before the moment that was asked for, where the framework cannot begin at that one
    rows: StoredRows  # told alone, they give that moment
    record: StoredRows  # what the source went on to do


class Log(Protocol):
    """The stored form of one thread."""

    def branch(self, moment_id: str) -> StoredRows:
        """Returns the rows that tell this moment and the way to it. For the tip of a branch, they are all of it."""

    def start(self, moment_id: str, last_id: str, edits: Sequence[Change]) -> Start:
        """Returns the start of a fork, whose record goes up to `last_id`. Raises `BadInput` for an impossible edit."""

    def derived(self, moment_id: str) -> dict[str, Blob]:
        """Returns the state keys that only the agent's code can tell, if a fork has noted them in these rows."""


@runtime_checkable
class RowsWithLogs(Protocol):
    def log(self, thread_id: str) -> Log | None: ...


def log_of(rows: Rows, thread_id: str) -> Log | None:
    """Returns a thread's log, or None if the thread is LangGraph's or cannot be run."""
    return rows.log(thread_id) if isinstance(rows, RowsWithLogs) else None


def moment_id(time: datetime, key: str) -> str:
    return f"{time:{_ID_TIME}}-{key}"


def time_in(moment_id: str) -> datetime:
    return datetime.strptime(moment_id.partition("-")[0], _ID_TIME).replace(tzinfo=UTC)


def repair_id(head_id: str) -> str:
    """Returns the id for a repair's moment. It sorts after the head, even if our clock is behind that of its writer."""
    return moment_id(max(datetime.now(UTC), time_in(head_id) + timedelta(milliseconds=1)), "repair")
