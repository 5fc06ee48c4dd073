"""Has Temporal's own `Replayer` run a history under today's code, and watches what the workflow does."""

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator, Callable, Container
from typing import Any, NamedTuple

from temporalio import worker
from temporalio.api.failure.v1 import Failure
from temporalio.bridge.proto.workflow_activation import WorkflowActivation, WorkflowActivationJob
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.client import WorkflowHistory
from temporalio.plugin import SimplePlugin

from ..common import failures
from ..errors import CannotLoad
from ..protocol.rows import JsonObject
from .histories import History
from .variables import variables_of
from .workers import Workflow

_QUOTED = 400


class Turn(NamedTuple):
    """One call into the workflow's code: what it was told, and what it then asked for."""

    task_id: int  # of the event at which its workflow task started
    jobs: list[Any]
    commands: list[Any]


class Replay:
    """One run of the workflow's code."""

    def __init__(self, workflow: Workflow, history: History, workflow_id: str, noted: Container[int] = ()) -> None:
        """`noted` has the tasks after which to read the variables."""
        self.workflow, self.history, self._workflow_id, self._noted = workflow, history, workflow_id, noted
        self.turns: list[Turn] = []
        self.variables: dict[int, JsonObject] = {}
        self.failure: Failure | None = None  # what the code raised, which fails its task
        self.mismatch = ""  # the SDK's words for what the code does otherwise than the history
        self.converter: Any = None
        self.held: list[WorkflowActivation] = []
        self._holds = False
        self._instance: Any = None
        self._running: list[Any] = []  # the workflow's object, and the frame of its run method

    @property
    def task_id(self) -> int:
        """Returns the event at which the last task that ran had started."""
        return self.turns[-1].task_id if self.turns else 0

    @property
    def misfit(self) -> str:
        """Says where and why the code could not go through the history, or returns "" if it could."""
        why = f"it raises {failure_text(self.failure)}" if self.failure else self.mismatch
        return why and f"after step {self.history.step_at(self.task_id)}, {why.rstrip('.')}."

    def run(self, go_on: "Callable[[], None] | None" = None) -> "Replay":
        """Replays the history. With `go_on`, its last task is only `held`, for that function to run with `activate`."""
        self._holds = go_on is not None
        try:
            asyncio.run(self._run(go_on))
        except RuntimeError as error:
            if isinstance(problem := error.__cause__, CannotLoad):  # the SDK has wrapped it
                raise problem from problem.__cause__
            raise
        return self

    def activate(self, activation: WorkflowActivation) -> WorkflowActivationCompletion:
        completion: WorkflowActivationCompletion = self._instance.activate(activation)
        # Copies, since a codec encodes the completion in place.
        commands = [type(each).FromString(each.SerializeToString()) for each in completion.successful.commands]
        self.turns.append(Turn(activation.history_length, list(activation.jobs), commands))
        if completion.HasField("failed"):
            self.failure = completion.failed.failure
        if self._running and activation.history_length in self._noted:
            self.variables[activation.history_length] = variables_of(self._running[0], self._running[1].f_locals)
        return completion

    async def _run(self, go_on: "Callable[[], None] | None") -> None:
        async def histories() -> AsyncIterator[WorkflowHistory]:
            yield WorkflowHistory(self._workflow_id, self.history.events)

        options = {**self.workflow.options, "plugins": [*self.workflow.options.get("plugins", ()), _Watcher(self)]}
        # Debug mode turns off the two-second deadlock alarm, which a busy machine would set off.
        replayer = worker.Replayer(
            workflows=[self.workflow.kind],
            build_id="agentdebug",
            debug_mode=True,
            disable_safe_workflow_eviction=True,
            **options,
        )
        async with replayer.workflow_replay_iterator(histories()) as results:
            async for result in results:
                self.mismatch = _plainly(result.replay_failure) if result.replay_failure else ""
            # A workflow is an event loop of its own, so it cannot be run on the thread of this one.
            try:
                if go_on and not (self.mismatch or self.failure):
                    await asyncio.to_thread(go_on)
            finally:
                await asyncio.to_thread(self._evict)

    def _evict(self) -> None:
        """Ends the workflow's coroutines. Left to the garbage collector, they could wake up in the next workflow."""
        if self._instance:
            eviction = WorkflowActivationJob(remove_from_cache={})  # type: ignore[arg-type]
            with contextlib.suppress(RuntimeError):  # the workflow swallows every exception
                self._instance.activate(WorkflowActivation(jobs=[eviction], is_replaying=True))

    def _watch(self, runner: worker.WorkflowRunner) -> Any:
        def create_instance(details: Any) -> Any:
            info = dataclasses.replace(details.info, task_queue=self.history.start.task_queue.name)
            self._instance = runner.create_instance(dataclasses.replace(details, info=info))
            return _Proxy(self._instance, activate=self._replayed)

        def prepare_workflow(definition: Any) -> None:
            try:
                runner.prepare_workflow(definition)
            except Exception as error:  # Temporal's own sandbox imports the workflow's file again
                raise failures.explained(self.workflow.reference, error, []) from error

        return _Proxy(runner, create_instance=create_instance, prepare_workflow=prepare_workflow)

    def _replayed(self, activation: WorkflowActivation) -> WorkflowActivationCompletion:
        if self._holds and activation.history_length == len(self.history.events):
            self.held.append(activation)
            return WorkflowActivationCompletion(successful={})  # type: ignore[arg-type]
        return self.activate(activation)

    def _interceptor(self) -> worker.Interceptor:
        running = self._running

        class Inbound(worker.WorkflowInboundInterceptor):
            async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
                def run(instance: Any, *arguments: Any) -> Any:
                    coroutine: Any = input.run_fn(instance, *arguments)
                    running[:] = instance, coroutine.cr_frame
                    return coroutine

                return await super().execute_workflow(dataclasses.replace(input, run_fn=run))

        class Interceptor(worker.Interceptor):
            def workflow_interceptor_class(self, input: Any) -> type[Inbound]:
                return Inbound

        return Interceptor()


class _Watcher(SimplePlugin):
    """Puts a replay's hooks in place. It is the last plugin, so that the project's own find the runner they expect."""

    def __init__(self, replay: Replay) -> None:
        super().__init__("agentdebug")
        self._replay = replay

    def configure_replayer(self, config: Any) -> Any:
        replay = self._replay
        replay.converter = config["data_converter"]
        runners = {name: replay._watch(config[name]) for name in ("workflow_runner", "unsandboxed_workflow_runner")}
        return {**config, **runners, "interceptors": [*config["interceptors"], replay._interceptor()]}


class _Proxy:
    """Stands for an object, with some of its methods replaced."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def failure_text(failure: Failure) -> str:
    """Returns a failure's type and message. For the wrapper of an activity or a child, it uses the cause."""
    wrappers = ("activity_failure_info", "child_workflow_execution_failure_info")
    if failure.HasField("cause") and failure.WhichOneof("failure_info") in wrappers:
        return failure_text(failure.cause)
    return ": ".join(filter(None, (failure.application_failure_info.type, failure.message)))


def _plainly(error: Exception) -> str:
    """Takes the one sentence that matters out of the SDK's dump of a failed replay."""
    found = re.search(r'Nondeterminism error: (.*?)(?:", source|$)', str(error), re.DOTALL)
    if found:
        return f"it is not deterministic: {found[1][:_QUOTED]}".replace('\\"', '"')
    return f"the SDK cannot replay it: {str(error)[:_QUOTED]}"
