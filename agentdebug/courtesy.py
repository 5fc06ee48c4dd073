"""The embedded worker shares its interpreter with the pages, so long background work lets them go first."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT_SECONDS = 0.2  # steady traffic slows the work down, and never stops it

_changed = threading.Condition()
_requests = 0


@contextmanager
def serving() -> Iterator[None]:
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def give_way() -> None:
    """Never call it inside a transaction of our own database, which the page may need."""
    with _changed:
        _changed.wait_for(lambda: not _requests, _LONGEST_WAIT_SECONDS)


def _count(change: int) -> None:
    global _requests
    with _changed:
        _requests += change
        _changed.notify_all()
