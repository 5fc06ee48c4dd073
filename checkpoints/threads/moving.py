"""Remembers the steps of a long thread that is in use, so that examining it again reads only the new ones.

The checks still judge the whole history, as a later step can change what an earlier one means.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from checkpoints.doctor.case import Case
from checkpoints.history.memo import Memo
from checkpoints.history.storage.rows import Rows
from checkpoints.sources.sql.rows import SqlRows
from checkpoints.threads.remembered import Remembered

_ROOM = 64 * 2**20
_IN_USE_SECONDS = 15 * 60
_SHORT = 40  # checkpoints; so few are examined in little more time than it takes to tell that they have not changed

_memos: Remembered[tuple[Memo, str]] = Remembered(_ROOM)


def is_long(case: Case) -> bool:
    return case.extent.checkpoints + sum(case.subgraphs.sizes.values()) > _SHORT or bool(case.large_keys)


@contextmanager
def reading_only_the_new(rows: Rows, store_key: str, case: Case) -> Iterator[None]:
    """Gives the case a memo for the block, which should be the first to look at its steps."""
    if not isinstance(rows, SqlRows) or case.idle_seconds > _IN_USE_SECONDS or case.extent.skewed or not is_long(case):
        yield
        return
    key = store_key, case.thread_id
    earlier, was = _memos.get(key) or (None, "")
    before, now = rows.stamps(case.thread_id, [earlier.head_id if earlier else "", case.head.id])
    memo = case.memo = Memo(case.head.id, _ROOM, earlier if was == before else None)
    yield
    if case.reader.decoder.met_encryption or not now:
        _memos.drop(key)
    else:
        _memos.put(key, (memo, now), memo.size)
