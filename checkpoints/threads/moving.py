"""Remembers the steps of a long thread that is in use, so that examining it again reads only the new ones.

The checks still judge the whole history, as a later step can change what an earlier one means.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from checkpoints.doctor.case import Case
from checkpoints.history.memo import Memo
from checkpoints.history.storage.rows import Rows
from checkpoints.sources.sql.rows import SqlRows
from checkpoints.threads import remembered

_ROOM = 64 * 2**20
_IN_USE_SECONDS = 15 * 60
_SHORT = 40  # checkpoints; so few are examined in little more time than it takes to tell that they have not changed

_memos = remembered.Remembered[tuple[Memo, str]](_ROOM)


def is_long(case: Case) -> bool:
    return case.extent.checkpoints + sum(case.subgraphs.sizes.values()) > _SHORT or bool(case.large_keys)


def next_whole_reading(case: Case) -> float | None:
    """Returns the Unix time by which every memo of today's steps has expired, if the case was read with one.

    A stamp misses some changes that no saver makes, such as a name that was scrubbed from an old value. What is stored
    of the thread must be made again then.
    """
    return time.time() + remembered.SECONDS + 1 if case.memo and case.memo.builds_on_another else None


@contextmanager
def reading_only_the_new(rows: Rows, store_identity: str, case: Case) -> Iterator[None]:
    """Gives the case a memo for the block, which should be the first to look at its steps."""
    if not isinstance(rows, SqlRows) or case.idle_seconds > _IN_USE_SECONDS or case.extent.skewed or not is_long(case):
        yield
        return
    key = store_identity, case.thread_id
    earlier, was = _memos.get(key) or (None, "")
    before, now = rows.stamps(case.thread_id, [earlier.head_id if earlier else "", case.head.id])
    memo = case.memo = Memo(case.head.id, _ROOM, earlier if was == before else None)
    yield
    if case.reader.decoder.met_encryption or not now:
        _memos.drop(key)
    else:
        _memos.put(key, (memo, now), memo.size)
