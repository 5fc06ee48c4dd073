"""Locks this process in the sandbox, where it reads code, writes only scratch, and has no network."""

import glob
import json
import os
import resource
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlparse

from ..errors import Refusal
from ..protocol.received import Containment
from ..protocol.results import Level
from . import audit, files, kernel, keys, origins, scopes

_SYSTEM = ["/usr", "/lib", "/lib64", "/bin", "/nix/store", "/sys/devices/system/cpu", "/sys/fs/cgroup"]
_SYSTEM += [f"/proc/{name}" for name in ("self", "cpuinfo", "meminfo", "stat")]
_SYSTEM += [f"/dev/{name}" for name in ("urandom", "random", "zero")]
_SYSTEM += [f"/etc/{name}" for name in ("ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust")]
_SYSTEM += [f"/etc/{name}" for name in ("localtime", "timezone", "mime.types", "os-release", "passwd", "group")]
_SYSTEM += ["/etc/ld.so.cache", "/etc/alternatives"]


def lock(rules: Containment, project_paths: list[str]) -> Level:
    """Has the kernel confine this process. Returns the level reached: `kernel`, or `weak` if that is allowed."""
    scratch = os.path.realpath(rules["scratch"])
    hidden = {os.path.realpath(path) for path in rules["hidden"]}
    code = [sys.prefix, sys.base_prefix, origins.RUNNER, *sys.path, *_editables(), *project_paths, *rules["caches"]]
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
            f"The sandbox cannot be locked here: {weakness}."
            " To run with only Python's own checks, give --allow-weak-sandbox."
        )
    _limit(rules["memory_mb"])
    return "weak" if weakness else "kernel"


def install_hooks(rules: Containment, level: Level) -> None:
    """Lets ordinary code live within the lock, and records what it tries."""
    scratch = os.path.realpath(rules["scratch"])
    files.Overlay(scratch, {os.path.realpath(file): text for file, text in rules["env_files"].items()}).install()
    audit.watch(scratch, enforce=level == "weak")
    scopes.follow_threads()
    keys.install()


def _limit(memory_mb: int) -> None:
    """Limits the process's memory, and limits each file in scratch to the same size."""
    for kind in (resource.RLIMIT_DATA, resource.RLIMIT_FSIZE):
        with suppress(ValueError, OSError):  # the system's own limit is lower
            resource.setrlimit(kind, (memory_mb * 2**20,) * 2)


def _editables() -> Iterator[str]:
    for entry in sys.path:
        for record in glob.glob(os.path.join(glob.escape(entry), "*.dist-info", "direct_url.json")):
            with open(record, encoding="utf-8") as file:
                origin = json.load(file)
            if origin.get("dir_info", {}).get("editable"):
                yield unquote(urlparse(origin["url"]).path)


def _grant(path: str, hidden: set[str], readable: list[str], listable: list[str]) -> None:
    """Adds a path to the lists. Landlock can only allow, so a folder with a hidden file is granted entry by entry."""
    if path in hidden or os.path.islink(path):
        return
    if not any(secret.startswith(path.rstrip(os.sep) + os.sep) for secret in hidden):
        readable.append(path)
    elif os.path.isdir(path):
        listable.append(path)
        for name in os.listdir(path):
            _grant(os.path.join(path, name), hidden, readable, listable)


def _escape(rules: Containment) -> str:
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
