"""Kicks off today's flow or crew, and takes it to where the thread stands.

A finished method or task is skipped, and gives its recorded result. An unfinished one runs from its start, and the
calls that it had made are answered from the record without being recorded again. What comes after is a subclass's.
"""

import asyncio
import dataclasses
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from crewai.flow.human_feedback import HumanFeedbackResult
from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.string_utils import sanitize_tool_name

from ..common.tracebacks import reason_of
from ..errors import Refusal
from ..protocol.crewai_progress import Output
from ..protocol.crewai_rows import STARTS, Event, is_false_end, is_kept, parsed, task_name, with_notes
from ..protocol.rows import JsonObject
from . import objects, patches
from .entries import Entry, Kind, entries_in, signature_of
from .loading import Loaded, name_of
from .patches import Answer
from .threads import Thread

_TOOL_ENDS = ("tool_usage_finished", "tool_usage_error")


class Stop(BaseException):
    """Ends the run. It is not an `Exception`, so that neither CrewAI nor the agent's code carries on."""


class Misfit(Refusal):
    """Today's code cannot go on from what the thread has done."""


@dataclasses.dataclass
class ToolCall:
    """Holds an agent's call of a tool, from its start event to its end event."""

    start: Event
    past: "Entry | None"  # it was made before, and is not recorded again
    written: str  # the tool's name as the model spelt it
    fields: JsonObject = dataclasses.field(default_factory=dict)  # for its end event
    origin: "Entry | None" = None


_calls: ContextVar[tuple[ToolCall, ...]] = ContextVar("calls", default=())


