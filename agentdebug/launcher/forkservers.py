"""Warm interpreters. Copying one takes milliseconds, where starting one and importing LangGraph takes seconds."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentdebug.core.errors import BadInput

RUNNER = Path(__file__).parent.parent / "runner" / "__main__.py"
_IDLE_SECONDS = 1800
_ANSWER_SECONDS = 180


class _Gone(Exception):
    pass


class Nursery:
    def __init__(self, python: Path, environment: dict[str, str]) -> None:
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_ANSWER_SECONDS)
        self._replies, self._lock = self._control.makefile("rb"), threading.Lock()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.users, self.used_at = 0, time.monotonic()
        try:
            self._process = subprocess.Popen(
                [python, RUNNER, str(theirs.fileno())],
                cwd="/",
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise BadInput(f"{python} cannot be started: {error}.") from None
        finally:
            theirs.close()

    def order(self, descriptors: Sequence[int] = (), **order: Any) -> Any:
        text = json.dumps(order).encode()
        try:
            with self._lock:
                socket.send_fds(self._control, [b"%08d" % len(text)], descriptors)
                self._control.sendall(text)
                return None if "preload" in order else json.loads(self._replies.readline())
        except (OSError, ValueError):
            raise _Gone from None

    def last_words(self) -> str:
        self._output.seek(0)
        return self._output.read().decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for resource in (self._replies, self._control, self._output):
            resource.close()


@dataclass
class Child:
    _nursery: Nursery
    _pid: int
    imported: list[str] = field(default_factory=list)  # libraries that the next child should find loaded
    _status: int | None = None

    def ask_to_stop(self) -> None:
        if self._status is None:  # until it is ended here, its id cannot pass to another process
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGUSR1)

    def end(self) -> int:
        """Kills it and all that it started. Gives its exit status, or minus the signal."""
        if self._status is None:
            self._status = -9
            with suppress(_Gone):  # then it ends by itself, when its wire closes
                self._status = self._nursery.order(end=self._pid)["status"]
        return self._status


_lock = threading.Lock()
_warm: dict[str, Nursery] = {}
_all: list[Nursery] = []


@contextmanager
def child(python: Path, environment: dict[str, str], descriptors: Sequence[int], *, shared: bool) -> Iterator[Child]:
    """A runner on these descriptors: its wire and its output. Unless `shared`, its interpreter serves no other."""
    key = _key(python, environment, shared)
    for _ in range(2):
        with _borrowed(key, python, environment, shared) as nursery:
            with suppress(_Gone):
                if pid := nursery.order(descriptors).get("pid"):
                    yield from _tended(nursery, Child(nursery, pid))
                    return
            why = nursery.last_words()
            with _lock:
                if _warm.get(key) is nursery:
                    del _warm[key]
    raise BadInput(f"{python} could not run the runner, which needs Python 3.10 or later. {why}".strip())


def prepare(python: Path, environment: dict[str, str], *, shared: bool) -> None:
    """Starts the interpreter that the next such `child` will use, or keeps it from being closed as idle."""
    with _borrowed(_key(python, environment, shared), python, environment, keep=True):
        pass


def _key(python: Path, environment: dict[str, str], shared: bool) -> str:
    return json.dumps([str(python), environment, shared])


def _tended(nursery: Nursery, running: Child) -> Iterator[Child]:
    try:
        yield running
    finally:
        running.end()
        with suppress(_Gone):
            nursery.order(preload=running.imported)


@contextmanager
def _borrowed(key: str, python: Path, environment: dict[str, str], keep: bool) -> Iterator[Nursery]:
    with _lock:
        if (nursery := _warm.pop(key, None)) is None:
            _all.append(nursery := Nursery(python, environment))
        if keep:
            _warm[key] = nursery
        nursery.users += 1
    try:
        yield nursery
    finally:
        with _lock:
            nursery.users, nursery.used_at = nursery.users - 1, time.monotonic()
        close_unused()


def close_unused() -> None:
    with _lock:
        for key, nursery in list(_warm.items()):
            if not nursery.users and time.monotonic() - nursery.used_at > _IDLE_SECONDS:
                del _warm[key]
        for nursery in [nursery for nursery in _all if not nursery.users and nursery not in _warm.values()]:
            _all.remove(nursery)
            nursery.close()
