"""Runs a copy of a workflow onward from one of its steps, with stand-ins for all that it calls."""

import json
from typing import Any

from temporalio.api.sdk.v1 import WorkflowTaskCompletedMetadata

from ..errors import Refusal
from ..protocol import received
from ..protocol.messages import CallReport
from ..protocol.results import Ask, ForkResult, ForkStop
from ..protocol.rows import unpacked
from ..sandbox import origins
from ..wire import Wire
from . import edits
from .answers import Answers, content, key_of
from .calls import Call, Outcome
from .histories import History, chosen_in, details_of, histories_in, kind_of, value_of
from .records import CANCELLATION, LOCAL_MARKER, SIGNAL, Message, Record, local_inputs
from .replays import Replay, failure_text
from .simulation import Simulation
from .workers import Workflow, workflow_for

_AT_ONCE, _ONE_STEP = "^", "*"
_TIMER = "timer"
_VARIABLES_BEFORE = 1_000  # events before the start, after whose tasks the variables are kept too
_CODEC = (
    "This workflow's payloads go through a codec, and a fork would store them decoded. It can be replayed, and its"
    " variables can be shown."
)


def fork(job: received.Fork, wire: Wire) -> ForkResult:
    (source, _), (start,) = chosen_in(job["record"]), histories_in(job["start"])
    workflow = workflow_for(job, source)
    if job["as_node"] or job["replies"] or job["live"]:
        raise Refusal(
            "A fork of a workflow has no nodes to route as, and calls no model itself. Change an activity's result, or"
            " give the activity a fake."
        )
    run = _Fork(job, wire, workflow, source, start)
    if job["until"] not in ("", _AT_ONCE, _ONE_STEP, *run.nodes) and not job["rows"]:
        raise Refusal(f"The workflow has no activity {job['until']!r}. Its activities are: {', '.join(run.nodes)}.")
    stop = run.run()
    files = sorted(origins.imported_files())
    return {"graph": workflow.reference, "nodes": run.nodes, **stop, "findings": [], "files": files, "code": {}}


