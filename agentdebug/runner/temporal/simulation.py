"""Plays the Temporal server for one workflow. It writes commands and outcomes as events, and tells the workflow."""

from collections.abc import Callable
from functools import partial
from typing import Any

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.failure.v1 import Failure
from temporalio.bridge.proto.workflow_activation import WorkflowActivation, WorkflowActivationJob
from temporalio.bridge.proto.workflow_commands import ActivityCancellationType

from ..errors import Refusal
from . import events
from .calls import Call, Outcome
from .histories import details_of, kind_of, payload_of
from .records import CANCELLATION, LOCAL_MARKER, UPDATE, Message
from .replays import Replay

_ACKNOWLEDGED = {
    "signal_external_workflow_execution": ("external_workflow_execution_signaled", "resolve_signal_external_workflow"),
    "request_cancel_external_workflow_execution": (
        "external_workflow_execution_cancel_requested",
        "resolve_request_cancel_external_workflow",
    ),
}
_RESOLVED = {"resolve_activity": "activity", "resolve_child_workflow_execution": "child", "fire_timer": "timer"}


class Simulation:
    """Takes a replay over at its held task."""

    def __init__(self, replay: Replay, flags: Any) -> None:
        """`flags` is what the SDK noted about itself when the source completed that task."""
        self._replay, self.history, self._flags = replay, replay.history, flags
        self.open: dict[tuple[str, int], Call] = {}
        self.acknowledgements: list[Callable[[], None]] = []  # what the server would answer by itself
        self.cancelling: list[Call] = []  # they stay open until they end
        self._jobs: list[Any] = [job for held in replay.held for job in held.jobs]
        self._like = replay.held[0] if replay.held else WorkflowActivation()
        self._updates: dict[str, Any] = {}
        self._writes: list[tuple[Call | None, Callable[[int], object]]] = []  # each takes the id of the task's end
        self._closings: list[Callable[[int], object]] = []  # those that end the run, which the SDK moves to the end
        self._take_over()

    @property
    def has_news(self) -> bool:
        return bool(self._jobs)

    def run_task(self, at: int, local_outcome: Callable[[Call], "Outcome | None"]) -> bool:
        """Lets the workflow act on all that it has been told. Returns False if a local activity has no outcome."""
        history = self.history
        history.begin_task(at)
        started, used = len(history.events), set[int]()
        ids = {"scheduled_event_id": details_of(history.events[-1]).scheduled_event_id, "started_event_id": started}
        while self._jobs:
            completion = self._replay.activate(self._activation())
            if completion.HasField("failed"):
                cause = "WORKFLOW_TASK_FAILED_CAUSE_WORKFLOW_WORKER_UNHANDLED_FAILURE"
                history.add("workflow_task_failed", cause=cause, failure=completion.failed.failure, **ids)
                return True
            used.update(completion.successful.used_internal_flags)
            for command in completion.successful.commands:
                self._command(command)
            for call in [call for call in self.open.values() if call.kind == "local"][: not self._jobs]:
                if (outcome := local_outcome(call)) is None:
                    return False
                self.end(call, outcome)
        flags = {"core_used_flags": self._flags.core_used_flags, "lang_used_flags": sorted(used)}
        completed = history.add("workflow_task_completed", sdk_metadata=flags, **ids).event_id
        writes, self._writes = self._writes, []
        for _, write in sorted(writes, key=lambda pair: pair[1] in self._closings):
            if not history.is_closed:
                write(completed)
        return True

    def end(self, call: Call, outcome: Outcome) -> None:
        """Records a call's outcome, and has it told in the next task."""
        del self.open[call.key]
        if call.kind == "local":
            self._writes.append((None, partial(self._mark, call, outcome)))
        else:
            events.add_outcome(self.history, call, outcome)
        self._jobs.append(events.job_for(call, outcome, len(self.history.events) - 1))

    def send(self, message: Message) -> None:
        kind, details = kind_of(message.event), details_of(message.event)
        if kind == UPDATE:
            request = self._updates[details.protocol_instance_id] = details.accepted_request
            given = {"name": request.input.name, "input": request.input.args.payloads, "meta": request.meta}
            names = {"id": request.meta.update_id, "protocol_instance_id": details.protocol_instance_id}
            self._tell(do_update={**names, **given, "headers": request.input.header.fields, "run_validator": True})
            return
        details_of(self.history.add(kind)).CopyFrom(details)
        if kind == CANCELLATION:
            self._tell(cancel_workflow={"reason": details.cause})
        else:
            given = {"input": details.input.payloads, "identity": details.identity, "headers": details.header.fields}
            self._tell(signal_workflow={"signal_name": details.signal_name, **given})

    def _tell(self, **job: Any) -> None:
        self._jobs.append(WorkflowActivationJob(**job))

    def _activation(self) -> WorkflowActivation:
        # The SDK's own order, in which a handler has run before the code that waits for an outcome goes on.
        first = ("initialize_workflow", "notify_has_patch", "update_random_seed", "signal_workflow", "do_update")
        jobs, self._jobs = sorted(self._jobs, key=lambda job: job.WhichOneof("variant") not in first), []
        return WorkflowActivation(
            run_id=self._like.run_id,
            timestamp=self.history.events[-1].event_time,
            history_length=len(self.history.events),
            available_internal_flags=[*self._like.available_internal_flags, *self._flags.lang_used_flags],
            jobs=jobs,
        )

    def _take_over(self) -> None:
        """Works out what the replayed workflow still waits for."""
        waiting: dict[tuple[str, int], Callable[[], None]] = {}
        for jobs, commands in [*(turn[1:] for turn in self._replay.turns), (self._jobs, [])]:
            for variant, job in map(_variant, jobs):
                waiting.pop((variant, getattr(job, "seq", 0)), None)
                self.open.pop((_RESOLVED.get(variant, ""), getattr(job, "seq", 0)), None)
            for whole in commands:
                variant, command = _variant(whole)
                _must_be_supported(variant)
                if call := Call.of(whole):
                    self.open[call.key] = call
                    call.event_id, call.started_id = events.ids_of(self.history, call)
                elif variant == "cancel_timer":
                    self.open.pop(("timer", command.seq), None)
                elif variant in _ACKNOWLEDGED:
                    waiting[_ACKNOWLEDGED[variant][1], command.seq] = partial(
                        self._acknowledge, variant, command.seq, 0
                    )
        # Changed code may have made a call that the history lacks. The SDK would send it with the next task.
        unsent = [call for call in self.open.values() if call.kind != "local" and not call.event_id]
        self._writes += [(call, partial(self._request, call)) for call in unsent]
        children = (call for call in self.open.values() if call.kind == "child")
        unstarted = [call for call in children if call.event_id and not call.started_id]
        self.acknowledgements += [*waiting.values(), *(partial(self._start_child, call) for call in unstarted)]

    def _command(self, whole: Any) -> None:
        variant, command = _variant(whole)
        _must_be_supported(variant)
        if call := Call.of(whole):
            self.open[call.key] = call
            self._writes += [] if call.kind == "local" else [(call, partial(self._request, call))]
        elif "cancel_" in variant and (key := events.cancelled_by(variant, command)):
            self._cancel(self.open.get(key))
        elif variant == "update_response":
            self._writes.append((None, lambda _: events.add_update(self.history, command, self._updates)))
        else:
            write = partial(self._write, variant, command)
            self._closings += [write] * (variant in events.CLOSINGS)
            self._writes.append((None, write))

    def _request(self, call: Call, task: int) -> None:
        call.event_id = events.add_request(self.history, call, task)
        self.acknowledgements += [partial(self._start_child, call)] * (call.kind == "child")

    def _write(self, variant: str, command: Any, task: int) -> None:
        events.add_command(self.history, variant, command, task)
        if variant in _ACKNOWLEDGED:
            self.acknowledgements.append(partial(self._acknowledge, variant, command.seq, len(self.history.events)))

    def _cancel(self, call: "Call | None") -> None:
        if call is None:
            return
        if call.event_id:
            self._writes.append((None, partial(events.add_cancellation, self.history, call)))
            waits = ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
            if call.kind == "child" or (call.kind == "activity" and call.command.cancellation_type == waits):
                self.cancelling.append(call)
                return
        else:  # the server never hears of it
            self._writes = [pair for pair in self._writes if pair[0] is not call]
        del self.open[call.key]
        if call.kind == "child":
            cancelled = {"failure": Failure(message="Cancelled", canceled_failure_info={})}  # type: ignore[arg-type]
            self._tell(resolve_child_workflow_execution_start={"seq": call.command.seq, "cancelled": cancelled})
        elif call.kind != "timer":
            self._jobs.append(events.job_for(call, Outcome("canceled"), 0))

    def _start_child(self, call: Call) -> None:
        call.started_id = events.add_child_start(self.history, call)
        started = {"seq": call.command.seq, "succeeded": {"run_id": events.CHILD_RUN}}
        self._tell(resolve_child_workflow_execution_start=started)

    def _acknowledge(self, variant: str, seq: int, initiated_id: int) -> None:
        kind, job = _ACKNOWLEDGED[variant]
        asked = (event.event_id for event in self.history.events[::-1] if kind_of(event) == f"{variant}_initiated")
        self.history.add(kind, initiated_event_id=initiated_id or next(asked))
        self._tell(**{job: {"seq": seq}})

    def _mark(self, call: Call, outcome: Outcome, task: int) -> None:
        names = {name: getattr(call.command, name) for name in ("seq", "activity_id", "activity_type")}
        data = {**names, "attempt": 1, "complete_time": None, "backoff": None, "original_schedule_time": None}
        parts: dict[str, Payload | None] = {"data": payload_of(data), "result": outcome.result}
        details = {name: Payloads(payloads=[part]) for name, part in parts.items() if part is not None}
        about = {"details": details, "failure": outcome.failure, "workflow_task_completed_event_id": task}
        self.history.add("marker_recorded", marker_name=LOCAL_MARKER, **about)


def _variant(message: Any) -> tuple[str, Any]:
    variant = message.WhichOneof("variant")
    return variant, getattr(message, variant)


def _must_be_supported(variant: str) -> None:
    if "nexus" in variant:
        raise Refusal("This workflow calls a Nexus operation, for which a fork has no stand-in. It can be replayed.")
