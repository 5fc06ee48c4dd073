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
from agentdebug.cli import output, stopping, webserver
from agentdebug.cli.startup import start
from agentdebug.errors import Problem, Unavailable

_RESTART_SECONDS = 1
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


def answer(listener_file: int, pipe_file: int) -> None:
    """What each of the processes runs."""
    stop, pipe = stopping.Stop(), Connection(pipe_file)
    sources, drain_seconds = pipe.recv()
    threading.Thread(target=_obey, args=[pipe, stop], daemon=True).start()
    try:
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


def _obey(pipe: Connection, stop: stopping.Stop) -> None:
    """The pipe ends with the command, however that dies, and no process may keep its port then."""
    with suppress(EOFError, OSError):
        while pipe.recv():
            stop.ask()
    os._exit(0)
