"""Writes the events that a Temporal server would, and builds what the SDK would tell a workflow of an outcome."""

from collections.abc import Iterator, Sequence
from typing import Any

from temporalio.api.common.v1 import Payloads
from temporalio.api.failure.v1 import Failure
from temporalio.bridge.proto.workflow_activation import WorkflowActivationJob

from .calls import Call, Outcome
from .histories import History, details_of, kind_of, payload_of

CHILD_RUN = "00000000-0000-0000-0000-000000000000"
CLOSINGS = {
    "complete_workflow_execution": "workflow_execution_completed",
    "fail_workflow_execution": "workflow_execution_failed",
    "cancel_workflow_execution": "workflow_execution_canceled",
    "continue_as_new_workflow_execution": "workflow_execution_continued_as_new",
}
_PATCHES_ARE_SEARCHABLE = 2  # the flag under which the SDK follows each patch's marker with a search attribute
_CANCELLATIONS = {
    "cancel_timer": ("timer", "seq"),
    "request_cancel_activity": ("activity", "seq"),
    "request_cancel_local_activity": ("activity", "seq"),
    "cancel_child_workflow_execution": ("child", "child_workflow_seq"),
}
_CAUSES: dict[str, dict[str, Any]] = {
    "canceled": {"message": "Cancelled", "canceled_failure_info": {}},
    "timed_out": {"message": "Timed out", "timeout_failure_info": {}},
    "terminated": {"message": "Terminated", "terminated_failure_info": {}},
}


def cancelled_by(variant: str, command: Any) -> "tuple[str, int] | None":
    """Returns the key of the call that a command cancels, if it is such a command."""
    kind, field = _CANCELLATIONS.get(variant, ("", ""))
    return (kind, getattr(command, field)) if kind else None


def ids_of(history: History, call: Call) -> tuple[int, int]:
    """Finds the event that records a replayed call, and for a child the one that records its start."""
    kind, field, name = {
        "activity": ("activity_task_scheduled", "activity_id", getattr(call.command, "activity_id", "")),
        "child": ("start_child_workflow_execution_initiated", "workflow_id", getattr(call.command, "workflow_id", "")),
        "timer": ("timer_started", "timer_id", str(call.command.seq)),
        "local": ("", "", ""),
    }[call.kind]
    started: dict[int, int] = {}
    for event in reversed(history.events):
        if kind_of(event) == "child_workflow_execution_started":
            started[details_of(event).initiated_event_id] = event.event_id
        elif kind and kind_of(event) == kind and getattr(details_of(event), field) == name:
            return event.event_id, started.get(event.event_id, 0)
    return 0, 0


def add_request(history: History, call: Call, task: int) -> int:
    """Records a call, and returns the id of its event. `task` is the event at which its workflow task completed."""
    command, about = call.command, {"workflow_task_completed_event_id": task}
    if call.kind == "timer":
        timer = {"timer_id": str(command.seq), "start_to_fire_timeout": command.start_to_fire_timeout}
        return history.add("timer_started", **timer, **about).event_id
    given = {"input": Payloads(payloads=call.payloads), "task_queue": {"name": command.task_queue}, **about}
    if call.kind == "child":
        names = {"workflow_id": command.workflow_id, "workflow_type": {"name": command.workflow_type}}
        return history.add("start_child_workflow_execution_initiated", **names, **given).event_id
    names = {"activity_id": command.activity_id, "activity_type": {"name": command.activity_type}}
    return history.add("activity_task_scheduled", **names, **given).event_id


def add_child_start(history: History, call: Call) -> int:
    return history.add("child_workflow_execution_started", **_child(call)).event_id


def _child(call: Call) -> dict[str, Any]:
    return {
        "initiated_event_id": call.event_id,
        "workflow_execution": {"workflow_id": call.command.workflow_id, "run_id": CHILD_RUN},
        "workflow_type": {"name": call.command.workflow_type},
    }


def add_outcome(history: History, call: Call, outcome: Outcome) -> None:
    if call.kind == "timer":
        history.add("timer_fired", timer_id=str(call.command.seq), started_event_id=call.event_id)
        return
    said: dict[str, Any] = {} if outcome.failure is None else {"failure": outcome.failure}
    said |= {} if outcome.result is None else {"result": Payloads(payloads=[outcome.result])}
    if call.kind == "child":
        history.add(
            f"child_workflow_execution_{outcome.ending}", started_event_id=call.started_id, **_child(call), **said
        )
    else:
        started = history.add("activity_task_started", scheduled_event_id=call.event_id, attempt=1).event_id
        history.add(
            f"activity_task_{outcome.ending}", scheduled_event_id=call.event_id, started_event_id=started, **said
        )


