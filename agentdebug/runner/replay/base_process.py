"""Runs the baseline in a process of its own, because the base's modules have the same names as today's."""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

from ..errors import Refusal, StartOver
from ..protocol import received
from ..protocol.jobs import BaseCode
from ..protocol.results import Retry
from ..sandbox import imports, origins
from ..wire import Wire
from . import baseline_walk
from .learnt import Learnt, RequestAspects


class BaseQuestion(TypedDict, total=False):
    """Asks the base's process for one of two things."""

    job: received.Fork  # asks what the baseline learns of this job
    request: str  # asks for the model request that has this digest


class BaseReply(TypedDict, total=False):
    """Holds what the base's process was asked for, or says why it cannot tell."""

    learnt: Learnt
    graph: str
    request: RequestAspects | None
    again: Retry
    refusal: str


class BaseProcess:
    """Runs a copy of this process, made after the sandbox is locked and before any of the project is imported."""

    started: "BaseProcess | None" = None

    def __init__(self, base: BaseCode, checkout: str, wire: Wire, prepare: Callable[[], None]) -> None:
        """Starts the copy, which closes its `wire` and calls `prepare`. `checkout` is the root of today's code."""
        ours, theirs = socket.socketpair()
        if os.fork() == 0:
            try:
                ours.close()
                wire.close()
                _serve(theirs, base, checkout, prepare)
            finally:
                os._exit(0)
        theirs.close()
        self._socket, self._lines = ours, ours.makefile("rb")
        self._lock = threading.Lock()  # tasks and calls that run side by side ask too
        BaseProcess.started = self

    def ask(self, question: BaseQuestion) -> BaseReply:
        """Returns the process's reply. Raises `StartOver` if the base needs another set-up to load."""
        with self._lock, suppress(OSError, ValueError):
            self._socket.sendall(json.dumps(question).encode() + b"\n")
            reply: BaseReply = json.loads(self._lines.readline())
            if "again" in reply:
                raise StartOver(reply["again"])
            return reply
        return {"refusal": "The base's process has ended."}


def _as_base(job: received.Fork) -> received.Fork:
    """Returns the job with the base's folders and graphs in place of today's."""
    base = job["base"]
    declared, chosen = base["graphs"], job["graphs"]["chosen"]
    return {
        **job,
        "folder": base["folder"],
        "paths": base["paths"],
        "graphs": {"declared": declared, "chosen": chosen if chosen in declared or ":" in chosen else ""},
        "is_base": True,
        "as_it_ran": True,
    }


def _serve(connection: socket.socket, base: BaseCode, checkout: str, prepare: Callable[[], None]) -> None:
    os.chdir(base["folder"])
    os.environ["AGENTDEBUG_SCRATCH_LEDGER"] += ".base"
    prepare()
    imports.redirect(os.path.realpath(checkout), base["root"])
    origins.set_roots(base["root"], checkout, *base["paths"])
    requests: dict[str, RequestAspects] = {}
    for line in connection.makefile("rb"):
        question: BaseQuestion = json.loads(line)
        reply: BaseReply
        try:
            if "request" in question:
                reply = {"request": requests.get(question["request"])}
            else:
                agent = baseline_walk.load(job := _as_base(question["job"]))
                baseline = baseline_walk.learn(agent, job)
                requests, reply = baseline.requests, {"learnt": baseline.learnt, "graph": agent.name}
        except StartOver as request:
            reply = {"again": request.changes}
        except Exception as error:
            reply = {"refusal": str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"}
        sys.stdout.flush()
        connection.sendall(json.dumps(reply).encode() + b"\n")
