"""Tunes a server process for decoding threads."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGE_BYTES = 4 * 2**20


def tune() -> None:
    # Decoding makes many short-lived objects and no cycles. By default, collecting takes a fifth of a page's time.
    gc.freeze()
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":
        # By default, every thread that has read a large checkpoint keeps that much memory for good.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)
        libc.mallopt(_M_ARENA_MAX, 1)  # so that what one thread has freed serves the others
