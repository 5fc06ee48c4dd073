"""`serve --processes`: the command holds the port, and keeps that many processes answering on it."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from agentdebug import config
from agentdebug.cli import output, shutdown, webserver
from agentdebug.cli.startup import start
from agentdebug.core.errors import Problem, Unavailable

_RESTART_SECONDS = 1
_GIVE_UP_SECONDS = 10
logger = logging.getLogger(__name__)


class WebProcesses:
    def __init__(self, listener: socket.socket, count: int, drain_seconds: int) -> None:
        self._listener, self._orders = listener, (config.sources(), drain_seconds)
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._pipes: dict[subprocess.Popen[bytes], Connection] = {}
        first = [self._launch() for _ in range(count)]
        for process in first:
            if problem := self._why_not_ready(process):
                raise Unavailable(f"A web process could not start. {problem}")
        self._answering, self._last_loss = set(first), 0.0
        self._keepers = [threading.Thread(target=self._keep, args=[process], daemon=True) for process in first]
        for keeper in self._keepers:
            keeper.start()

    def _launch(self) -> "subprocess.Popen[bytes]":
        ours, theirs = Pipe()
        files = self._listener.fileno(), theirs.fileno()
        code = f"from {__name__} import answer; answer{files}"
        with theirs:  # in a session of its own, it misses Ctrl-C and gets a full share of the processor
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code], stdin=subprocess.DEVNULL, pass_fds=files, start_new_session=True
            )
        self._pipes[process] = ours
        with suppress(OSError):
            ours.send(self._orders)
        return process

    def _why_not_ready(self, process: "subprocess.Popen[bytes]") -> str:
        try:
            return str(self._pipes[process].recv())
        except (EOFError, OSError):
            return f"It ended with status {process.wait()}."

    def _keep(self, process: "subprocess.Popen[bytes]") -> None:
        while True:
            status = process.wait()
            if process in self._answering:
                self._last_loss = time.monotonic()
                self._answering.remove(process)
            self._give_up_if_deserted()
            if self._stopping.wait(_RESTART_SECONDS):
                return
            logger.warning("Web process %s ended with status %s. Another is starting.", process.pid, status)
            with self._lock:
                if self._stopping.is_set():
                    return
                try:
                    ended, process = process, self._launch()
                except OSError as error:
                    logger.error("A web process could not start. %s", error)
                    continue
                self._pipes.pop(ended).close()
            if problem := self._why_not_ready(process):
                logger.error("A web process could not start. %s", problem)
            else:
                self._answering.add(process)

    def _give_up_if_deserted(self) -> None:
        """A port that nobody answers on hangs its clients, and a supervisor only restarts what has ended."""
        if not (self._answering or self._stopping.is_set()) and time.monotonic() > self._last_loss + _GIVE_UP_SECONDS:
            logger.error("No web process has been able to start for %s seconds. Stopping.", _GIVE_UP_SECONDS)
            os._exit(1)

    def drain(self, seconds: float) -> None:
        with self._lock:
            self._stopping.set()
            self._listener.close()
        for pipe in self._pipes.values():
            with suppress(OSError):
                pipe.send("drain")
        deadline = time.monotonic() + seconds
        for keeper in self._keepers:
            keeper.join(deadline - time.monotonic())
        for process in self._pipes:  # one that is frozen would keep the port
            process.kill()


def answer(listener_file: int, pipe_file: int) -> None:
    """What each of the processes runs."""
    stop, pipe = shutdown.Stop(), Connection(pipe_file)
    sources, drain_seconds = pipe.recv()
    threading.Thread(target=_obey, args=[pipe, stop], daemon=True).start()
    try:
        with suppress(Unavailable):  # the command found the database in order; while it is down, the answer is 503
            start()
    except Problem as problem:
        _report(pipe, output.plain(problem))
        sys.exit(2)
    config.use_sources(sources)
    drains = webserver.start(socket.socket(fileno=listener_file), shared=True)
    _report(pipe, "")
    stop.wait(drain_seconds, *drains)


def _report(pipe: Connection, problem: str) -> None:
    with suppress(OSError):  # the command has ended meanwhile
        pipe.send(problem)


def _obey(pipe: Connection, stop: shutdown.Stop) -> None:
    """The pipe ends with the command, however that dies, and no process may keep its port then."""
    with suppress(EOFError, OSError):
        while pipe.recv():
            stop.ask()
    os._exit(0)
