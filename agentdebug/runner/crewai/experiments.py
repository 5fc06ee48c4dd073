"""Steers a fork through its methods and tasks. One that cannot run in the sandbox is copied, or asked for."""

import asyncio
import contextvars
import dataclasses
import inspect
import random
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NoReturn

from ..common.tracebacks import own_traceback
from ..protocol import received
from ..protocol.crewai_progress import Output
from ..protocol.crewai_rows import Event, output_in, with_notes
from ..protocol.messages import CallReport, StepEnding
from ..protocol.results import Ask, AskKind, Finding, FindingKind, ForkOutcome
from ..sandbox import scopes
from ..stand_ins.clock import Clock
from ..wire import Wire
from . import objects, reports
from .changes import Changes
from .entries import Entry, digest, makes_moment, signature_of
from .journal import Journal, new_event, new_id
from .loading import Loaded
from .recordings import Recording
from .runs import Run, Stop
from .threads import Thread

AT_ONCE, ONE_STEP = "^", "*"
_THREADS = 64


@dataclasses.dataclass
class Unit:
    """Holds one run of a method of the flow, or of a task of the crew."""

    name: str
    recorded: "Entry | None"
    alike: bool  # its input and its answers so far are those of the recorded run
    scope: scopes.Scope
    seed: str  # of its random numbers
    how: StepEnding = "ran"
    steadied: bool = False
    state: Any = None  # to record at its end, while a parallel method is changing the real one
    calls: list[CallReport] = dataclasses.field(default_factory=list)
    requests: list[Any] = dataclasses.field(default_factory=list)

    @property
    def cut_off(self) -> str:
        """Returns its attempt at the network, which has ended it."""
        return next((action for action in self.scope.blocked if action.partition(" ")[0] in scopes.NETWORK), "")


current: contextvars.ContextVar["Unit | None"] = contextvars.ContextVar("unit", default=None)


