"""Lets pages go first: before background work and long requests in their interpreter, and before workers on a host."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LONGEST_WAIT_SECONDS = 0.2  # steady traffic slows the work down, and never stops it
_LONG_AFTER_SECONDS = 0.1  # of a request's own CPU time
_LARGE_BYTES = 4 * 2**20
_TURN_SECONDS = 0.02  # for which a long request works between two waits
_SWITCH_SECONDS = 0.001  # by default a page waits five times as long after each query, where another thread is busy
_NICENESS = 5  # mild, as a worker must still renew its leases on a busy host


class _Request(threading.local):
    """How far the request of this thread has got."""

    began = 0.0  # by the thread's CPU clock
    turn_ends = math.inf  # by the wall clock, which is cheaper to read


_own = _Request()
_changed = threading.Condition()
_pages: set[int] = set()  # the threads that serve a request which is not long yet


@contextmanager
def serving(*, may_pause: bool = False) -> Iterator[None]:
    """Marks the time in which a request is served. With `may_pause`, it gives way in `share` once it is long."""
    _own.began = time.thread_time()
    _own.turn_ends = time.monotonic() + _LONG_AFTER_SECONDS if may_pause else math.inf
    _pages.add(threading.get_ident())
    try:
        yield
    finally:
        _own.turn_ends = math.inf
        _leave()


def share() -> None:
    """Lets the pages that are being served go first, if this thread's request is long. Call it often in long work.

    Python runs one thread at a time, and a page hands over its turn with each query. So beside a thread that never
    waits, a page takes many times as long.
    """
    if time.monotonic() < _own.turn_ends:
        return
    if time.thread_time() - _own.began > _LONG_AFTER_SECONDS:
        _leave()
        give_way()
    _own.turn_ends = time.monotonic() + _TURN_SECONDS


def has_read(size: int) -> bool:
    """Says that this thread's request has read a value of this size. Returns whether that alone makes it long."""
    if large := size > _LARGE_BYTES and _own.turn_ends < math.inf:
        _own.began, _own.turn_ends = -math.inf, 0
        share()
    return large


def give_way() -> None:
    """Waits briefly for the pages that are being served. Never call it in a transaction, which a page may wait for."""
    with _changed:
        _changed.wait_for(lambda: not _pages, _LONGEST_WAIT_SECONDS)


def switch_often() -> None:
    """Makes the threads of this process take shorter turns."""
    sys.setswitchinterval(_SWITCH_SECONDS)


def step_back() -> None:
    """Lowers this process's priority. Call it before it starts threads: on Linux, each has its own."""
    with suppress(OSError):
        os.nice(_NICENESS)


def _leave() -> None:
    with _changed:
        _pages.discard(threading.get_ident())
        _changed.notify_all()