class _Fork:
    """One run of a fork. A fork that has stopped runs from its start again, and hands over only what is new."""

    def __init__(self, job: received.Fork, wire: Wire, workflow: Workflow, source: History, start: History) -> None:
        self._job, self._wire, self._workflow, self._source = job, wire, workflow, source
        inputs = self._local_inputs()
        edited, removed = edits.make(source, job["edits"])
        self._history = History(start.run_id, source.events[: len(start.events)], start.notes)
        self._cut, self._step = len(start.events), start.step_at(len(start.events))
        record = Record(source, inputs)
        self._answers = Answers(job, record, self._cut, edited)
        self.nodes = sorted({*workflow.activities, *(call.name for call in record.calls.values())})
        # The messages up to the step that was asked for belong to the fork's start. Later ones are for `follow`.
        asked_at = next(id_ for id_, note in source.notes.items() if note.get("chosen"))
        later = [m for m in record.messages if m.event.event_id > self._cut and m.event.event_id not in removed]
        then = source.events[asked_at - 1].event_time.ToNanoseconds()
        self._given = [message for message in later if job["follow"] or message.due <= then]
        self._withheld = [message for message in later if message not in self._given]
        self._given += [Message(event, then + 1) for event in edits.added_signals(workflow, job["edits"])]
        self._stored = [json.loads(unpacked(row)[1]) for row in (job["rows"] or {"checkpoints": []})["checkpoints"]]
        self._sent, self._waits, self._moved = len(self._stored), 0, False
        self._news: list[tuple[str, CallReport | None, Outcome]] = []  # what the next step will be made of
        self._updates: list[tuple[str, CallReport | None, Outcome]] = []  # recorded only after the task that gets them
        self._asks: list[Ask] = []
        self._stop: ForkStop = {"outcome": "paused", "asks": []}

    def run(self) -> ForkStop:
        self._history.begin_task()
        noted = range(self._cut - _VARIABLES_BEFORE, 2**31)
        self._replay = Replay(self._workflow, self._history, self._job["thread"]["id"], noted)
        self._replay.run(self._go_on)
        if self._replay.misfit and not hasattr(self, "_server"):
            raise Refusal(f"The history does not fit today's code: {self._replay.misfit} Fork from an earlier step.")
        return self._stop

    def _local_inputs(self) -> dict[int, Any]:
        """Learns what the source gave its local activities, by replaying it unedited."""
        markers = (details_of(event) for event in self._source.events if kind_of(event) == "marker_recorded")
        if not any(marker.marker_name == LOCAL_MARKER for marker in markers):
            return {}
        turns = Replay(self._workflow, self._source, self._job["thread"]["id"]).run().turns
        return local_inputs(command for turn in turns for command in turn.commands)

    def _go_on(self) -> None:
        if self._replay.converter.payload_codec or getattr(self._replay.converter, "external_storage", None):
            raise Refusal(_CODEC)
        after = self._source.events[self._cut : self._cut + 1]
        flags = after[0].workflow_task_completed_event_attributes.sdk_metadata if after else None
        self._server = Simulation(self._replay, flags or WorkflowTaskCompletedMetadata())
        for message in [m for m in self._given if m.due <= self._history.now and kind_of(m.event) != SIGNAL]:
            self._send(message)  # an update that this very task was given
        at: int | None = 0
        while at is not None and self._run_task(at):
            at = self._bring_news()
        self._hand_over()

    def _run_task(self, at: int) -> bool:
        """Runs one workflow task, and returns whether the workflow goes on."""
        if self._news:
            self._report()
            self._step += 1
        self._news, self._updates = self._updates, []
        if not self._server.run_task(at, self._local_outcome):
            self._stop = {"outcome": "needs_answer", "asks": self._asks}
            return False
        last = self._history.events[-1]
        if self._replay.failure is None and not self._history.is_closed:
            self._hand_over()
            return True
        self._report()
        self._stop = {"outcome": "finished", "asks": []}
        if self._replay.failure or kind_of(last) == "workflow_execution_failed":
            failure = self._replay.failure or details_of(last).failure
            trace = failure.cause.stack_trace or failure.stack_trace
            self._stop = {"outcome": "failed", "asks": [], "error": failure_text(failure), "traceback": trace}
        if kind_of(last) == "workflow_execution_canceled":
            self._stop = {"outcome": "failed", "asks": [], "error": "The workflow was cancelled."}
        return False

    def _local_outcome(self, call: Call) -> "Outcome | None":
        plan = self._answers.plan(call, self._history.now)
        self._asks = [] if plan.outcome else self._answers.asks([call], self._history.now)
        self._news += [(call.name, plan.report, plan.outcome)] if plan.outcome else []
        return plan.outcome

    def _bring_news(self) -> "int | None":
        """Gives the workflow whatever comes next, and returns when that is. Returns None if the fork stops here."""
        server = self._server
        if server.acknowledgements:
            while server.acknowledgements:
                server.acknowledgements.pop(0)()
            return 0
        while not (coming := self._coming()):
            if not self._ask_for_news():
                return None
        at = min(coming.values())
        due = [item for item, time in coming.items() if time == at]
        if self._pauses_before({item.name for item in due}):
            return None
        for item in sorted(due, key=self._place_in_source):
            if isinstance(item, Message):
                self._send(item)
            else:
                plan = self._answers.plan(item, at)
                server.end(item, outcome := plan.outcome or Outcome("completed" if item.kind == _TIMER else "canceled"))
                self._news.append((item.name, None if item.kind == _TIMER else plan.report, outcome))
        return at

    def _coming(self) -> "dict[Call | Message, int]":
        """Returns when each thing happens that is known to. It is empty while a new call has no answer."""
        now = self._history.now
        found: dict[Call | Message, int] = {message: message.due for message in self._given}
        for call in self._server.open.values():
            plan = self._answers.plan(call, now)
            if plan.outcome or call in self._server.cancelling:
                found[call] = plan.due
            elif call.kind != _TIMER and not plan.recorded:
                return {}
            # A timer that did not fire in the source may be a time limit for a signal, so a person decides.
            elif call.kind == _TIMER and not (plan.recorded or self._withheld):
                found[call] = plan.due + call.command.start_to_fire_timeout.ToNanoseconds()
        return found

    def _place_in_source(self, item: "Call | Message") -> int:
        if isinstance(item, Message):
            return item.event.event_id
        recorded = self._answers.plan(item, 0).recorded
        return recorded.ended_id if recorded else 0

    def _ask_for_news(self) -> bool:
        """Takes the operator's answer to what the workflow waits for. Returns False, and asks, if there is none."""
        now, waiting = self._history.now, list(self._server.open.values())
        calls = [call for call in waiting if call.kind != _TIMER and not self._answers.plan(call, now).outcome]
        if calls:
            asks = self._answers.asks([c for c in calls if not self._answers.plan(c, now).recorded] or calls, now)
            self._stop = {"outcome": "needs_answer", "asks": asks} if asks else self._stop
            return not asks
        self._waits += 1
        key, why = key_of("signal", self._waits), ""
        answers = {**dict(map(tuple, self._job["interrupt_answers"])), **self._job["answers"]}
        if answers.get(key) == _TIMER and waiting:
            timer = min(waiting, key=lambda call: self._fires_at(call))
            plan = self._answers.plan(timer, now)
            plan.outcome, plan.due = Outcome(), self._fires_at(timer)
            return True
        try:
            if key in answers:
                self._given.append(self._answered(answers[key], now))
                return True
        except Refusal as refusal:
            why = str(refusal)
        self._stop = {"outcome": "interrupted", "asks": [self._ask_for_signal(key, why, bool(waiting))]}
        return False

    def _fires_at(self, timer: Call) -> int:
        started = self._history.events[timer.event_id - 1].event_time.ToNanoseconds()
        return int(started + timer.command.start_to_fire_timeout.ToNanoseconds())

    def _answered(self, answer: Any, now: int) -> Message:
        """Returns the message that the operator wrote. The source's next one may also be an update."""
        if self._withheld and answer == _as_written(self._withheld[0]):
            return self._withheld.pop(0)
        message = Message(edits.signal(self._workflow, answer), now)
        self._withheld = self._withheld[bool(self._withheld) and self._withheld[0].name == message.name :]
        return message

    def _ask_for_signal(self, key: str, why: str, has_timer: bool) -> Ask:
        names = ", ".join(f"`{name}`" for name in self._workflow.signals if name) or "it has none"
        text = f'The workflow waits. Send a signal ({names}), written like {{"name": "value"}}.'
        text += f' Or answer "{_TIMER}" to let its time pass.' * has_timer
        hint = _as_written(self._withheld[0]) if self._withheld else None
        name = self._history.start.workflow_type.name
        ask: Ask = {
            "kind": "interrupt",
            "key": key,
            "asked": key,
            "node": name,
            "name": name,
            "content": content(request=text, hint=hint),
        }
        return {**ask, "why": why} if why else ask

    def _send(self, message: Message) -> None:
        self._given.remove(message)
        self._server.send(message)
        if kind_of(message.event) != CANCELLATION:
            (self._news if kind_of(message.event) == SIGNAL else self._updates).append((message.name, None, Outcome()))

    def _pauses_before(self, names: set[str]) -> bool:
        job = self._job
        if self._step - self._history.step_at(self._cut) >= job["max_steps"]:
            error = (
                f"The fork was stopped after {job['max_steps']} steps, the sandbox's step limit."
                " To allow more, raise max_steps in the source's sandbox table."
            )
            self._stop = {"outcome": "failed", "asks": [], "error": error}
            return True
        if len(self._history.events) < len(self._stored):  # it has not got back to where it had stopped
            return False
        moved, self._moved = self._moved, True
        named = job["until"] in names and (moved or not self._stored)
        last = job["last_step"] is not None and self._step >= job["last_step"]
        return job["until"] == _AT_ONCE or (job["until"] == _ONE_STEP and moved) or named or last

    def _report(self) -> None:
        news, self._news = self._news, []
        for name, call, outcome in news if len(self._history.events) > len(self._stored) else ():
            error = outcome.failure.application_failure_info.type if outcome.failure else ""
            self._wire.send(
                {
                    "type": "step",
                    "detail": None,
                    "step": {
                        "node": name,
                        "path": [name],
                        "step": self._step + 1,
                        "how": "answered" if call else "ran",
                        "calls": [call] if call else [],
                        "blocked": [],
                        "steadied": False,
                        "error": error or outcome.ending.replace("completed", "").replace("_", " "),
                    },
                }
            )

    def _hand_over(self) -> None:
        """Sends the new events, each task's with the variables that it left."""
        history, variables = self._history, self._replay.variables
        for event, stored in zip(history.events, self._stored, strict=False):
            if (
                type(event).DESCRIPTOR.fields_by_name[event.WhichOneof("attributes") or "event_id"].json_name
                not in stored
            ):
                raise Refusal(
                    "The workflow's code has changed since this fork stopped, and takes another path. Fork again."
                )
        for id_, found in variables.items():
            history.notes[id_] = {**history.notes.get(id_, {}), "variables": found}
        variables.clear()
        if len(history.events) > self._sent:
            self._wire.send({"type": "rows", "rows": history.rows(max(0, self._sent - 1))})
            self._sent = len(history.events)


def _as_written(message: Message) -> dict[str, Any]:
    is_cancellation = kind_of(message.event) == CANCELLATION
    return {message.name: None if is_cancellation else value_of(edits.payloads_in(message.event))}
