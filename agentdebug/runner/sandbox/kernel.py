"""Applies Landlock and seccomp through ctypes. Both last for the life of the process, and bind its children."""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterable

from . import native

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_SECCOMP = {"x86_64": 317, "aarch64": 277}

# By machine: its audit id, the calls that fail, and the calls that do nothing.
# socket, connect, io_uring_setup | the chmod, chown, utime and xattr families, which Landlock lets through.
_SYSCALLS = {
    "x86_64": (
        0xC000003E,
        (41, 42, 425),
        (90, 91, 268, 452, 92, 93, 94, 260, 132, 235, 261, 280, 188, 189, 190, 197, 198, 199, 463, 466),
    ),
    "aarch64": (0xC00000B7, (198, 203, 425), (52, 53, 452, 54, 55, 88, 5, 6, 7, 14, 15, 16, 463, 466)),
}


def restrict(readable: Iterable[str], listable: Iterable[str], writable: Iterable[str]) -> None:
    """Confines this process to these paths, with no network. Raises OSError where the kernel cannot do that."""
    if sys.platform != "linux" or platform.machine() not in _SYSCALLS:
        raise OSError(f"{sys.platform} on {platform.machine()} has no Landlock and seccomp")
    libc = ctypes.CDLL(None, use_errno=True)
    _call(libc.prctl, _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _filter_syscalls(libc)
    _confine_files(libc, readable, listable, writable)


def _call(function: "ctypes._NamedFuncPointer", *arguments: "int | bytes | None") -> int:
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def _confine_files(
    libc: ctypes.CDLL, readable: Iterable[str], listable: Iterable[str], writable: Iterable[str]
) -> None:
    version = _call(libc.syscall, _CREATE_RULESET, None, 0, 1)
    if version < 3:
        raise OSError("this kernel's Landlock cannot stop a file from being truncated (it needs Linux 6.2)")
    everything = (1 << 15) - 1
    attributes = struct.pack("Q", everything)
    if version >= 6:  # no signals to other processes, no abstract sockets
        attributes += struct.pack("QQ", 0, 3)
    ruleset = _call(libc.syscall, _CREATE_RULESET, attributes, len(attributes), 0)
    grants = ((readable, _EXECUTE | _READ_FILE | _READ_DIR), (listable, _READ_DIR), (writable, everything))
    for paths, rights in grants:
        for path in paths:
            try:
                descriptor = os.open(path, os.O_PATH)
            except OSError:
                continue
            allowed = rights if os.path.isdir(path) else rights & _FILE_RIGHTS
            _call(libc.syscall, _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    _call(libc.syscall, _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _filter_syscalls(libc: ctypes.CDLL) -> None:
    try:
        listener = _install_filter(libc, watched=True)
    except OSError:  # a process has one listener at most, and its container may have it
        _install_filter(libc, watched=False)
    else:
        native.start_watcher(listener)


def _install_filter(libc: ctypes.CDLL, *, watched: bool) -> int:
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, ask, fail_with = 0x7FFF0000, 0x7FC00000, 0x00050000
    architecture, denied, ignored = _SYSCALLS[platform.machine()]
    deny = (answer, 0, 0, fail_with | errno.EPERM)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), deny]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), deny]  # the x32 numbering
    if watched:  # socket() for a network, which its first argument says
        families = [(if_equal, 2, 0, socket.AF_INET), (if_equal, 1, 0, socket.AF_INET6)]
        program += [(if_equal, 0, 5, denied[0]), (load, 0, 0, 16), *families, deny, (answer, 0, 0, ask)]
    for number in denied:
        program += [(if_equal, 0, 1, number), deny]
    for number in ignored:  # copying a file within scratch calls these, and should not fail
        program += [(if_equal, 0, 1, number), (answer, 0, 0, fail_with)]
    program.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    return _call(libc.syscall, _SECCOMP[platform.machine()], _SET_FILTER, _NEW_LISTENER * watched, described)
