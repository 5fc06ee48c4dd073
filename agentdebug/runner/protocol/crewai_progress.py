"""Works out from a CrewAI run's events how far it has come. The runner goes on from there, and the writer stores it.

A **unit** is what CrewAI runs as a whole: a method of a flow, or a task of a crew.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Container, Sequence
from typing import Any

from .crewai_rows import (
    MESSAGES,
    OUTPUTS,
    Event,
    Mark,
    PlainEdit,
    begins_branch,
    edited,
    mark_of,
    output_in,
    reply_in,
    task_name,
)
from .rows import JsonObject


class ImpossibleEdit(ValueError):
    """The run would never see this edit. The text is for the operator."""


@dataclasses.dataclass
class Output:
    """Holds a finished task's output."""

    name: str
    value: Any
    place: int  # among the events
    task_id: str = ""
    stored: JsonObject | None = None  # CrewAI's own form, unless a person has written the value
    description: str | None = None

    @property
    def raw(self) -> str:
        value = self.stored.get("raw", "") if self.stored else self.value
        return value if isinstance(value, str) else json.dumps(value)

    def may_be_of(self, task_id: str, crews_own: Container[str]) -> bool:
        """Tells a task from others of its name. A description that stands for a name is cut, so those are common."""
        return self.task_id == task_id or self.task_id not in crews_own


class Progress:
    """Holds the state after some events, and which units have finished or are open."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.events = list(events[:1])
        self.flow: str | None = events[0].get("flow_name")
        self.inputs: JsonObject = events[0].get("inputs") or {}
        self.state: JsonObject = {"inputs": self.inputs} if self.inputs and not self.flow else {}
        self.returned: list[tuple[str, Any]] = []  # by each method that has finished
        self.outputs: list[Output] = []
        self.open: dict[str, int] = {}  # the place at which each unfinished unit first began
        self.amended: dict[str, JsonObject] = {}  # the edited form of a reply or a tool's result, by its event
        self._tasks: dict[str, str] = {}  # the name of each of a crew's that is unfinished, by its id
        self._restored = True  # the next method's start tells the state
        for event in events[1:]:
            self.add(event)

    @property
    def since(self) -> int:
        """Returns the place of the first event that belongs to an unfinished unit."""
        return min(self.open.values(), default=len(self.events))

    @property
    def values(self) -> JsonObject:
        """Returns the last moment's values, without the agents' messages."""
        return {**({OUTPUTS: [{o.name: o.value} for o in self.outputs]} if self.outputs else {}), **self.state}

    def add(self, event: Event) -> None:
        kind, place = event["type"], len(self.events)
        if mark := mark_of(event):
            self._mark(mark)
        elif begins_branch(event):
            self._restored = True
        elif kind.startswith("method_execution_") and event["flow_name"] == self.flow:
            self._method(event)
        elif kind == "task_started" and not self.flow:
            name = self._tasks[event.get("task_id") or ""] = task_name(event.get("task_name"))
            self.open.setdefault(name, place)
        elif kind == "task_completed":
            name, id_, stored = task_name(event.get("task_name")), event.get("task_id") or "", event["output"]
            self._output(Output(name, output_in(event), place, id_, stored, stored.get("description")))
        self.events.append(event)

    def _method(self, event: Event) -> None:
        name = event["method_name"]
        if event["type"].endswith("_started"):
            if self._restored:
                self.state, self._restored = dict(event["state"]), False
                if self.returned and self.returned[0][0] == name:  # CrewAI's second restore starts over
                    self.returned, self.open = [], {}
            self.open.setdefault(name, len(self.events))
        elif event["type"].endswith("_finished"):
            self.state = dict(event["state"])
            self._returned(name, event.get("result"))

    def _returned(self, name: str, result: Any) -> None:
        self.returned.append((name, result))
        self.open.pop(name, None)

    def _output(self, output: Output) -> None:
        self.outputs.append(output)
        if not self.flow:
            namesakes = [id_ for id_, name in self._tasks.items() if name == output.name]
            self._tasks.pop(output.task_id if output.task_id in namesakes else next(iter(namesakes), ""), None)
            if output.name not in self._tasks.values():
                self.open.pop(output.name, None)

    def _mark(self, mark: Mark) -> None:
        for edit in mark.get("edits", ()):
            key = edit["path"][0]
            if key == MESSAGES and key not in self.state:
                self._edit_message(edit)
            elif key == OUTPUTS and key not in self.state:
                self._edit_outputs(edit)
            elif key == "id" if self.flow else key != "inputs":
                what = "A flow's id names its thread" if self.flow else f"A crew has only `inputs` and `{OUTPUTS}`"
                raise ImpossibleEdit(f"{what}, so `{key}` cannot be set.")
            else:
                self.state = edited(self.state, edit["path"], edit)
        if "stands_in" in mark:
            self._returned(mark["stands_in"], mark.get("result"))

    def _edit_message(self, edit: PlainEdit) -> None:
        id_, path = edit.get("event"), edit["path"][2:]
        event = next((event for event in self.events[self.since :] if event["event_id"] == id_), None)
        if not (id_ and path and path[0] in ("content", "tool_calls")):
            raise ImpossibleEdit(
                "Of the agents' messages, only the text and the calls of a model's reply and the text of a tool's"
                " result can be changed. A prompt comes from the code."
            )
        if event is None:
            raise ImpossibleEdit(
                f"That message belongs to a {'method' if self.flow else 'task'} that has finished, so nothing would"
                " read it again. Change it at the step that made it."
            )
        known = reply_in(event) if event["type"].startswith("llm_") else {"content": event.get("output")}
        self.amended[id_] = edited(self.amended.get(id_, known), path, edit)

    def _edit_outputs(self, edit: PlainEdit) -> None:
        items = edited({OUTPUTS: [], **self.values}, edit["path"], edit).get(OUTPUTS)
        is_sound = type(items) is list and all(type(item) is dict and len(item) == 1 for item in items)
        pairs = [next(iter(item.items())) for item in items] if is_sound else []
        if not is_sound or [name for name, _ in pairs[: len(self.outputs)]] != [o.name for o in self.outputs]:
            raise ImpossibleEdit(
                f'Each item of `{OUTPUTS}` is one task\'s output, such as {{"decide": "Refund 40."}}. You can change an'
                " output or add one at the end. To have a task run again, start at an earlier step."
            )
        for output, (_, value) in zip(self.outputs, pairs, strict=False):
            if value != output.value:
                if self.flow and output.place < self.since:
                    raise ImpossibleEdit(
                        f"The method that ran the task `{output.name}` has finished, so nothing would read that output"
                        " again. Change it at the step that made it, or change the flow's own state."
                    )
                output.value, output.stored = value, None
        for name, value in pairs[len(self.outputs) :]:
            if self.flow and not self.open:
                raise ImpossibleEdit("An output can be added only while the method that runs its task is unfinished.")
            self._output(Output(name, value, len(self.events)))
