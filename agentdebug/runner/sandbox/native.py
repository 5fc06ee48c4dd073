"""Notices network sockets that Python does not announce, such as those of gRPC or of a library written in Rust.

The kernel asks a watcher about each such socket. The watcher refuses it, and lists the asking thread in shared memory.
It is a process of its own, since native code may ask while it holds Python's lock.
"""

import errno
import fcntl
import mmap
import os
import select
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

ACTION = "connect from native code"

_RECEIVE, _SEND, _REQUEST_BYTES = 0xC0502100, 0xC0182101, 80
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo")
_SLOTS = 4096
_board = memoryview(bytearray(8)).cast("Q")  # a count, and once there is a watcher, a ring of thread ids
# By thread, the count when Python said that it would open one socket, or look a name up, which may take several.
_opening: dict[int, set[int]] = {}
_looking_up: dict[int, int] = {}


def start_watcher(listener: int) -> None:
    """Starts the watcher, which ends with this process. Without it, the kernel refuses the sockets unnoticed."""
    global _board
    # Made here and not on import, or all the runners of one fork server would see each other's sockets.
    _board = memoryview(mmap.mmap(-1, 8 * (1 + _SLOTS))).cast("Q")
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


def announce(event: str, arguments: tuple[Any, ...]) -> None:
    """Notes an audit event in which Python says that it will open a socket."""
    thread = threading.get_native_id()
    if event == "socket.__new__" and arguments[1] in (-1, socket.AF_INET, socket.AF_INET6):
        _opening.setdefault(thread, set()).add(_board[0])
    elif event in _LOOKUPS:
        _looking_up[thread] = _board[0]


def begin() -> int:
    """Returns the count from which sockets are put down to this thread's next piece of work."""
    if _looking_up.get(thread := threading.get_native_id()) == _board[0]:  # that lookup took no socket
        del _looking_up[thread]
    return _board[0]


def unannounced(since: int) -> set[int]:
    """Returns the numbers of the sockets that were asked for after this count, and not by Python."""
    found, last = set(), dict[int, int]()
    for number in range(max(since, _board[0] - _SLOTS), _board[0]):
        thread = _board[1 + number % _SLOTS]
        opened = any(last.get(thread, since - 1) < count <= number for count in list(_opening.get(thread, ())))
        if not opened and _looking_up.get(thread, -1) < since:
            found.add(number)
        last[thread] = number
    return found
