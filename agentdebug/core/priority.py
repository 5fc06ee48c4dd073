"""Background work lets pages go first: in the interpreter that the embedded worker shares with them, and on a host."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LONGEST_WAIT_SECONDS = 0.2  # steady traffic slows the work down, and never stops it
_NICENESS = 5  # mild, as a worker must still renew its leases on a busy host

_changed = threading.Condition()
_requests = 0


@contextmanager
def serving() -> Iterator[None]:
    """Marks the time in which a page is served."""
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def give_way() -> None:
    """Waits briefly for the pages that are being served. Never call it in a transaction, which a page may wait for."""
    with _changed:
        _changed.wait_for(lambda: not _requests, _LONGEST_WAIT_SECONDS)


def step_back() -> None:
    """Lowers this process's priority. Call it before it starts threads: on Linux, each has its own."""
    with suppress(OSError):
        os.nice(_NICENESS)


def _count(change: int) -> None:
    global _requests
    with _changed:
        _requests += change
        _changed.notify_all()
