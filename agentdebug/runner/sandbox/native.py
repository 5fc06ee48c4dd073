"""Notices network sockets that Python does not announce, such as those of gRPC or of a library written in Rust.

The kernel asks a watcher about each such socket. The watcher refuses it, and lists the asking thread in shared memory.
It is a process of its own, since native code may ask while it holds Python's lock.
"""

import errno
import fcntl
import mmap
import os
import select
import struct
import threading
from contextlib import suppress

ACTION = "connect from native code"

_RECEIVE, _SEND, _REQUEST_BYTES = 0xC0502100, 0xC0182101, 80
_SLOTS = 4096
_board = memoryview(mmap.mmap(-1, 8 * (1 + _SLOTS))).cast("Q")  # a count, then a ring of thread ids
_announced: dict[int, int] = {}  # by thread, the count when Python last said that it would open a socket


def start_watcher(listener: int) -> None:
    """The watcher ends with this process. Without it, the kernel refuses the sockets unnoticed."""
    ended, _ = os.pipe()
    try:
        if os.fork() == 0:
            try:
                _watch(listener, ended)
            finally:
                os._exit(0)
    finally:
        os.close(listener)
        os.close(ended)


def _watch(listener: int, ended: int) -> None:
    low, high = sorted((listener, ended))
    for first, last in ((0, low), (low + 1, high), (high + 1, os.sysconf("SC_OPEN_MAX"))):
        os.closerange(first, last)
    events = select.poll()
    for descriptor in (listener, ended):
        events.register(descriptor, select.POLLIN)
    while all(descriptor == listener for descriptor, _ in events.poll()):
        with suppress(FileNotFoundError):  # a signal has interrupted the thread that asked
            request, thread = struct.unpack_from("QI", fcntl.ioctl(listener, _RECEIVE, bytes(_REQUEST_BYTES)))
            _board[1 + _board[0] % _SLOTS] = thread
            _board[0] += 1
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", request, 0, -errno.EPERM, 0))


def announce() -> None:
    _announced[threading.get_native_id()] = count()


def count() -> int:
    return _board[0]


def unannounced(since: int) -> set[int]:
    """The numbers of the sockets that were asked for after this count, by threads that announced none."""
    numbers = range(max(since, count() - _SLOTS), count())
    return {number for number in numbers if _announced.get(_board[1 + number % _SLOTS], -1) < since}