def job_for(call: Call, outcome: Outcome, started_id: int) -> WorkflowActivationJob:
    """Returns what tells the workflow of an outcome. A failure is wrapped in one that names the call."""
    seq = call.command.seq
    if call.kind == "timer":
        return _job(fire_timer={"seq": seq})
    if outcome.ending == "completed":
        result: dict[str, Any] = {"completed": {"result": outcome.result}}
    else:
        cause = outcome.failure or Failure(**_CAUSES[outcome.ending])
        ending = "cancelled" if outcome.ending == "canceled" else "failed"
        result = {ending: {"failure": _wrapped(call, outcome.ending, cause, started_id)}}
    if call.kind == "child":
        return _job(resolve_child_workflow_execution={"seq": seq, "result": result})
    return _job(resolve_activity={"seq": seq, "result": result, "is_local": call.kind == "local"})


def _job(**variant: Any) -> WorkflowActivationJob:
    return WorkflowActivationJob(**variant)


def _wrapped(call: Call, ending: str, cause: Failure, started_id: int) -> Failure:
    words = {"canceled": "cancelled"}.get(ending, ending.replace("_", " "))
    fields: dict[str, Any]
    if call.kind == "child":
        about = {**_child(call), "started_event_id": call.started_id}
        fields = {"message": f"Child Workflow execution {words}", "child_workflow_execution_failure_info": about}
    elif call.kind == "local":  # the SDK raises the activity's own error
        return cause
    else:
        about = {"activity_type": {"name": call.name}, "activity_id": call.command.activity_id}
        about |= {"scheduled_event_id": call.event_id, "started_event_id": started_id}
        fields = {"message": f"Activity task {words}", "activity_failure_info": about}
    return Failure(cause=cause, **fields)


def add_cancellation(history: History, call: Call, task: int) -> None:
    about = {"workflow_task_completed_event_id": task}
    if call.kind == "timer":
        history.add("timer_canceled", timer_id=str(call.command.seq), started_event_id=call.event_id, **about)
    elif call.kind == "activity":
        history.add("activity_task_cancel_requested", scheduled_event_id=call.event_id, **about)
    else:
        child = {"workflow_execution": _child(call)["workflow_execution"], "child_workflow_only": True}
        history.add("request_cancel_external_workflow_execution_initiated", **child, **about)


def add_update(history: History, response: Any, requests: dict[str, Any]) -> None:
    """Records that an update was accepted or has ended. One that its validator refuses leaves no event."""
    instance, variant = response.protocol_instance_id, response.WhichOneof("response")
    kind = "workflow_execution_update_accepted"
    if variant == "accepted":
        task = next(event.event_id for event in history.events[::-1] if kind_of(event) == "workflow_task_scheduled")
        place = {"accepted_request_message_id": f"{instance}/request", "accepted_request_sequencing_event_id": task}
        history.add(kind, protocol_instance_id=instance, accepted_request=requests[instance], **place)
        return
    for event in [e for e in history.events if kind_of(e) == kind and details_of(e).protocol_instance_id == instance]:
        outcome = (
            {"failure": response.rejected} if variant == "rejected" else {"success": {"payloads": [response.completed]}}
        )
        about = {"meta": details_of(event).accepted_request.meta, "accepted_event_id": event.event_id}
        history.add("workflow_execution_update_completed", outcome=outcome, **about)


def add_command(history: History, variant: str, command: Any, task: int) -> None:
    """Records any other command."""
    kind, fields = CLOSINGS.get(variant, ""), dict[str, Any]()
    if variant == "complete_workflow_execution":
        fields = {"result": Payloads(payloads=[command.result])}
    elif variant == "fail_workflow_execution":
        fields = {"failure": command.failure}
    elif variant == "continue_as_new_workflow_execution":
        fields = {"input": Payloads(payloads=command.arguments)}
    elif variant == "set_patch_marker":
        data = Payloads(payloads=[payload_of({"id": command.patch_id, "deprecated": command.deprecated})])
        kind, fields = "marker_recorded", {"marker_name": "core_patch", "details": {"patch-data": data}}
    elif variant == "upsert_workflow_search_attributes":
        kind, fields = variant, {"search_attributes": command.search_attributes}
    elif variant == "modify_workflow_properties":
        kind, fields = "workflow_properties_modified", {"upserted_memo": command.upserted_memo}
    elif variant.endswith("external_workflow_execution"):
        target = command.workflow_execution.workflow_id or getattr(command, "child_workflow_id", "")
        kind, fields = f"{variant}_initiated", {"workflow_execution": {"workflow_id": target}}
        if variant.startswith("signal"):
            fields |= {"signal_name": command.signal_name, "input": Payloads(payloads=command.args)}
    if kind:
        history.add(kind, workflow_task_completed_event_id=task, **fields)
    if variant == "set_patch_marker" and any(_PATCHES_ARE_SEARCHABLE in flags for flags in _core_flags(history)):
        versions = {"indexed_fields": {"TemporalChangeVersion": payload_of([command.patch_id])}}
        history.add(
            "upsert_workflow_search_attributes", workflow_task_completed_event_id=task, search_attributes=versions
        )


def _core_flags(history: History) -> Iterator[Sequence[int]]:
    return (event.workflow_task_completed_event_attributes.sdk_metadata.core_used_flags for event in history.events)
