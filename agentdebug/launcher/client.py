"""Gives a job to a runner on the agent's interpreter, and talks to it."""

import errno
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
from django.conf import settings

from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.config import SANDBOX_SOURCE, SandboxConfig, SourceConfig
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import BadInput
from agentdebug.launcher import environments, forkservers
from agentdebug.launcher.projects import Project
from agentdebug.masking import MASKED_TEXT, is_secret_key, mask_text
from agentdebug.runner.protocol.jobs import UNCONTAINED_MODES
from agentdebug.runner.protocol.received import Containment
from agentdebug.runs.dispatch import draining
from agentdebug.runs.leases import Claim, HandBack, LeaseLost
from agentdebug.sdk.admission import LEASE

_YIELDING_MODES = ("fork", "series")  # not the checks that a repair or a resume waits for
_OUTPUT_BYTES = 8_000
_ROOM_BYTES = 2**20
_POLL_SECONDS = 0.25
_MAX_STARTS = 40
_TEXTS = ("refusal", "error", "traceback", "output")

Frame = dict[str, Any]


class RunnerRefused(BadInput):
    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class CannotLoad(RunnerRefused):
    """The project does not load, or has no graph for the thread."""


class RunnerStopped(RunnerRefused):
    """The job had begun, and met a limit or died."""


class _StopWatch:
    def __init__(self, stop: Callable[[], bool] | None, grace: float, child: forkservers.Runner | None) -> None:
        self._stop, self._grace, self._child = stop, grace, child
        self._look_at = 0.0
        self._kill_at: float | None = None

    def check(self) -> None:
        now = time.monotonic()
        if self._kill_at is not None:
            if now >= self._kill_at:
                raise RunnerStopped(f"The agent's process was asked to stop, and was killed after {self._grace:g} s.")
        elif self._stop and now >= self._look_at:
            self._look_at = now + _POLL_SECONDS / 2
            if self._stop():
                self._kill_at = now + self._grace
                if self._child:
                    self._child.ask_to_stop()


def blank_job(thread_id: str) -> Frame:
    """For work that starts from no stored thread."""
    unstored = {"thread": {}, "inherited": {}, "layout": "whole", "encrypted": False, "pickled": False}
    return {"thread_id": thread_id, **unstored}


def run_job(
    job: Frame,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_frame: Callable[[Frame], Any] | None = None,
    *,
    folder: Path | None = None,
    stop: Callable[[], bool] | None = None,
    grace: float = 10,
) -> Frame:
    """The runner's result. It waits for `on_frame` to return, and is killed if that raises.

    `folder` holds its scratch, if that is to outlive it. Once `stop` returns true, a production job is asked to end
    at its next step, and any job is killed after `grace` seconds.
    """
    for _ in range(_MAX_STARTS):
        result = _run_once(job, source, project, claim, on_frame, folder, stop, grace)
        if "again" not in result:
            return result
        job = {**job, **result["again"]}  # the project needs another set-up to load, and so a new process
    raise CannotLoad(f"The project did not load in {_MAX_STARTS} tries. Give the settings that it needs with --env.")


def _run_once(
    job: Frame,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_frame: Callable[[Frame], Any] | None,
    folder: Path | None,
    stop: Callable[[], bool] | None,
    grace: float,
) -> Frame:
    _must_have_room(claim)
    production = job["mode"] in UNCONTAINED_MODES
    options = source.production if production else source.sandbox
    job = {
        "context": source.expand(options.context),
        "configurable": source.expand(options.configurable),
        **job,
        "folder": str(project.folder),
        "root": str(project.root),
        "paths": project.paths,
        "aes_key": (aes_key() or b"").decode() if job.get("encrypted", True) else "",
        "serializer": source.production.serializer,
        "store": source.production.store,
        "max_steps": source.sandbox.max_steps,
        # Alone, the one person is waiting for this very job.
        "yields": job["mode"] in _YIELDING_MODES and not settings.EMBEDDED_WORKER,
    }
    with ExitStack() as stack:
        folder = folder or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="agentdebug-", ignore_cleanup_errors=True))
        )
        if production:
            environment = environments.production_environment(source, project)
            job["environment"] = {**environment, **({LEASE: job["lease"]} if "lease" in job else {})}
        else:
            environment = environments.sandbox_environment(source, project, Path(os.devnull))
            job["environment"] = environments.sandbox_environment(source, project, folder / "scratch")
            job["containment"] = _containment(source, project, folder, stack)
        output = stack.enter_context(tempfile.TemporaryFile())
        ours, theirs = map(stack.enter_context, socket.socketpair())
        descriptors = [theirs.fileno(), output.fileno()]
        child = stack.enter_context(forkservers.runner(project.python, environment, descriptors, shared=not production))
        theirs.close()
        result: Frame = {}
        secrets = [value for name, value in environment.items() if is_secret_key(name) and len(value) > 6]
        secrets = [value for value in (*secrets, job["aes_key"]) if "unused" not in value]
        watch = _StopWatch(stop, grace, child if production else None)
        try:
            with suppress(ConnectionError):
                ours.sendall(msgspec.json.encode(job) + b"\n")
                for frame in _frames(ours, output, claim, None if production else source.sandbox, watch):
                    if frame["type"] == "result":
                        result, child.imported = frame, frame["imported"]
                        break
                    if frame["type"] == "next" and frame["result"]:
                        _clean(frame["result"], secrets)
                    reply = on_frame(frame) if on_frame else None
                    ours.settimeout(None)
                    ours.sendall(msgspec.json.encode(reply) + b"\n")
        except RunnerStopped as stopped:
            result = {"refusal": str(stopped), "stopped": True}
        status = child.end()
        ending = f"signal {-status}" if status < 0 else f"exit status {status}"
        result = result or {"refusal": f"The agent's process ended without a result ({ending}).", "stopped": True}
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        result["output"] = output.read().decode(errors="replace")
    # Looked for afresh, as the job may have written new ones.
    fork_id, thread_id = job.get("metadata", {}).get("agentdebug_fork"), job.get("thread", {}).get("id")
    with places.hiding(Place(SANDBOX_SOURCE, fork_id)), places.hiding(Place(source.name, thread_id)):
        result = _clean({**dict.fromkeys(_TEXTS, ""), **result}, secrets)
    if result["refusal"]:
        kind = RunnerStopped if result.get("stopped") else CannotLoad if result.get("cannot_load") else RunnerRefused
        raise kind(result["refusal"], f"{result['traceback']}\n{result['output']}".strip())
    return result


