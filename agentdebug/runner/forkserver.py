"""Runs the fork server, which imports libraries and never the agent's code. Each job gets a fresh copy of it."""

import gc
import importlib
import json
import os
import signal
import socket
import sys
from contextlib import suppress

from .crewai import preload as crewai
from .jobs import main, runtimes
from .protocol.orders import Order, OrderReply

# Imported outside the sandbox, so only libraries that are known to do nothing as they load.
LIBRARIES = {
    *("langgraph", "langchain", "langchain_core", "langchain_openai", "langchain_anthropic", "langsmith", "deepagents"),
    *("openai", "anthropic", "pydantic", "httpx", "httpx2", "httpcore", "httpcore2", "requests", "psycopg"),
    *("temporalio", "nexusrpc"),
}


def serve(descriptor: int) -> None:
    """Carries out the worker's orders until the worker goes away."""
    control = socket.socket(fileno=descriptor)
    installed, children = _installed(), set()
    with suppress(Exception):  # each job says what is missing
        runtimes.load("whole")
    gc.freeze()
    while (received := _receive(control)) is not None:
        order, descriptors = received
        reply: OrderReply = {}
        if "preload" in order:
            _preload(order["preload"])
            continue
        if "end" in order:
            children.discard(order["end"])
            reply["status"] = _end(order["end"])
        elif _installed() != installed:
            reply["outdated"] = True
        elif pid := os.fork():
            children.add(pid)
            reply["pid"] = pid
        else:
            control.close()
            _become_runner(*descriptors)
        for passed in descriptors:
            os.close(passed)
        with suppress(OSError):
            control.sendall(json.dumps(reply).encode() + b"\n")
    for pid in children:
        _end(pid)
    os._exit(0)


def _receive(control: socket.socket) -> "tuple[Order, list[int]] | None":
    """Returns the next order with its file descriptors, or None once the worker has gone."""
    with suppress(OSError):
        length, descriptors, _, _ = socket.recv_fds(control, 8, 2)
        if length:
            return json.loads(control.recv(int(length), socket.MSG_WAITALL)), descriptors
    return None


def _installed() -> list[int]:
    """Returns a stamp that changes when a package is installed or upgraded."""
    return [
        os.stat(folder).st_mtime_ns for folder in sys.path if folder.endswith("-packages") and os.path.isdir(folder)
    ]


def _preload(modules: list[str]) -> None:
    for name in modules:
        if name.partition(".")[0] in LIBRARIES and "__main__" not in name:
            with suppress(Exception):
                importlib.import_module(name)
    crewai.preload(modules)
    gc.freeze()


def _become_runner(wire: int, output: int) -> None:
    try:
        os.setsid()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        main.main(wire, {*LIBRARIES, "crewai"})
    finally:
        os._exit(70)


def _end(pid: int) -> int:
    """Kills a runner and returns its status. Runners are reaped only here, so the pid cannot be another process's."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
