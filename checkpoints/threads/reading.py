"""Reads that the API and the command line share. What they return is masked unless it is revealed."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from agentdebug.access import audit
from agentdebug.access.masking import mask, mask_text
from agentdebug.access.models import User
from agentdebug.access.roles import require
from checkpoints.history.diffing import Change
from checkpoints.history.entries import entries
from checkpoints.history.paths import format_path
from checkpoints.history.reader import Reader, batched
from checkpoints.history.rows import Header
from checkpoints.history.values import Path
from checkpoints.threads.index.heads import Summary
from checkpoints.threads.index.listing import Listed

_AUDIT_AGAIN_SECONDS = 600
_audited: dict[tuple[int, str, str], float] = {}


def note_read(user: User, source: str, thread_id: str, *, reveal: bool = False) -> None:
    """Stepping through a thread is one read, not hundreds. Every reveal is recorded."""
    if reveal:
        require(user, "admin", "reveal secrets")
        audit.record(user, "thread.revealed", source=source, thread_id=thread_id)
    elif time.time() - _audited.get((user.pk, source, thread_id), 0) > _AUDIT_AGAIN_SECONDS:
        audit.record(user, "thread.read", source=source, thread_id=thread_id)
        if len(_audited) > 10_000:
            _audited.clear()
        _audited[user.pk, source, thread_id] = time.time()


def thread_json(thread: Listed | Summary) -> dict[str, Any]:
    return {
        "thread_id": thread.thread_id,
        "status": thread.status,
        "head_checkpoint_id": thread.head_id,
        "checkpoint_count": thread.checkpoint_count,
        "updated_at": datetime.fromtimestamp(thread.updated_at, UTC).isoformat(),
        "node": thread.node or None,
        "graph": thread.graph or None,
    }


def history(reader: Reader, headers: list[Header], *, values: bool, reveal: bool) -> Iterator[dict[str, Any]]:
    for batch in batched(headers, 500):
        for entry in entries(reader, batch, values=values):
            yield entry if reveal else mask(entry)


def label_of(path: Path) -> str:
    return format_path(tuple(mask_text(key) if isinstance(key, str) else key for key in path))


def change_json(change: Change, *, reveal: bool = False) -> dict[str, Any]:
    if reveal:
        return change.as_json()
    masked = Change(change.kind, change.path, mask(change.old, change.path), mask(change.new, change.path))
    return {**masked.as_json(), "path": label_of(change.path)}