def run_series(
    jobs: Iterator[tuple[Frame, Callable[[Frame], None]]],
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_frame: Callable[[Frame], Any] | None = None,
    **common: Any,
) -> None:
    """Contained jobs in one process. Each comes with a function that takes its result, which may be a `refusal`."""
    waiting: list[tuple[Frame, Callable[[Frame], None]]] = []

    def exchange(frame: Frame) -> Any:
        if frame["type"] != "next":
            return on_frame(frame) if on_frame else None
        if waiting and frame["result"] is None:  # the process was started over for this job
            return waiting[0][0]
        if waiting:
            waiting.pop()[1](frame["result"])
        for job, keep in jobs:
            waiting.append((job, keep))
            return job
        return None

    def leave_if_draining() -> bool:
        if claim and draining.is_set():  # each result is kept as it comes, so another worker can carry on
            raise HandBack
        return False

    while True:
        try:
            run_job({**common, "mode": "series"}, source, project, claim, exchange, stop=leave_if_draining)
            return
        except RunnerRefused as refusal:
            if not waiting:  # no job can be run
                for _, keep in jobs:
                    keep({"refusal": str(refusal), "cannot_load": True})
                return
            waiting.pop()[1]({"refusal": str(refusal)})  # that job took the process with it


def _must_have_room(claim: Claim | None) -> None:
    """A run waits for a full disk. Once begun, the agent's code would fail of it, and be blamed."""
    if claim and shutil.disk_usage(tempfile.gettempdir()).free < _ROOM_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _containment(source: SourceConfig, project: Project, folder: Path, stack: ExitStack) -> Containment:
    (folder / "scratch").mkdir(exist_ok=True)
    canary = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    env_files = environments.env_file_texts(source, project, folder / "scratch")
    for place, cache in (caches := environments.caches()).items():
        if not (link := folder / "scratch" / place).is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(cache)
    return {
        "scratch": str(folder / "scratch"),
        "hidden": [*env_files, *environments.private_files(source)],
        "env_files": env_files,
        "caches": list(caches.values()),
        "canary_port": canary.getsockname()[1],
        "canary_file": str(folder / "canary"),
        "allow_weak": source.sandbox.allow_weak,
        "memory_mb": source.sandbox.memory_mb,
    }


def _frames(
    wire: socket.socket, output: IO[bytes], claim: Claim | None, limits: SandboxConfig | None, watch: _StopWatch
) -> Iterator[Frame]:
    """The runner sends one frame, then waits for our answer. In a series, the limits are for each job."""
    started, printed_before, sent = time.monotonic(), 0, 0
    received = bytearray()
    while not (claim and claim.lost.is_set()):
        watch.check()
        wire.settimeout(_POLL_SECONDS)
        printed = os.fstat(output.fileno()).st_size
        if limits and time.monotonic() - started > limits.seconds:
            raise RunnerStopped(
                f"The agent was stopped after {limits.seconds:g} s, the sandbox's time limit."
                " To allow more, raise seconds in the source's sandbox table."
            )
        if limits and sent + printed - printed_before > limits.output_mb * 2**20:
            raise RunnerStopped(
                f"The agent printed and stored more than {limits.output_mb} MB, the sandbox's output limit."
                " To allow more, raise output_mb in the source's sandbox table."
            )
        try:
            chunk = wire.recv(2**20)
        except TimeoutError:
            continue
        if not chunk:
            return
        received += chunk
        sent += len(chunk)
        if chunk.endswith(b"\n"):
            frame = json.loads(received)
            yield frame
            if frame["type"] == "next":
                started, printed_before, sent = time.monotonic(), printed, 0
            received.clear()
    raise LeaseLost


def _clean(result: Frame, secrets: list[str]) -> Frame:
    """Takes the secrets out of a result's texts, in place."""
    for part in (result, *result.get("findings", ())):
        part.update({key: _without(part[key], secrets) for key in (*_TEXTS, "text") if key in part})
    return result


def _without(text: str, secrets: list[str]) -> str:
    for secret in filter(None, secrets):
        text = text.replace(secret, MASKED_TEXT)
    return mask_text(text.encode(errors="backslashreplace").decode())
