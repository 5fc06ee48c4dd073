"""Sends what the agent writes outside scratch to a copy inside it, and keeps secrets out of its `.env` files."""

import builtins
import io
import os
import pathlib
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import origins, scopes

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
LOGGERS = ("logging", "loguru", "structlog")
_COPIED_BYTES = 256 * 2**20
_open, _os_open, _mkdir, _stat, _connect = io.open, os.open, os.mkdir, os.stat, sqlite3.connect

opened: set[str] = set()
"""The project's data files that have been read."""


class Overlay:
    """Replaces Python's file functions. The kernel's lock still refuses whatever goes around them."""

    def __init__(self, scratch: str, env_files: dict[str, str]) -> None:
        self._scratch, self._env_files = os.path.join(scratch, ""), env_files
        self._copies = os.path.join(scratch, f".written-{os.getpid()}")
        self._diverted: set[str] = set()

    def install(self) -> None:
        patched: dict[str, Any] = {"open": self._os_open, "mkdir": self._mkdir, "stat": self._stat}
        patched |= {name: self._listing(getattr(os, name)) for name in ("listdir", "scandir")}
        vars(os).update(patched)
        builtins.open = io.open = self._open
        sqlite3.connect = sqlite3.dbapi2.connect = self._connect
        if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 has bound these already
            vars(accessor).update(patched, open=self._open)

    def _outside(self, path: Any) -> str:
        """Returns the absolute path, or an empty string for scratch and for what is not a path."""
        if not isinstance(path, str | bytes | os.PathLike):
            return ""
        place = os.path.abspath(os.fsdecode(path))
        return "" if os.path.join(place, "").startswith((self._scratch, "/dev/", "/proc/")) else place

    def _copy_of(self, place: str) -> str:
        return self._copies + place

    def _divert(self, place: str, verb: str) -> str:
        if not origins.called_from(LOGGERS):
            scopes.note(f"{verb} {place}", refused=False)
        copy = self._copy_of(place)
        if place not in self._diverted:
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            with suppress(OSError):  # it is new, or hidden
                if _stat(place).st_size <= _COPIED_BYTES and not origins.called_from(LOGGERS):
                    with _open(place, "rb") as original, _open(copy, "wb") as written:
                        shutil.copyfileobj(original, written)
            self._diverted.add(place)
        return copy

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not (place := self._outside(file)):
            return _open(file, mode, *arguments, **options)
        if set(mode) & set("wax+"):
            return _open(self._divert(place, "write"), mode, *arguments, **options)
        if place in self._diverted:
            return _open(self._copy_of(place), mode, *arguments, **options)
        if (text := self._env_files.get(os.path.realpath(place))) is not None:
            return io.BytesIO(text.encode()) if "b" in mode else io.StringIO(text)
        try:
            stream = _open(file, mode, *arguments, **options)
        except PermissionError:
            if origins.in_project(origins.caller(["pathlib"])):
                scopes.note(f"read {place}")
            raise
        if not place.endswith(".py") and (name := origins.project_name(place)):
            opened.add(name)
        return stream

    def _os_open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: "int | None" = None) -> int:
        if dir_fd is None and (place := self._outside(path)) and (flags & WRITE_FLAGS or place in self._diverted):
            path = self._divert(place, "write") if flags & WRITE_FLAGS else self._copy_of(place)
        return _os_open(path, flags, mode, dir_fd=dir_fd)

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: "int | None" = None) -> None:
        if dir_fd is None and (place := self._outside(path)) and not os.path.exists(place):
            os.makedirs(self._copy_of(place), exist_ok=True)
            return self._diverted.add(place)
        return _mkdir(path, mode, dir_fd=dir_fd)

    def _stat(self, path: Any, **options: Any) -> os.stat_result:
        if self._diverted and options.get("dir_fd") is None and (place := self._outside(path)) in self._diverted:
            path = self._copy_of(place)
        return _stat(path, **options)

    def _listing(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that lists a folder, to note a folder that is hidden or lacks a file the agent wrote."""

        def listed(path: Any = ".") -> Any:
            if not ((place := self._outside(path)) and origins.in_project(origins.caller(["pathlib", "glob", "os"]))):
                return real(path)
            if place in self._diverted or any(os.path.dirname(file) == place for file in tuple(self._diverted)):
                scopes.note(f"read {place}")
            try:
                return real(path)
            except PermissionError:
                scopes.note(f"read {place}")
                raise

        return listed

    def _connect(self, database: Any, *arguments: Any, **options: Any) -> Any:
        name = os.fsdecode(database)
        if name in ("", ":memory:") or name.startswith("file:") or not (place := self._outside(name)):
            return _connect(database, *arguments, **options)
        connection = _connect(self._divert(place, "change"), *arguments, **options)
        connection.set_authorizer(_noting_use(place))
        return connection


def _noting_use(place: str) -> Callable[..., int]:
    """Returns a hook that notes each use of a connection. Nodes use one from import, whose copy may be out of date."""

    def authorise(*_: Any) -> int:
        try:
            scopes.note(f"change {place}", refused=False)
        except scopes.Blocked:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    return authorise
