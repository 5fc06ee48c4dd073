"""Gives a job to a runner on the agent's interpreter, answers its messages, and returns its result."""

import errno
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, overload

import msgspec

from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.config import SANDBOX_SOURCE, SandboxConfig, SourceConfig
from agentdebug.core.errors import BadInput
from agentdebug.launcher import environments, forkservers, setups
from agentdebug.launcher.projects import Project
from agentdebug.masking import MASKED_TEXT, is_secret_key, mask_text
from agentdebug.runner.protocol import jobs, messages, results
from agentdebug.runner.protocol.results import Refused
from agentdebug.runs.dispatch import draining
from agentdebug.runs.leases import Claim, HandBack, LeaseLost

_OUTPUT_BYTES = 8_000
_ROOM_BYTES = 2**20
_POLL_SECONDS = 0.25
_MAX_STARTS = 40

ForkHandler = Callable[[messages.ForkMessage], messages.LiveReply | None]
ForkInSeries = tuple[jobs.ForkJob, Callable[[results.ForkResult | Refused], None]]
ExamineInSeries = tuple[jobs.ExamineJob, Callable[[results.ExamineResult | Refused], None]]
SeriesEntry = ForkInSeries | ExamineInSeries
"""A job, with the function that takes its result."""


class RunnerRefused(BadInput):
    """The runner could not do the job. `details` has its traceback and what it printed."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class CannotLoad(RunnerRefused):
    """The project does not load, or has no graph for the thread."""


class RunnerStopped(RunnerRefused):
    """The job had begun, and met a limit or died."""


class _StopWatch:
    """Polls `stop`. Once that is true, it asks the runner to stop, and gives it `grace` seconds."""

    def __init__(self, stop: Callable[[], bool] | None, grace: float, runner: forkservers.Runner | None) -> None:
        self._stop, self._grace, self._runner = stop, grace, runner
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
                if self._runner:
                    self._runner.ask_to_stop()


def blank_job(thread_id: str, graphs: jobs.Graphs) -> jobs.GraphJob:
    """Returns the start of a job that loads a graph and no stored thread."""
    return {
        "thread_id": thread_id,
        "thread": {},
        "inherited": {},
        "layout": "whole",
        "encrypted": False,
        "pickled": False,
        "graphs": graphs,
    }


@overload
def run_job(
    job: jobs.ForkJob,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_message: ForkHandler,
    *,
    stop: Callable[[], bool] | None = ...,
    grace: float = ...,
) -> results.ForkResult: ...
@overload
def run_job(
    job: jobs.RebuildJob, source: SourceConfig, project: Project, claim: Claim | None
) -> results.RebuildResult: ...
@overload
def run_job(job: jobs.JudgeJob, source: SourceConfig, project: Project, claim: Claim | None) -> results.JudgeResult: ...
@overload
def run_job(job: jobs.StageJob, source: SourceConfig, project: Project, claim: Claim | None) -> results.StageResult: ...
@overload
def run_job(job: jobs.CheckJob, source: SourceConfig, project: Project, claim: Claim | None) -> results.CheckResult: ...
@overload
def run_job(
    job: jobs.ResumeJob,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_message: Callable[[messages.ResumeMessage], messages.RowsReply],
    *,
    stop: Callable[[], bool] | None = ...,
    grace: float = ...,
) -> results.ResumeResult: ...
@overload
def run_job(
    job: jobs.ReconcileJob,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_message: Callable[[messages.StartingMessage], None] | None,
) -> results.ReconcileResult: ...
@overload
def run_job(
    job: jobs.DrillJob,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_message: Callable[[messages.DrillMessage], messages.LiveReply | bool | None],
    *,
    folder: Path,
) -> results.DrillResult: ...
@overload
def run_job(
    job: jobs.SeriesJob,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_message: Callable[[messages.ForkMessage | messages.NextMessage], messages.LiveReply | jobs.JobInSeries | None],
    *,
    stop: Callable[[], bool],
) -> results.SeriesResult: ...
def run_job(
    job: jobs.Job,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_message: Callable[[Any], object] | None = None,
    *,
    folder: Path | None = None,
    stop: Callable[[], bool] | None = None,
    grace: float = 10,
) -> results.Ending:
    """Runs a job in a new runner and returns its result. Raises `RunnerRefused` if there is none.

    The runner waits while `on_message` makes the reply to each message, and is killed if that function raises.
    `folder` holds the runner's scratch, if that is to outlive it. Once `stop` returns true, a production job is asked
    to end at its next step, and any job is killed after `grace` seconds.
    """
    retry: results.Retry = {}
    for _ in range(_MAX_STARTS):
        result = _run_once(job, retry, source, project, claim, on_message, folder, stop, grace)
        if "again" not in result:
            return result
        retry |= result["again"]  # the project needs another set-up to load, and so a new process
    raise CannotLoad(f"The project did not load in {_MAX_STARTS} tries. Give the settings that it needs with --env.")


def _run_once(
    job: jobs.Job,
    retry: results.Retry,
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_message: Callable[[messages.Message], object] | None,
    folder: Path | None,
    stop: Callable[[], bool] | None,
    grace: float,
) -> messages.ResultMessage:
    _must_have_room(claim)
    production = job["mode"] in jobs.UNCONTAINED_MODES
    context = source.expand((source.production if production else source.sandbox).context)
    with ExitStack() as stack:
        folder = folder or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="agentdebug-", ignore_cleanup_errors=True))
        )
        if production:
            environment = environments.production_environment(source, project)
        else:  # the fork server is shared, so only its runner gets a scratch folder
            environment = environments.sandbox_environment(source, project, Path(os.devnull))
        setup = setups.setup_for(job, retry, source, project, environment, folder, stack)
        output = stack.enter_context(tempfile.TemporaryFile())
        ours, theirs = map(stack.enter_context, forkservers.socket_pair())
        descriptors = [theirs.fileno(), output.fileno()]
        runner = stack.enter_context(
            forkservers.runner(project.python, environment, descriptors, shared=not production)
        )
        theirs.close()
        result: messages.ResultMessage | None = None
        secrets = [value for name, value in environment.items() if is_secret_key(name) and len(value) > 6]
        secrets = [value for value in (*secrets, setup["aes_key"]) if "unused" not in value]
        watch = _StopWatch(stop, grace, runner if production else None)
        try:
            with suppress(ConnectionError):
                ours.sendall(msgspec.json.encode({"context": context, **job, **setup}) + b"\n")
                for message in _messages(ours, output, claim, None if production else source.sandbox, watch):
                    if message["type"] == "result":
                        result, runner.imported = message, message["imported"]
                        break
                    if message["type"] == "next" and message["result"]:
                        _hide_secrets_in_series(message["result"], secrets)
                    reply = on_message(message) if on_message else None
                    ours.settimeout(None)
                    ours.sendall(msgspec.json.encode(reply) + b"\n")
        except RunnerStopped as stopped:
            result = _stopped(str(stopped))
        status = runner.end()
        if result is None:
            ending = f"signal {-status}" if status < 0 else f"exit status {status}"
            result = _stopped(f"The agent's process ended without a result ({ending}).")
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        result["output"] = output.read().decode(errors="replace")
    return _checked(result, job, source, secrets)


def _stopped(reason: str) -> messages.ResultMessage:
    """Returns what stands in for the result of a runner that met a limit or died."""
    return {"type": "result", "imported": [], "refusal": reason, "stopped": True}


def _checked(
    result: messages.ResultMessage, job: jobs.Job, source: SourceConfig, secrets: list[str]
) -> messages.ResultMessage:
    """Hides the secrets in what a runner ended with, and raises if that is a refusal."""
    result["error"], result["traceback"] = result.get("error", ""), result.get("traceback", "")
    fork_id = thread_id = None
    if job["mode"] != "series":
        fork_id, thread_id = job.get("metadata", {}).get("agentdebug_fork"), job["thread"].get("id")
    # The secrets of the fork and the thread are looked up afresh, as the job may have written new ones.
    with places.hiding(Place(SANDBOX_SOURCE, fork_id)), places.hiding(Place(source.name, thread_id)):
        _hide_secrets(result, result.get("findings", []), secrets)
        refusal = _without(result.get("refusal", ""), secrets)
    if "refusal" in result:
        kind = RunnerStopped if result.get("stopped") else CannotLoad if result.get("cannot_load") else RunnerRefused
        raise kind(refusal, f"{result['traceback']}\n{result['output']}".strip())
    return result


def run_series(
    entries: Iterator[SeriesEntry],
    source: SourceConfig,
    project: Project,
    claim: Claim | None,
    on_message: ForkHandler | None = None,
    series: jobs.SeriesJob | None = None,
) -> None:
    """Runs contained jobs in one process, and hands each result or refusal to the function that came with its job."""
    waiting: list[tuple[jobs.JobInSeries, Callable[[Any], None]]] = list(islice(entries, 1))
    if not waiting:
        return
    job: jobs.SeriesJob = {**series} if series else {"mode": "series"}
    job["layout"], begun = waiting[0][0]["layout"], False

    def exchange(message: messages.ForkMessage | messages.NextMessage) -> messages.LiveReply | jobs.JobInSeries | None:
        nonlocal begun
        if message["type"] != "next":
            return on_message(message) if on_message else None
        begun = True
        if waiting and message["result"] is None:  # this is the first job, or the process was started over for it
            return waiting[0][0]
        if waiting:
            waiting.pop()[1](message["result"])
        for entry in entries:
            waiting.append(entry)
            return entry[0]
        return None

    def leave_if_draining() -> bool:
        if claim and draining.is_set():  # each result is kept as it comes, so another worker can carry on
            raise HandBack
        return False

    while True:
        begun = False
        try:
            run_job(job, source, project, claim, exchange, stop=leave_if_draining)
            return
        except RunnerRefused as refusal:
            if not (begun and waiting):  # no job can be run
                for _, keep in chain(waiting, entries):
                    keep(Refused(refusal=str(refusal), cannot_load=True))
                return
            waiting.pop()[1](Refused(refusal=str(refusal)))  # that job took the process with it


def _must_have_room(claim: Claim | None) -> None:
    """Makes a run wait while the disk is full. Otherwise the agent's code would fail, and be blamed for it."""
    if claim and shutil.disk_usage(tempfile.gettempdir()).free < _ROOM_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _messages(
    wire: socket.socket, output: IO[bytes], claim: Claim | None, limits: SandboxConfig | None, watch: _StopWatch
) -> Iterator[messages.Message | messages.ResultMessage]:
    """Yields each message that the runner sends, and enforces the limits. In a series, they count for each job."""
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
            message: messages.Message | messages.ResultMessage = json.loads(received)
            yield message
            if message["type"] == "next":
                started, printed_before, sent = time.monotonic(), printed, 0
            received.clear()
    raise LeaseLost


def _hide_secrets_in_series(result: results.ResultInSeries, secrets: list[str]) -> None:
    _hide_secrets(result, result["findings"] if "findings" in result else [], secrets)  # noqa: SIM401
    if "refusal" in result:
        result["refusal"] = _without(result["refusal"], secrets)


def _hide_secrets(result: results.Ending, findings: list[results.Finding], secrets: list[str]) -> None:
    """Takes the secrets out of the texts of a result and of its findings, in place."""
    for key in ("error", "traceback", "output"):
        if key in result:
            result[key] = _without(result[key], secrets)
    for finding in findings:
        finding["text"] = _without(finding["text"], secrets)


def _without(text: str, secrets: list[str]) -> str:
    for secret in filter(None, secrets):
        text = text.replace(secret, MASKED_TEXT)
    return mask_text(text.encode(errors="backslashreplace").decode())
