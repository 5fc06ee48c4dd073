"""The base runs in a process of its own, since its modules have the same names as today's."""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ..protocol import Again, Frame, Refusal, Wire
from ..sandbox import imports, origins
from . import baseline_walk


class BaseProcess:
    """A copy of this process, made under the lock and before any of the project is imported."""

    started: "BaseProcess | None" = None

    def __init__(self, job: Frame, wire: Wire, prepare: Callable[[], None]) -> None:
        """`prepare` is called in the copy, which has no part in the `wire`."""
        ours, theirs = socket.socketpair()
        if os.fork() == 0:
            try:
                ours.close()
                wire.close()
                _serve(theirs, job, prepare)
            finally:
                os._exit(0)
        theirs.close()
        self._socket, self._lines = ours, ours.makefile("rb")
        self._lock = threading.Lock()  # tasks and calls that run side by side ask too
        BaseProcess.started = self

    def ask(self, **question: object) -> Frame:
        """The lessons of a `job`, or the model `request` with a digest. A base that cannot say gives a `refusal`."""
        with self._lock, suppress(OSError, ValueError):
            self._socket.sendall(json.dumps(question).encode() + b"\n")
            reply: Frame = json.loads(self._lines.readline())
            if "again" in reply:
                raise Again(**reply["again"])
            return reply
        return {"refusal": "Its process has ended."}


def _as_base(job: Frame) -> Frame:
    base = job["base"]
    declared, chosen = base["graphs"], job.get("graphs", {}).get("chosen", "")
    graphs = {"declared": declared, "chosen": chosen if chosen in declared or ":" in chosen else ""}
    return {
        **job,
        "folder": base["folder"],
        "paths": base["paths"],
        "graphs": graphs,
        "is_base": True,
        "as_it_ran": True,
    }


def _serve(connection: socket.socket, first: Frame, prepare: Callable[[], None]) -> None:
    base = first["base"]
    os.chdir(base["folder"])
    os.environ["AGENTDEBUG_SCRATCH_LEDGER"] += ".base"
    prepare()
    imports.redirect(os.path.realpath(first["root"]), base["root"])
    origins.set_roots(base["root"], first["root"], *base["paths"])
    requests: Frame = {}
    for line in connection.makefile("rb"):
        question, reply = json.loads(line), {}
        try:
            if "request" in question:
                reply = {"request": requests.get(question["request"])}
            else:
                agent = baseline_walk.load(job := _as_base(question["job"]))
                baseline = baseline_walk.learn(agent, job)
                requests, reply = baseline.requests, {"learnt": baseline.learnt, "graph": agent.name}
        except Again as again:
            reply = {"again": again.changes}
        except Exception as error:
            reply = {"refusal": str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"}
        sys.stdout.flush()
        connection.sendall(json.dumps(reply).encode() + b"\n")
