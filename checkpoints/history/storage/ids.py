"""Reads and makes LangGraph's ids.

A checkpoint's id is a version 6 UUID, whose text sorts by time. A task's id is derived from its checkpoint's.
"""

import hashlib
import json
import secrets
import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime

from xxhash import xxh3_128_hexdigest

_UNIX_EPOCH = 0x01B21DD213814000  # in 100 ns ticks since 1582


def _ticks(checkpoint_id: str) -> int | None:
    if len(checkpoint_id) != 36 or checkpoint_id[14] != "6":
        return None
    try:
        return int(checkpoint_id[:8] + checkpoint_id[9:13] + checkpoint_id[15:18], 16)
    except ValueError:
        return None


def _id_at(ticks: int, low: int) -> str:
    return str(uuid.UUID(int=((ticks >> 12) << 16 | 0x6000 | ticks & 0xFFF) << 64 | low))


def time_of(checkpoint_id: str) -> datetime | None:
    """Returns the time at which a checkpoint's id was made, or None if it is no version 6 UUID."""
    ticks = _ticks(checkpoint_id)
    return None if ticks is None else datetime.fromtimestamp((ticks - _UNIX_EPOCH) / 1e7, UTC)


def first_id_at(unix_seconds: float) -> str:
    """Returns the smallest id that a checkpoint made at this time could have."""
    return _id_at(int(unix_seconds * 1e7) + _UNIX_EPOCH, 0)


def id_after(head_id: str) -> str:
    """Returns a new id that sorts after `head_id`, even if our clock is behind that of its writer."""
    ticks = max(time.time_ns() // 100 + _UNIX_EPOCH, (_ticks(head_id) or 0) + 1)
    return _id_at(ticks, 1 << 63 | secrets.randbits(48))


def python_task_id(checkpoint_id: str, checkpoint_format: int, parts: Sequence[str]) -> str:
    seed = uuid.UUID(checkpoint_id).bytes + "".join(parts).encode()
    if checkpoint_format > 1:
        digits = xxh3_128_hexdigest(seed)
    else:
        digits = hashlib.sha1(seed, usedforsecurity=False).hexdigest()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


def javascript_task_id(checkpoint_id: str, parts: Sequence[str | list[str]]) -> str:
    name = json.dumps(parts, separators=(",", ":"), ensure_ascii=False)
    return str(uuid.uuid5(uuid.UUID(checkpoint_id), name))
