"""Holds what is known of threads in this process's memory, for a few minutes at most.

So no file or table has any of it, and no process remembers a thread for long after another one has erased it.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Key = tuple[str, str]  # a store's identity, and a thread's id

SECONDS = 300
_all: list["Remembered[Any]"] = []


class Remembered(Generic[T]):
    """Has one value for each thread. When their sizes add up to more than `room`, the oldest go."""

    def __init__(self, room: int, *, expires: bool = True) -> None:
        self._room, self._expires, self._used = room, expires, 0
        self._values: OrderedDict[Key, tuple[T, int]] = OrderedDict()
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        _all.append(self)

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Key) -> T | None:
        return found[0] if (found := self._values.get(key)) else None

    def put(self, key: Key, value: T, size: int = 1) -> None:
        with self._lock:
            self.drop(key)
            if size > self._room:
                return
            self._values[key], self._used = (value, size), self._used + size
            while self._used > self._room:
                self.drop(next(iter(self._values)))
            if self._expires and self._timer is None:
                self._timer = threading.Timer(SECONDS, self.clear)
                self._timer.daemon = True
                self._timer.start()

    def drop(self, key: Key) -> None:
        with self._lock:
            self._used -= self._values.pop(key, (None, 0))[1]

    def clear(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._values, self._used, self._timer = OrderedDict(), 0, None


def forget(store_identity: str, thread_ids: Iterable[str]) -> None:
    """Drops all that this process remembers of these threads."""
    for thread_id in thread_ids:
        for remembered in _all:
            remembered.drop((store_identity, thread_id))