class Experiment(Run):
    def __init__(self, loaded: Loaded, thread: Thread, job: received.Fork, wire: Wire, step: int) -> None:
        super().__init__(loaded, thread)
        self.job, self.wire, self.step, self._first_step = job, wire, step, step
        self.journal = Journal(thread, lambda rows: wire.send({"type": "rows", "rows": rows}), ["llm_call_started"])
        self.recording = Recording(Thread.of(job["record"]).events, thread.events)
        self.recording.in_step = not (job["edits"] or job["as_node"])
        self.changes = Changes(job["root"], job["base"], job["began"])
        self.findings: list[Finding] = []
        self._unplaced: list[tuple[object, Finding]] = []
        self.asks: list[Ask] = []
        self.stopped: ForkOutcome | None = None
        self.due: list[str] = []
        self.problem = ""  # a limit that it has met
        self._finished = Counter(name for name, _ in self.progress.returned)  # so that a method draws alike again
        self._occurrences = Counter(entry.signature for entry in self.entries if entry.succeeded)

    async def run_flow(self, inputs: Any) -> None:
        # Parallel work waits for its turn, so it must not wait for a thread too.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        await super().run_flow(inputs)

    def stop(self, outcome: ForkOutcome, due: str) -> NoReturn:
        with self.journal.changed:
            self.stopped = self.stopped or outcome
            for _, finding in self._unplaced:
                finding["step"] = self.step + 1
            self.recording.in_step = False
            self.due += [due] * (due not in self.due)
            self.journal.changed.notify_all()
        raise Stop

    def gate(self, name: str) -> None:
        """Stops the fork before this work, if it has come as far as it should."""
        until, last, has_moved = self.job["until"], self.job["last_step"], self.step > self._first_step
        is_there = bool(until) and until == name and (has_moved or not self.job["rows"])
        if self.stopped:
            raise Stop
        if is_there or (until == ONE_STEP and has_moved) or (last is not None and self.step >= last):
            self.stop("paused", name)
        if self.step - self._first_step >= self.job["max_steps"] and not self.job["replay"]:
            self.problem = (
                f"The fork was stopped after {self.job['max_steps']} steps, the sandbox's step limit."
                " To allow more, raise max_steps in the source's sandbox table."
            )
            self.stop("failed", name)

    def record(self, event: Event, origin: "Entry | None") -> None:
        unit, is_step = current.get(), makes_moment(event, self.progress.flow)
        if not origin and is_step and event["type"].startswith(("method_", "task_")):
            origin = self._origin_of(event, unit)
            event = {**event, "state": unit.state} if unit and unit.state and "state" in event else event
        if origin and origin.end and origin.kind != "method":  # a method has waited already, off the event loop
            self.recording.wait_for_turn(origin, self.journal.changed)
        with self.journal.changed:
            if self.stopped:
                raise Stop
            if is_step and event["type"].startswith(("method_", "task_")) and self.job["until"] in ("", ONE_STEP):
                self.gate(unit.name if unit else "")
            self.journal.add(with_notes(event, of=origin.end["event_id"]) if origin and origin.end else event)
            if is_step:
                self.step += 1
                is_units = event["type"].startswith("method_") or (
                    event["type"].startswith("task_") and event["task_id"] in self._names
                )
                self._place(unit if is_units else None, origin, event.get("started_event_id"))
            if origin:
                origin.done = True
            self.journal.changed.notify_all()

    def report(self, finding: Finding, about: "Unit | Entry | str") -> None:
        """Adds a finding about a unit, a recorded call, or the call that has this start event.

        Parallel work may take the next steps first, so the finding gets its number when that thing's end is recorded.
        """
        with self.journal.changed:
            finding["step"] = self.step + 1
            self.findings.append(finding)
            self._unplaced.append((about, finding))

    def _place(self, unit: "Unit | None", origin: "Entry | None", start_id: "str | None") -> None:
        waiting, self._unplaced = self._unplaced, []
        for about, finding in waiting:
            if about is unit or about is origin or about == start_id:
                finding["step"] = self.step
            else:
                self._unplaced.append((about, finding))

    def _origin_of(self, end: Event, unit: "Unit | None") -> "Entry | None":
        if end["type"].startswith("method_") or end["task_id"] in self._names:
            return unit.recorded if unit and unit.recorded and unit.recorded.succeeded else None
        return self.recording.take("task", signature_of("task", end), failures=False)

    def key_for(self, signature: str) -> str:
        """Returns the key of the operator's answer. A call that is made again is asked for again."""
        with self.lock:
            self._occurrences[signature] += 1
            return digest([signature, self._occurrences[signature]])

    def ask(self, kind: AskKind, key: str, name: str, due: str, shown: dict[str, Any], why: str = "") -> NoReturn:
        unit = current.get()
        is_past_the_end = not (unit and unit.recorded and unit.recorded.succeeded) and not self._is_more_recorded()
        if self.job["replay"] and is_past_the_end:  # the source did not get there either
            self.stop("paused", due)
        ask: Ask = {
            "kind": kind,
            "key": key,
            "node": unit.name if unit else name,
            "name": name,
            "content": reports.content(shown),
        }
        self.asks.append({**ask, "why": why, "any_value": not self.progress.flow} if why else ask)
        self.stop("needs_answer", due)

    def _is_more_recorded(self) -> bool:
        return any(
            entry.succeeded for kind in ("model", "tool", "method", "task") for entry in self.recording.left(kind)
        )

    def depart(self) -> None:
        """Notes that the fork has got an answer which the source did not."""
        self.recording.in_step = False
        if unit := current.get():
            unit.alike = False

    def copy_inside(self, outer: Entry) -> None:
        """Records again the calls and the tasks that happened inside something that is copied."""
        for entry in self.recording.take_inside(outer):
            assert entry.end
            start = {**entry.start, "event_id": new_id(), "fingerprint_metadata": None}
            self.record(start, None)
            ids = {"event_id": new_id(), "started_event_id": start["event_id"], "fingerprint_metadata": None}
            self.record({**entry.end, **ids}, entry)

    @contextmanager
    def _unit(self, name: str, recorded: "Entry | None", alike: bool) -> Iterator[Unit]:
        clock, seed = Clock(*recorded.span) if recorded else None, f"{name} {self._finished[name]}"
        self._finished[name] += 1
        scope = scopes.Scope(
            stops_at=scopes.NETWORK, skips_sleep=self.job["replay"], clock=clock, chance=random.Random(seed)
        )
        unit, failure = Unit(name, recorded, alike, scope, seed), None
        self.recording.in_step &= alike
        token, step = current.set(unit), self.step
        try:
            yield unit
        except Exception as error:
            failure = error
            raise
        except BaseException:
            unit.how = "stopped"
            raise
        finally:
            current.reset(token)
            if unit.how != "stopped" or unit.calls or self.asks:
                self._report(unit, max(self.step, step + 1), failure)

    def _report(self, unit: Unit, step: int, error: "Exception | None") -> None:
        detail = {"requests": unit.requests, "traceback": own_traceback(error) if error else ""}
        self.wire.send(
            {
                "type": "step",
                "step": {
                    "node": unit.name,
                    "path": [unit.name],
                    "step": step,
                    "how": unit.how,
                    "calls": unit.calls,
                    "blocked": unit.scope.blocked,
                    "steadied": unit.steadied,
                    "error": type(error).__name__ if error else "",
                },
                "detail": reports.content(detail) if any(detail.values()) else None,
            }
        )

    async def new_method(self, name: str, method: Any, arguments: list[Any], execute: Callable[..., Any]) -> Any:
        self.gate(name)
        recorded, state = self.recording.take_unit("method", name), self._state()
        given = _essence(objects.plain(arguments))
        alike = recorded is not None and (state, given) == (recorded.start["state"], _given(recorded))
        if recorded and self.recording.beside(recorded):  # the state that it finds is a matter of timing
            alike |= self.recording.in_step

        async def call(*arguments: Any, **options: Any) -> Any:
            if not inspect.iscoroutinefunction(method):
                return await asyncio.to_thread(_within, unit.scope, lambda: method(*arguments, **options))
            with scopes.entered(unit.scope):
                return await method(*arguments, **options)

        async def attempt(*arguments: Any, **options: Any) -> Any:
            result = None
            try:
                # In a task of its own, so that what it leaves open in CrewAI's event scopes goes with it.
                result = await asyncio.create_task(call(*arguments, **options))
            except BaseException as error:
                if isinstance(error, Stop) or not (unit.cut_off or _is_the_ledgers(error, unit)):
                    raise
            if self.stopped:  # the method has swallowed that
                raise Stop
            result = self._settled(unit, result, {"state": state, "arguments": given})
            if recorded and recorded.succeeded:
                await asyncio.to_thread(self.recording.wait_for_turn, recorded, self.journal.changed)
            return result

        with self._unit(name, recorded, alike) as unit:
            return await execute(attempt, *arguments)

    def _state(self) -> Any:
        return objects.plain(self.root._copy_and_serialize_state())

    def _settled(self, unit: Unit, result: Any, before: dict[str, Any]) -> Any:
        """Returns what a method counts as having returned, and puts the state right."""
        recorded, end = unit.recorded, self._recorded_end(unit)
        if not (recorded and end):
            if not unit.cut_off:
                return result
            answer = self._answer_for(unit, before)
            self.set_state({**before["state"], **{key: value for key, value in answer.items() if key != "__return__"}})
            return self.as_returned(unit.name, answer.get("__return__"))
        beside = self.recording.beside(recorded)
        if self.recording.in_step and any(other.ended > recorded.ended for other in beside):
            unit.state = end["state"]  # the last of them to end shows what they all did
        if unit.cut_off:
            self._copy(unit, recorded, self.root._methods[unit.name])
        else:
            returns_alike = _essence(objects.plain(result)) == _essence(end.get("result"))
            if returns_alike and (unit.state or self._state() == end["state"]):
                return result
            names = {unit.name, *(other.name for other in beside)} & self.root._methods.keys()
            changed = sorted({place for name in names for place in self.changes.behind(self.root._methods[name])})
            if changed or not (self.recording.in_step if beside else self._had_no_choice(unit, recorded)):
                self._differs(unit, changed, returns_alike)
                return result
            unit.how, unit.steadied = ("copied", False) if unit.scope.blocked else ("ran", True)
        is_shared = beside and (unit.state or unit.cut_off)
        self.set_state({**self._state(), **_changes(recorded.start, end)} if is_shared else end["state"])
        return self.as_returned(unit.name, end.get("result"))

    def _recorded_end(self, unit: Unit) -> "Event | None":
        """Returns how a method ended in the source, if it had the same input and answers there."""
        end = unit.recorded.end if unit.recorded and unit.recorded.succeeded and unit.alike else None
        if (
            end and self.progress.flow and self.root._definition.methods[unit.name].human_feedback
        ):  # its own result is in the question
            asked = next((entry for entry in self.recording.left("question") if entry.name == unit.name), None)
            return {**end, "result": asked.start.get("output")} if asked else None
        return end

    def _had_no_choice(self, unit: Unit, recorded: Entry) -> bool:
        """Tells whether chance, the time, the outside or a race between its own crews can explain another result."""
        scope, inner = unit.scope, [entry for entry in self.recording.entries if recorded.holds(entry)]
        drew = scope.chance is not None and scope.chance.getstate() != random.Random(unit.seed).getstate()
        raced = any(self.recording.beside(entry) for entry in inner if entry.kind == "task")
        return bool(drew or scope.clock.reads or scope.blocked or raced)

    def _differs(self, unit: Unit, changed: list[str], returns_alike: bool) -> None:
        self.recording.in_step = False
        if changed:
            self.report(reports.changed_code(unit.name, changed, has_run=True), unit)
        if not returns_alike:  # no state shows that
            kind: FindingKind = "diverged" if self.job["replay"] else "departed"
            found = reports.finding(kind, None, f"`{unit.name}` returns another value")
            self.report({**found, "name": unit.name}, unit)

    def _copy(self, unit: Unit, recorded: Entry, code: Any) -> None:
        unit.how = "copied"
        self.copy_inside(recorded)
        if code and (changed := self.changes.behind(code)):
            self.report(reports.changed_code(unit.name, changed, has_run=False), unit)

    def _answer_for(self, unit: Unit, request: Any) -> Any:
        """Returns the operator's result for a method or a task that cannot run here and cannot be copied."""
        recorded = unit.recorded
        if self.job["replay"] and unit.alike and recorded and recorded.error:
            unit.how = "copied"
            self.copy_inside(recorded)
            raise RuntimeError(recorded.error)
        if (key := self.key_for(digest([unit.name, request]))) not in self.job["answers"]:
            hint = (
                _result_in(recorded.start, recorded.end) if recorded and recorded.end and recorded.succeeded else None
            )
            because = "its input has changed" if recorded and recorded.succeeded else "the source has no result of it"
            why = f"It tried to {unit.cut_off}, which the sandbox does not allow, and {because}."
            if self.progress.flow:
                why += ' Give the state keys that it sets, and what it returns as "__return__".'
            self.ask("node", key, unit.name, unit.name, {"request": request, "hint": hint}, why)
        unit.how = "answered"
        self.depart()
        return self.job["answers"][key]

    def new_task(self, task: Any, context: "str | None", execute: Callable[[], Any]) -> Any:
        self.gate(name := self.task_name(task))
        recorded = self.recording.take_unit("task", name)
        end = recorded.end if recorded and recorded.succeeded else None
        alike = bool(recorded and (recorded.start.get("context") or "") == (context or ""))
        alike &= not end or end["output"].get("description") in (None, task.description)
        with self._unit(name, recorded, alike) as unit:
            try:
                return contextvars.copy_context().run(_within, unit.scope, execute)
            except BaseException as error:
                if isinstance(error, Stop) or not (unit.cut_off or _is_the_ledgers(error, unit)):
                    raise
            if recorded and end and unit.alike:
                self._copy(unit, recorded, None)
                output = Output(name, output_in(end), 0, stored=end["output"])
                cause = f"`{name}` was copied, so a change to its agent would not show"
                if self.job["base"]["changed"]:
                    self.report({**reports.finding("unverified", None, cause), "name": cause}, unit)
            else:
                output = Output(name, self._answer_for(unit, {"task": task.description, "context": context}), 0)
            task.output = objects.task_output(task, output)
            stored = output.stored or {**objects.plain(task.output), "pydantic": None}
            self.note(new_event("task_completed", task_id=str(task.id), task_name=name, output=stored))
            return task.output


