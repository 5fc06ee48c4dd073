"""Starts the runner on the agent's interpreter, and talks to it."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from agentdebug.access.masking import MASKED_TEXT, is_secret_key, mask_text
from agentdebug.config import SourceConfig, aes_key
from agentdebug.errors import BadInput
from agentdebug.projects import Project
from agentdebug.runs import environments
from agentdebug.runs.queueing import Claim, LeaseLost

RUNNER = Path(__file__).parent.parent / "runner" / "__main__.py"
SANDBOX_SECONDS = 300
_OUTPUT_BYTES = 8_000
_TEXTS = ("refusal", "error", "traceback", "output")

Frame = dict[str, Any]


class RunnerRefused(BadInput):
    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


def run_job(
    job: Frame,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_frame: Callable[[Frame], Any] | None = None,
) -> Frame:
    """The runner's result. It waits for `on_frame` to return, and is killed if that raises."""
    production = job["mode"] == "resume"
    options = source.production if production else source.sandbox
    job = {
        **job,
        "paths": project.paths,
        "context": source.expand(options.context),
        "configurable": source.expand(options.configurable),
        "aes_key": (aes_key() or b"").decode() if job.get("encrypted", True) else "",
        "serializer": source.production.serializer,
        "store": source.production.store,
    }
    with ExitStack() as stack:
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="agentdebug-", ignore_cleanup_errors=True))
        )
        if production:
            environment = environments.production_environment(source, project)
        else:
            environment = environments.sandbox_environment(source, project, folder / "scratch")
            job["containment"] = _containment(source, project, folder, stack)
        output = stack.enter_context(tempfile.TemporaryFile())
        ours, theirs = map(stack.enter_context, socket.socketpair())
        process = _start(project, environment, theirs, output)
        stack.callback(_kill, process)
        theirs.close()

        result: Frame | None = None
        with suppress(ConnectionError):
            ours.sendall(msgspec.json.encode(job) + b"\n")
            for frame in _frames(ours, claim, None if production else SANDBOX_SECONDS):
                if frame["type"] == "result":
                    result = frame
                    break
                reply = on_frame(frame) if on_frame else None
                ours.settimeout(None)
                ours.sendall(msgspec.json.encode(reply) + b"\n")
        _kill(process)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        result = result or {"refusal": f"The agent's process ended without a result ({_ending(process)})."}
        result["output"] = output.read().decode(errors="replace")
    secrets = [value for name, value in environment.items() if is_secret_key(name) and len(value) > 6]
    for key in _TEXTS:
        result[key] = _without(result.get(key, ""), [*secrets, job["aes_key"]])
    if result["refusal"]:
        raise RunnerRefused(result["refusal"], f"{result['traceback']}\n{result['output']}".strip())
    return result


def _containment(source: SourceConfig, project: Project, folder: Path, stack: ExitStack) -> Frame:
    (folder / "scratch").mkdir()
    canary = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    env_files = environments.env_files(source, project)
    return {
        "scratch": str(folder / "scratch"),
        "hidden": [*env_files, *environments.private_files(source)],
        "env_files": env_files,
        "canary_port": canary.getsockname()[1],
        "canary_file": str(folder / "canary"),
        "allow_weak": source.sandbox.allow_weak,
    }


def _start(
    project: Project, environment: dict[str, str], wire: socket.socket, output: IO[bytes]
) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            [project.python, RUNNER, str(wire.fileno())],
            cwd=project.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[wire.fileno()],
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise RunnerRefused(f"{project.python} cannot be started: {error}.") from None


def _frames(wire: socket.socket, claim: Claim | None, seconds: float | None) -> Iterator[Frame]:
    """The runner sends one frame, then waits for our answer."""
    started = time.monotonic()
    received = bytearray()
    while not (claim and claim.lost.is_set()):
        wire.settimeout(0.25)
        if seconds and time.monotonic() - started > seconds:
            raise RunnerRefused(f"It was stopped after {seconds:g} s, the sandbox's time limit.")
        try:
            chunk = wire.recv(2**20)
        except TimeoutError:
            continue
        if not chunk:
            return
        received += chunk
        if chunk.endswith(b"\n"):
            frame = json.loads(received)
            yield frame
            if frame["type"] == "next":  # the limit is for each thread of a batch
                started = time.monotonic()
            received.clear()
    raise LeaseLost


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _ending(process: "subprocess.Popen[bytes]") -> str:
    code = process.returncode
    return f"signal {-code}" if code < 0 else f"exit status {code}"


def _without(text: str, secrets: list[str]) -> str:
    for secret in filter(None, secrets):
        text = text.replace(secret, MASKED_TEXT)
    return mask_text(text.encode(errors="backslashreplace").decode())
