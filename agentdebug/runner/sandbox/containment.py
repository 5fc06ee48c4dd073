"""What a sandboxed process may touch: it reads code, writes scratch, and has no network."""

import builtins
import glob
import importlib
import io
import json
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote, urlparse

from ..wire import Frame, Refusal
from . import kernel

blocked: ContextVar["list[str] | None"] = ContextVar("blocked", default=None)
"""Where the running task collects what it was stopped from doing."""

_SYSTEM = ["/usr", "/lib", "/lib64", "/bin", "/nix/store", "/sys/devices/system/cpu", "/sys/fs/cgroup"]
_SYSTEM += [f"/proc/{name}" for name in ("self", "cpuinfo", "meminfo", "stat")]
_SYSTEM += [f"/dev/{name}" for name in ("urandom", "random", "zero")]
_SYSTEM += [f"/etc/{name}" for name in ("ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust")]
_SYSTEM += [f"/etc/{name}" for name in ("localtime", "timezone", "mime.types", "os-release", "passwd", "group")]
_SYSTEM += ["/etc/ld.so.cache", "/etc/alternatives"]
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FILE_CHANGES = {"os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "sqlite3.connect"}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}


def lock(rules: Frame, project_paths: list[str]) -> str:
    """The level reached: `kernel`, or `weak` if that is allowed."""
    scratch = os.path.realpath(rules["scratch"])
    hidden = {os.path.realpath(path) for path in rules["hidden"]}
    code = [sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(__file__)), *sys.path, *_editables(), *project_paths]
    readable: list[str] = []
    listable: list[str] = []
    for root in {os.path.realpath(path) for path in code + _SYSTEM if path}:
        _grant(root, hidden, readable, listable)
    try:
        kernel.restrict(readable, listable, [scratch, os.devnull])
        weakness = _escape(rules)
    except OSError as error:
        weakness = str(error)
    if weakness and not rules["allow_weak"]:
        raise Refusal(
            f"The sandbox cannot be locked here: {weakness}. --allow-weak-sandbox runs with Python's own checks only."
        )
    _limit(rules["memory_mb"])
    _empty(set(map(os.path.realpath, rules["env_files"])))
    _watch(scratch, enforce=bool(weakness))
    _watch_unaudited()
    return "weak" if weakness else "kernel"


def _limit(memory_mb: int) -> None:
    """No file in scratch may be larger than the memory either."""
    for kind in (resource.RLIMIT_DATA, resource.RLIMIT_FSIZE):
        with suppress(ValueError, OSError):  # the system's own limit is lower
            resource.setrlimit(kind, (memory_mb * 2**20,) * 2)


def note(attempt: str) -> None:
    if (attempts := blocked.get()) is not None and attempt not in attempts:
        attempts.append(attempt)


def _watch_unaudited() -> None:
    """Programs, and drivers that connect from C, raise no audit event when the kernel refuses them."""
    wait = subprocess.Popen.wait

    def waited(process: Any, *arguments: Any, **options: Any) -> int:
        if status := wait(process, *arguments, **options):
            name = process.args if isinstance(process.args, str) else process.args[0]
            note(f"run {name}, which failed in the sandbox")
        return status

    def refuse(*_: Any, **__: Any) -> None:
        note("connect to PostgreSQL")
        raise sys.modules["psycopg"].OperationalError("The sandbox does not let a fork connect to PostgreSQL.")

    subprocess.Popen.wait = waited  # type: ignore[method-assign,assignment]
    with suppress(ImportError):
        psycopg = importlib.import_module("psycopg")
        psycopg.Connection._get_connection_params = psycopg.AsyncConnection._get_connection_params = refuse


def _editables() -> Iterator[str]:
    for entry in sys.path:
        for record in glob.glob(os.path.join(glob.escape(entry), "*.dist-info", "direct_url.json")):
            with open(record, encoding="utf-8") as file:
                origin = json.load(file)
            if origin.get("dir_info", {}).get("editable"):
                yield unquote(urlparse(origin["url"]).path)


def _grant(path: str, hidden: set[str], readable: list[str], listable: list[str]) -> None:
    """Landlock can only allow, so a folder that holds a hidden file is granted entry by entry."""
    if path in hidden or os.path.islink(path):
        return
    if not any(secret.startswith(path.rstrip(os.sep) + os.sep) for secret in hidden):
        readable.append(path)
    elif os.path.isdir(path):
        listable.append(path)
        for name in os.listdir(path):
            _grant(os.path.join(path, name), hidden, readable, listable)


def _escape(rules: Frame) -> str:
    """Tries the worker's own listener and file, and says which of them got through."""
    attempts: dict[str, Callable[[], Any]] = {
        "a connection got through": lambda: socket.create_connection(("127.0.0.1", rules["canary_port"]), 2),
        "a file outside scratch could be written": lambda: open(rules["canary_file"], "ab"),  # noqa: SIM115
    }
    for weakness, attempt in attempts.items():
        try:
            attempt().close()
        except OSError:
            continue
        return weakness
    return ""


def _empty(env_files: set[str]) -> None:
    """Code that loads its `.env` on import would crash on an unreadable one. It finds it empty instead."""
    real_open = io.open

    def open_(file: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(file, str | os.PathLike) and os.path.realpath(file) in env_files:
            file = os.devnull
        return real_open(file, *arguments, **options)

    if env_files:
        builtins.open = io.open = open_


def _watch(scratch: str, *, enforce: bool) -> None:
    """Explains what the kernel refuses, even if a node swallows the error. A weak sandbox has only this."""

    def outside(path: Any) -> bool:
        if not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:", os.devnull):
            return False
        place = os.path.realpath(os.fsdecode(path))
        return "__pycache__" not in place and not (place + os.sep).startswith(scratch + os.sep)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.utime" and arguments[-1] == -1:
            os.stat(arguments[0])  # the call is made to do nothing, and Path.touch() relies on its error
            return
        if event == "socket.getaddrinfo":
            attempt = f"connect to {arguments[0]}:{arguments[1]}"
        elif event in ("socket.connect", "socket.sendto"):
            attempt = f"connect to {arguments[1]}"
        elif event == "open" and arguments[2] & _WRITE_FLAGS and outside(arguments[0]):
            attempt = f"write {os.fsdecode(arguments[0])}"
        elif event in _FILE_CHANGES and outside(arguments[0]) and arguments[-1] in (-1, None, arguments[0]):
            attempt = f"change {os.fsdecode(arguments[0])}"
            if event == "os.mkdir" and os.path.isdir(arguments[0]):
                return
        elif event in _PROGRAMS and enforce:
            attempt = f"start {arguments[0]!r}"
        else:
            return
        note(attempt)
        if enforce:
            raise PermissionError(f"The sandbox does not let a fork {attempt}.")

    sys.addaudithook(hook)