def _within(scope: scopes.Scope, work: Callable[[], Any]) -> Any:
    with scopes.entered(scope):
        return work()


def _changes(start: Event, end: Event) -> dict[str, Any]:
    return {key: value for key, value in end["state"].items() if start["state"].get(key) != value}


def _is_the_ledgers(error: BaseException, unit: Unit) -> bool:
    """Tells whether the sandbox's own ledger has held a call, which is then taken as an attempt at the provider."""
    if type(error).__module__.startswith("agentdebug.sdk") and not isinstance(error, Exception):
        unit.scope.blocked.append("connect to the provider of an operation")
        return True
    return False


def _given(recorded: Entry) -> Any:
    return _essence([value for name, value in (recorded.start.get("params") or {}).items() if name[1:].isdecimal()])


def _essence(value: Any) -> Any:
    """Returns a result without what differs between any two runs, such as a crew's count of tokens."""
    if isinstance(value, list):
        return list(map(_essence, value))
    if isinstance(value, dict) and "raw" in value and value.keys() & {"token_usage", "usage_metrics", "output_format"}:
        return value["raw"]
    if isinstance(value, dict) and {"feedback", "timestamp"} <= value.keys():
        return [value["feedback"], _essence(value.get("output"))]
    return {key: _essence(part) for key, part in value.items()} if isinstance(value, dict) else value


def _result_in(start: Event, end: Event) -> Any:
    """Returns a recorded result as the operator would write it."""
    if end["type"] == "task_completed":
        return output_in(end)
    return {**_changes(start, end), **({} if end.get("result") is None else {"__return__": end["result"]})}
