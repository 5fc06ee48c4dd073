"""Keeps warm interpreters. Copying one takes milliseconds, while starting one and importing LangGraph takes seconds."""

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

from agentdebug.core.errors import BadInput
from agentdebug.runner.protocol.orders import Order, OrderReply

_ENTRY_POINT = Path(__file__).parent.parent / "runner" / "__main__.py"
_IDLE_SECONDS = 1800
_ANSWER_SECONDS = 180


class _Gone(Exception):
    """The fork server has ended, or does not answer."""


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Returns two connected sockets that block. While Celery stops, it sets a default timeout for the whole process."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


class ForkServer:
    """Controls one fork server, which is an interpreter that copies itself for each runner."""

    def __init__(self, python: Path, environment: dict[str, str]) -> None:
        self._control, theirs = socket_pair()
        self._control.settimeout(_ANSWER_SECONDS)
        self._replies, self._lock = self._control.makefile("rb"), threading.Lock()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.users, self.used_at = 0, time.monotonic()
        try:
            self._process = subprocess.Popen(
                [python, _ENTRY_POINT, str(theirs.fileno())],
                cwd="/",
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise BadInput(
                f"{python} cannot be started: {error}. Name the agent's interpreter with --python."
            ) from None
        finally:
            theirs.close()

    def order(self, order: Order, descriptors: Sequence[int] = ()) -> OrderReply:
        """Sends an order with these file descriptors, and returns the reply."""
        text = json.dumps(order).encode()
        try:
            with self._lock:
                socket.send_fds(self._control, [b"%08d" % len(text)], descriptors)
                self._control.sendall(text)
                reply: OrderReply = {} if "preload" in order else json.loads(self._replies.readline())
                return reply
        except (OSError, ValueError):
            raise _Gone from None

    def last_output(self) -> str:
        """Returns the last line that the fork server printed."""
        self._output.seek(0)
        return self._output.read().decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for resource in (self._replies, self._control, self._output):
            resource.close()


@dataclass
class Runner:
    """Controls one runner process."""

    _server: ForkServer
    _pid: int
    imported: list[str] = field(default_factory=list)  # libraries that the next runner should find loaded
    _status: int | None = None

    def ask_to_stop(self) -> None:
        """Asks a resume to stop after its current step."""
        if self._status is None:  # until it is ended here, its id cannot pass to another process
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGUSR1)

    def end(self) -> int:
        """Kills the runner and all that it started. Returns its exit status, or minus the signal."""
        if self._status is None:
            self._status = -9
            with suppress(_Gone):  # then it ends by itself, when its wire closes
                self._status = self._server.order({"end": self._pid})["status"]
        return self._status


_lock = threading.Lock()
_warm: dict[str, ForkServer] = {}
_all: list[ForkServer] = []


@contextmanager
def runner(python: Path, environment: dict[str, str], descriptors: Sequence[int], *, shared: bool) -> Iterator[Runner]:
    """Starts a runner on two descriptors: its socket and its output. Unless `shared`, its fork server is used once."""
    key = _key(python, environment, shared)
    for _ in range(2):
        with _borrowed(key, python, environment, shared) as server:
            with suppress(_Gone):
                if pid := server.order({}, descriptors).get("pid"):
                    yield from _ended_afterwards(server, Runner(server, pid))
                    return
            why = server.last_output()
            with _lock:
                if _warm.get(key) is server:
                    del _warm[key]
    raise BadInput(f"{python} could not run the runner, which needs Python 3.10 or later. {why}".strip())


def prepare(python: Path, environment: dict[str, str], *, shared: bool) -> None:
    """Starts the fork server that the next such runner will use, or keeps it from being closed as idle."""
    with _borrowed(_key(python, environment, shared), python, environment, keep=True):
        pass


def _key(python: Path, environment: dict[str, str], shared: bool) -> str:
    return json.dumps([str(python), environment, shared])


def _ended_afterwards(server: ForkServer, running: Runner) -> Iterator[Runner]:
    """Yields the runner, ends it afterwards, and has the fork server load the libraries that the runner imported."""
    try:
        yield running
    finally:
        running.end()
        with suppress(_Gone):
            server.order({"preload": running.imported})


@contextmanager
def _borrowed(key: str, python: Path, environment: dict[str, str], keep: bool) -> Iterator[ForkServer]:
    """Lends the warm fork server for this key, or a new one. With `keep`, it stays warm for the next caller."""
    with _lock:
        if (server := _warm.pop(key, None)) is None:
            _all.append(server := ForkServer(python, environment))
        if keep:
            _warm[key] = server
        server.users += 1
    try:
        yield server
    finally:
        with _lock:
            server.users, server.used_at = server.users - 1, time.monotonic()
        close_unused()


def close_unused() -> None:
    """Closes the fork servers that have been idle for too long, or that will not be used again."""
    with _lock:
        for key, server in list(_warm.items()):
            if not server.users and time.monotonic() - server.used_at > _IDLE_SECONDS:
                del _warm[key]
        for server in [server for server in _all if not server.users and server not in _warm.values()]:
            _all.remove(server)
            server.close()
