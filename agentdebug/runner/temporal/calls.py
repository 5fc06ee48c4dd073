"""Describes what a workflow waits for: activities, child workflows and timers."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure

from .histories import value_of, values_of

Kind = Literal["activity", "local", "child", "timer"]
_KINDS: dict[str, Kind] = {
    "schedule_activity": "activity",
    "schedule_local_activity": "local",
    "start_child_workflow_execution": "child",
    "start_timer": "timer",
}


class Outcome(NamedTuple):
    """How a call ends."""

    ending: str = "completed"  # as the event's name ends: failed, timed_out, canceled or terminated
    result: "Payload | None" = None
    failure: "Failure | None" = None


@dataclass(eq=False)
class Call:
    """One command of the workflow's that has an outcome."""

    kind: Kind
    command: Any
    event_id: int = 0  # of the event that records the command, once it is in the history
    started_id: int = 0  # of a child

    @classmethod
    def of(cls, command: Any) -> "Call | None":
        variant = command.WhichOneof("variant")
        return cls(_KINDS[variant], getattr(command, variant)) if variant in _KINDS else None

    @property
    def key(self) -> tuple[str, int]:
        """Returns how the SDK names the call. Activities share one numbering, local or not."""
        return "activity" if self.kind == "local" else self.kind, self.command.seq

    @property
    def name(self) -> str:
        """Returns the name of the call's task in the timeline."""
        if self.kind == "timer":
            return "timer"
        return f"child {self.command.workflow_type}" if self.kind == "child" else str(self.command.activity_type)

    @property
    def payloads(self) -> list[Payload]:
        return (
            []
            if self.kind == "timer"
            else list(getattr(self.command, "input" if self.kind == "child" else "arguments"))
        )

    @property
    def request(self) -> list[Any]:
        """Returns what has to be unchanged for a recorded outcome to hold."""
        return (
            [self.command.start_to_fire_timeout.ToMilliseconds()] if self.kind == "timer" else values_of(self.payloads)
        )

    @property
    def arguments(self) -> Any:
        """Returns the input as a fake's cases name it: the fields of a single object, or else the whole as `input`."""
        value = value_of(self.payloads)
        return value if isinstance(value, dict) else {"input": value}
