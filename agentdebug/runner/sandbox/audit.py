"""Notes what the agent tries to reach, even if it swallows the error. A weak sandbox has only this to stop it."""

import os
import re
import socket
import subprocess
import sys
from typing import Any

from . import files, native, origins, scopes

_FILE_CHANGES = {"os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "sqlite3.connect"}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}


def watch(scratch: str, *, enforce: bool) -> None:
    """Starts noting connections, file changes and programs. With `enforce`, it also refuses them."""

    def outside(path: Any) -> bool:
        if not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:", os.devnull):
            return False
        place = os.path.realpath(os.fsdecode(path))
        return "__pycache__" not in place and not (place + os.sep).startswith(scratch + os.sep)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.utime" and arguments[-1] == -1:
            os.stat(arguments[0])  # the call is made to do nothing, and Path.touch() relies on its error
            return
        if event.startswith("socket."):
            native.announce(event, arguments)
        if event == "socket.getaddrinfo":
            attempt = f"connect to {arguments[0]}:{arguments[1]}"
        elif event in ("socket.connect", "socket.sendto"):
            attempt = f"connect to {arguments[1]}"
        elif event == "socket.__new__" and not enforce and _means_to_connect(arguments[1]):
            attempt = "open a network socket"
        elif event == "open" and arguments[2] & files.WRITE_FLAGS and outside(arguments[0]):
            attempt = f"write {os.fsdecode(arguments[0])}"
        elif event in _FILE_CHANGES and outside(arguments[0]) and arguments[-1] in (-1, None, arguments[0]):
            attempt = f"change {os.fsdecode(arguments[0])}"
            if event == "os.mkdir" and os.path.isdir(arguments[0]):
                return
        elif event in _PROGRAMS and (enforce or event == "os.system" or _stops_at("start")):
            attempt = f"start {arguments[0]!r}"
        else:
            return
        if not origins.called_from(files.LOGGERS):
            scopes.note(attempt)
        if enforce:
            raise PermissionError(f"The sandbox does not let a fork {attempt}.")

    sys.addaudithook(hook)
    _watch_programs()


def _means_to_connect(family: int) -> bool:
    """Tells whether a new socket is meant to connect.

    The kernel refuses a socket before it has an address. But libraries also make one to see what the system supports.
    """
    scope, frame = scopes.active(), origins.caller(["socket"])
    if scope is None or frame is None or any(action.startswith("connect") for action in scope.blocked):
        return False
    meant = origins.in_project(frame) or bool(re.search("connect|send|socket$", frame.f_code.co_name))
    return family in (-1, socket.AF_INET, socket.AF_INET6) and meant


def _stops_at(verb: str) -> bool:
    return (scope := scopes.active()) is not None and verb in scope.stops_at


def _watch_programs() -> None:
    """Notes each program that fails, since a program raises no audit event when the kernel refuses it something."""
    wait = subprocess.Popen.wait

    def waited(process: Any, *arguments: Any, **options: Any) -> int:
        if status := wait(process, *arguments, **options):
            name = process.args if isinstance(process.args, str) else process.args[0]
            scopes.note(f"run {name}, which failed in the sandbox")
        return status

    subprocess.Popen.wait = waited  # type: ignore[method-assign,assignment]