class Run:
    def __init__(self, loaded: Loaded, thread: Thread) -> None:
        self.loaded, self.root, self.thread = loaded, loaded.root, thread
        progress = self.progress = thread.progress
        self.entries = entries_in(progress.events)
        self.past = [entry for entry in self.entries if entry.began >= progress.since and entry.end]
        self.lock = threading.RLock()
        self._returned = list(progress.returned)
        self._outputs = [
            o for o in progress.outputs if not progress.flow or (o.place >= progress.since and not o.stored)
        ]
        self._results: list[Any] = []  # of the methods that did not run
        self._names: dict[str, str] = {}  # the recorded name of each of a crew's tasks, by its id
        self._held: dict[str, Event] = {}  # the start of each task that has only repeated itself so far
        self._starts: dict[str, list[str]] = {}  # of the methods that are running, by name
        self._prompted: set[str] = set()
        self.unsent: set[str] = set()  # the start events of the tool calls that are known not to have been made

    def prepare(self) -> None:
        """Puts the thread's state into today's objects. Raises `Misfit` if they cannot take it."""
        self.root.stream = False
        self._prepare_flow() if self.progress.flow else self._prepare_crew()

    def _prepare_flow(self) -> None:
        flow, progress = self.root, self.progress
        if getattr(flow, "conversational", False):
            raise Misfit("A conversational flow keeps its turns outside its checkpoints, so it cannot be run from one.")
        for name in (*(name for name, _ in progress.returned), *progress.open):
            if name not in flow._methods:
                raise Misfit(f"The thread has run the method `{name}`, which today's flow does not have.")
        if progress.state.get("id"):
            try:
                self.set_state(progress.state)
            except ValueError as error:
                raise Misfit(f"Today's flow does not accept the state. {reason_of(error)}") from None

    def set_state(self, state: JsonObject) -> None:
        self.root._restore_state(objects.plain(state))

    def _prepare_crew(self) -> None:
        crew, recorded = self.root, self.thread.run["tasks"]
        crew.before_kickoff_callbacks = []  # the recorded inputs are their result
        with suppress(ValueError):
            object.__setattr__(crew, "id", type(crew.id)(self.thread.run["thread_id"]))
        try:
            crew._interpolate_inputs(inputs) if (inputs := self.progress.state.get("inputs")) else None
        except (KeyError, ValueError) as error:
            raise Misfit(f"Today's crew does not accept the inputs. {reason_of(error)}") from None
        today, free = list(map(name_of, crew.tasks)), list(recorded)
        for number, task in enumerate(crew.tasks):
            task.output = None
            known = next((pair for pair in free if pair[1] == today[number]), None)
            # A task without a name goes by its description, which is a prompt and may have been edited.
            if not (known or task.name) and len(recorded) == len(today) and recorded[number][1] not in today:
                known = recorded[number]
            if known:
                free.remove(known)
                object.__setattr__(task, "id", type(task.id)(known[0]))
            self._names[str(task.id)] = known[1] if known else today[number]
            for tool in (*(task.tools or ()), *(getattr(task.agent, "tools", None) or ())):
                tool.reset_usage_count()
        for output in self._outputs:
            if output.name not in self._names.values() and (not output.task_id or output.task_id in dict(recorded)):
                known_ones = ", ".join(f"`{name}`" for name in self._names.values())
                raise Misfit(
                    f"The thread has an output of the task `{output.name}`. Today's crew has only {known_ones}."
                )

    def kick_off(self) -> None:
        with patches.driven_by(self):
            if not self.progress.flow:
                self.root.kickoff(inputs=self.progress.state.get("inputs"))
                return
            inputs = self.progress.inputs
            if self.progress.state.get("id"):  # with its id, a kickoff would load the state that `@persist` has
                inputs = {key: value for key, value in inputs.items() if key == "crewai_trigger_payload"}
            else:
                inputs = {**inputs, **self.progress.state}
            asyncio.run(self.run_flow(inputs or None))

    async def run_flow(self, inputs: "JsonObject | None") -> None:
        await self.root.kickoff_async(inputs)

    @property
    def unreached(self) -> list[str]:
        """Returns the finished methods that today's flow has not come to."""
        return [name for name, _ in self._returned]

    def task_name(self, task: Any) -> str:
        return self._names.get(str(task.id)) or name_of(task)

    async def method(self, name: str, method: Any, arguments: Any, execute: Callable[..., Any]) -> Any:
        flow = self.root
        own = flow._methods[name]  # a start method comes in a wrapper, which has no type hints
        if (done := next((pair for pair in self._returned if pair[0] == name), None)) is None:
            recorded = [any(value is result for result in self._results) for value in arguments]
            given = [objects.taken_by(own, v) if was else v for v, was in zip(arguments, recorded, strict=True)]
            return await self.new_method(name, method, given, execute)
        self._returned.remove(done)
        result = self._with_feedback(name, self.as_returned(name, done[1]))
        flow._method_outputs.append({"method": name, "output": result})
        flow._method_execution_counts[name] = flow._method_execution_counts.get(name, 0) + 1
        flow._completed_methods.add(name)
        return result, None

    def as_returned(self, name: str, result: Any) -> Any:
        """Returns a method's result from its JSON, and notes that its listeners may know its type better."""
        self._results.append(revived := objects.returned_by(self.root._methods[name], objects.plain(result)))
        return revived

    def _with_feedback(self, name: str, result: Any) -> Any:
        """Gives the flow the answer that a person gave to a skipped method, which its listeners are passed."""
        if self.root._definition.methods[name].human_feedback is None:
            return result
        asked = [entry for entry in self.entries if (entry.kind, entry.name) == ("question", name) and entry.end]
        if isinstance(result, dict) and "feedback" in result:
            result = feedback = HumanFeedbackResult(**result)
        elif asked and asked[-1].end:
            said = {"output": asked[-1].start.get("output"), "feedback": asked[-1].end["feedback"]}
            feedback = HumanFeedbackResult(**said, outcome=result, method_name=name)
        else:
            raise Misfit(f"CrewAI has not recorded the answer that a person gave to `{name}`. Start before that step.")
        self.root.human_feedback_history.append(feedback)
        self.root.last_human_feedback = feedback
        return result

    def task(self, task: Any, context: "str | None", execute: Callable[[], Any]) -> Any:
        if output := self.finished_output(task):
            task.output = objects.task_output(task, output)
            return task.output
        return self.new_task(task, context, execute) if str(task.id) in self._names else execute()

    def finished_output(self, task: Any) -> "Output | None":
        with self.lock:
            name, id_ = self.task_name(task), str(task.id)
            named = [output for output in self._outputs if output.name == name and output.may_be_of(id_, self._names)]
            if (
                self.progress.flow
                and sum(entry.kind == "task" and entry.name == self.task_name(task) for entry in self.past) > 1
            ):
                named = [output for output in named if output.description in (None, task.description)]
            found = next(iter(named), None)
            self._outputs = [output for output in self._outputs if output is not found]
        return found

    def saw(self, source: Any, event: Any) -> None:
        kind = event.type
        is_machinery = getattr(source, "is_crewai_internal", False) and kind.startswith(("flow_", "method_"))
        if not is_kept(kind) or is_machinery or (source is self.root and kind in STARTS):
            return
        stored = objects.plain_event(event)
        if source is self.root and "flow_name" in stored:
            stored = self._of_the_flow(stored)
        if kind in STARTS:
            stored["parent_event_id"] = stored["parent_event_id"] or self.progress.events[0]["event_id"]
        if kind == "task_completed":
            stored["output"].pop("messages", None)
        if stored["task_id"] in self._names:
            stored["task_name"] = self._names[stored["task_id"]]
        if kind == "tool_usage_started":
            self._tool_started(source, stored)
        elif kind in _TOOL_ENDS:
            self._tool_ended(stored)
        elif kind == "task_started" and stored["task_id"] not in self._names and self._has_done(stored):
            self._held[stored["task_id"]] = stored
        elif not (kind == "task_completed" and stored["task_id"] in self._held and self.past_one("task", stored)):
            self.note(stored)

    def _of_the_flow(self, event: Event) -> Event:
        """Gives an event the flow's recorded name, and a method's end the id under which the reader knows it."""
        event = {**event, "flow_name": self.progress.flow}
        if event["type"] == "method_execution_started":
            self._starts.setdefault(event["method_name"], []).append(event["event_id"])
        elif event["type"].startswith("method_") and (starts := self._starts.get(event["method_name"])):
            event["started_event_id"] = start = starts.pop(0)
            event["event_id"] = f"{start} end" if event["type"].endswith("_finished") else event["event_id"]
        return event

    def _has_done(self, start: Event) -> bool:
        name = task_name(start["task_name"])
        return any(entry.kind == "task" and entry.name == name and entry.succeeded for entry in self.past)

    def note(self, event: Event, origin: "Entry | None" = None) -> None:
        """Records a new event. `origin` is the recorded entry whose end it repeats."""
        if held := self._held.pop(event.get("task_id") or "", None):
            self.record(held, None)
        if event["type"] == "llm_call_completed" and (event.get("task_id") or event.get("agent_id")) in self._prompted:
            event = with_notes(event, prompted=True)
        self.record(event, origin)

    def past_one(self, kind: Kind, start: Event) -> "Entry | None":
        """Takes the entry in which the unfinished method or task did just this before."""
        signature = signature_of(kind, start)
        with self.lock:
            for entry in self.past:
                if (entry.kind, entry.signature) == (kind, signature) and not entry.used and self.repeats(entry):
                    entry.used = True
                    return entry
        return None

    def repeats(self, entry: Entry) -> bool:
        """Tells whether this entry of the past stands, or has to happen anew."""
        return entry.succeeded or entry.kind == "tool"

    def _tool_started(self, source: Any, start: Event) -> None:
        written = start["tool_name"]
        start = {**start, "tool_name": objects.tool_meant(source, written)}
        # A delegation runs again, so that the calls inside it are repeated too.
        call = ToolCall(start, self.past_one("tool", start), written)
        _calls.set((*_calls.get(), call))
        if not call.past:
            self.tool_begins(call)

    def _tool_ended(self, end: Event) -> None:
        call = next((call for call in reversed(_calls.get()) if call.start["tool_name"] == end["tool_name"]), None)
        _calls.set(tuple(other for other in _calls.get() if other is not call))
        if not (call and call.past) and not is_false_end(end):
            self.unsent.discard(call.start["event_id"] if call else "")
            self.note({**end, **(call.fields if call else {})}, call.origin if call else None)

    def tool(self, tool: Any, given: dict[str, Any], real: Callable[[], Any]) -> "Answer | None":
        name = sanitize_tool_name(tool.name)
        call = next(iter(_calls.get()[-1:]), None)
        # CrewAI numbers an agent's tools that have one name.
        if call is None or not re.fullmatch(rf"{re.escape(name)}(_\d+)?", sanitize_tool_name(call.start["tool_name"])):
            return self.direct_tool(name, objects.plain(parsed(given)))
        return Answer(self.result_of(call.past)) if call.past else self.new_tool(call, tool, real)

    def result_of(self, entry: Entry) -> Any:
        """Returns what a recorded tool gave, or raises what it raised."""
        assert entry.end
        if amended := self.progress.amended.get(entry.end["event_id"]):
            return amended["content"]
        if entry.error:
            raise RuntimeError(entry.error)
        return ToolFailure.model_validate(failure) if (failure := entry.end.get("failure")) else entry.end.get("output")

    def model(self, llm: Any, given: dict[str, Any], real: Callable[[], Any]) -> "Answer | None":
        start = objects.plain_event(patches.start_event_of(llm, given))
        if (entry := self.past_one("model", start)) is None:
            return self.new_model(llm, given, start, real)
        assert entry.end
        self._prompted.add(start["task_id"] or start["agent_id"] or "")
        reply = self.progress.amended.get(entry.end["event_id"]) or objects.recorded_reply(entry.end)
        return self.replied(llm, given, reply)

    def replied(self, llm: Any, given: dict[str, Any], reply: JsonObject) -> Answer:
        """Returns a reply as the model's own `call` would."""
        response = objects.response_of(reply)
        if isinstance(response, list) and (functions := given.get("available_functions")):
            call = reply["tool_calls"][0]
            return Answer(str(functions[call["name"]](**parsed(call.get("args", {})))))
        if isinstance(response, str):
            schema = given.get("response_model") or getattr(llm, "response_format", None)
            with suppress(ValueError):
                if isinstance(schema, type):
                    return Answer(llm._validate_structured_output(response, schema))
            response = llm._invoke_after_llm_call_hooks(given["messages"], response, given.get("from_agent"))
        return Answer(response)

    async def new_method(self, name: str, method: Any, arguments: list[Any], execute: Callable[..., Any]) -> Any:
        return await execute(method, *arguments)

    def new_task(self, task: Any, context: "str | None", execute: Callable[[], Any]) -> Any:
        return execute()

    def new_model(self, llm: Any, given: dict[str, Any], start: Event, real: Callable[[], Any]) -> "Answer | None":
        """Returns the answer to a request that the thread has not made before, or None to ask the real model."""
        raise Stop

    def tool_begins(self, call: ToolCall) -> None:
        self.note(call.start)

    def new_tool(self, call: ToolCall, tool: Any, real: Callable[[], Any]) -> "Answer | None":
        """Returns the answer to a call that the thread has not made before, or None to run the real tool."""
        raise Stop

    def direct_tool(self, name: str, arguments: Any) -> "Answer | None":
        """Does the same for a call that the project's own code makes, of which CrewAI records nothing."""
        return None

    def question(self, message: str, output: Any, outcomes: Any) -> str:
        raise Stop

    def record(self, event: Event, origin: "Entry | None") -> None:
        """Stores an event. By default, a run stores nothing."""
