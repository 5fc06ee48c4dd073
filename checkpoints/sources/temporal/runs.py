"""Turns a workflow's runs into one thread, with a moment wherever the workflow's code was given news.

History holds none of the workflow's own variables, so the state is what it was told: input, results and signals.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from checkpoints.history.remarks import Remark
from checkpoints.sources.base.event_logs import Chronicle, SideEffect, printable, utc_time
from checkpoints.sources.base.event_rows import GrowingList, GrowingState
from checkpoints.sources.base.json_states import Moment, Work
from checkpoints.sources.temporal import activities, notes
from checkpoints.sources.temporal.events import ENDS, Event, WorkflowRun, failure_text, name_of, value_of
from checkpoints.sources.temporal.logs import ToldRun, WorkflowLog
from ledger.recorded import Recorded

AFTER_FAILURE = (
    "Fix the cause. A run that is still open then carries on by itself. A closed one needs a reset, which runs every"
    " later activity again, so check its operations first."
)
_CALL_ENDS = {f"{kind}{end}" for kind in ("activityTask", "nexusOperation") for end in ENDS}
_CHILD_ENDS = {"startChildWorkflowExecutionFailed", *(f"childWorkflowExecution{end}" for end in ENDS)}
_CALLS = ("activityTaskScheduled", "nexusOperationScheduled")
_WORDS = {"TimedOut": "Timed out", "Canceled": "Cancelled", "Terminated": "Terminated"}
_WAITING = "The workflow is open with nothing to do, so it waits for a signal or an update."
_CHECK_TWICE = "Check at the provider that it happened only once."


def tell(chronicle: Chronicle, runs: Sequence[WorkflowRun]) -> None:
    """Fills a chronicle from a workflow's runs. A reset branches off the run it copied, and others follow in turn."""
    previous = None
    families: dict[str, dict[str, Recorded]] = {}
    told: list[ToldRun] = []
    for run in sorted(runs, key=lambda run: run.beginning.time):
        replay = _Replay(chronicle, run, previous or _left_out_before(run))
        told.append(replay.told)
        previous = replay.play()
        _remark_on_repeats(chronicle, replay.calls, families.setdefault(run.origin, {}))
    for each in told:
        each.followed = each is not told[-1] or bool(each.run.notes.get(1, {}).get("followed"))
    if replay.continued and not told[-1].followed:
        chronicle.ran(replay.at, Work("next run", "(next run)"))
    chronicle.log = WorkflowLog(told)


def _left_out_before(run: WorkflowRun) -> Moment | None:
    """Returns a stand-in for the end of the run before, where rows hold only this one. Steps keep their numbers."""
    after = run.notes.get(1, {}).get("after")
    return Moment(after["id"], None, utc_time(after["time"]), after["step"], {}) if after else None


def _remark_on_repeats(chronicle: Chronicle, calls: dict[str, Recorded], family: dict[str, Recorded]) -> None:
    """Remarks on the calls that a reset made a second time.

    `family` has the calls of the runs with the same beginning, and gains these.
    """
    abandoned = {(c.tool, c.arguments) for key, c in family.items() if key not in calls and c.state != "failed"}
    for key, call in calls.items():
        if key not in family and call.state != "failed" and (call.tool, call.arguments) in abandoned:
            call.caveat = f"A reset made this call again, with the same input. {call.caveat}".strip()
            message = f"A reset ran `{call.tool}` again, with the same input."
            at = call.checkpoint_id or ""
            chronicle.remark(Remark("repeated-effect", at, message, _CHECK_TWICE, call.tool, (), call.id))
    family |= calls


class _Replay:
    """Goes through the events of one run, and adds them to the chronicle."""

    def __init__(self, chronicle: Chronicle, run: WorkflowRun, previous: Moment | None) -> None:
        self._chronicle, self._run = chronicle, run
        first = run.events[0]
        self._owner = run.origin  # the run that wrote the event at hand
        self._type = name_of(first.details.get("workflowType"))
        self._fixed = {"input": value_of(first.details.get("input"))}
        self._lists = {"results": GrowingList(), "signals": GrowingList()}
        self._open: dict[int, Event] = {}  # activities, children and timers
        self._started: dict[int, Event] = {}
        self._task: Event | None = None  # the workflow task that has not completed
        self._task_error = ""
        self._news = False
        self._failed_here: set[int] = set()
        self.at = chronicle.begin(self._key(first), previous, first.time, dict(self._fixed), self._about(first))
        self._counts: Counter[str] = Counter()
        given = chronicle.moments[f"{self._key(first)}-input"]
        before = next(
            (moment for moment in (previous, *chronicle.moments.values()) if moment and moment.id == given.parent_id),
            None,
        )
        self.told = ToldRun(run, before, [(given, 1), (self.at, 1)], {1: ("input",)})
        self.calls: dict[str, Recorded] = {}
        self.continued = False

    def play(self) -> Moment:
        events = self._run.events
        for event, following in zip(events[1:], [*events[2:], None], strict=False):
            if event.closes_run:
                self._close(event)
                return self.at
            if event.kind.startswith("workflowTask"):
                self._workflow_task(event, following)
            else:
                self._happen(event)
        self._leave_open()
        return self.at

    def _key(self, event: Event) -> str:
        return f"{printable(self._owner)[-12:]}-{event.id}"

    def _about(self, event: Event) -> dict[str, Any]:
        queue = name_of(self._run.events[0].details.get("taskQueue"))
        return {"graph_id": self._type, "task_queue": queue, "run_id": self._owner, "event_id": event.id}

    def _advance(self, event: Event, source: str = "loop", **metadata: Any) -> None:
        values, about = GrowingState(self._fixed, self._lists), self._about(event) | metadata
        self.at = self._chronicle.moment(self._key(event), self.at, event.time, values, about, source)
        self._reached(event)

    def _reached(self, event: Event) -> None:
        self.told.moments.append((self.at, event.id))
        self._news, self._failed_here = False, set()

    def _repair_in(self, text: Any) -> dict[str, Any] | None:
        """Returns the metadata of the repair that wrote this text, if one did.

        If the workflow moved on after the repair's id was chosen, that id would not be the head. The event then counts
        as anyone else's reset or signal.
        """
        if (repair := notes.metadata_in(text)) is None:
            return None
        id_ = repair["agentdebug_id"]
        return repair if id_ in self._chronicle.moments or id_ > self._chronicle.head.id else None

    def _repaired(self, event: Event, metadata: dict[str, Any]) -> None:
        values, about = GrowingState(self._fixed, self._lists), self._about(event) | metadata
        self.at = self._chronicle.repaired(about.pop("agentdebug_id"), self.at, values, about)
        self._reached(event)

    def _workflow_task(self, event: Event, following: Event | None) -> None:
        """Adds a moment when a workflow task completes after news, and a branch at a reset.

        The moment is where the task started, as a reset shares that event with the run that it left.
        """
        if event.kind in ("workflowTaskScheduled", "workflowTaskStarted"):
            self._task = event
            if self._news and self._run.notes.get(event.id, {}).get("pinned"):  # a fork starts at this moment
                self._advance(event)
        elif event.kind == "workflowTaskCompleted" or event.is_reset:
            if self._news and not (following and self._passes_on_failure(following)):
                self._advance(self._task or event)
            self._task, self._task_error = None, ""
        elif event.kind == "workflowTaskFailed":
            cause = str(event.details.get("cause"))
            self._task_error = failure_text(event.details.get("failure")) or printable(cause)
        if event.is_reset:
            base, self._owner = self._owner, str(event.details.get("newRunId") or event.time.isoformat())
            reason = failure_text(event.details.get("failure"))
            base = event.details.get("baseRunId", base)
            if repair := self._repair_in((event.details.get("failure") or {}).get("message")):
                self._repaired(event, {**repair, "base_run_id": base})
            else:
                self._advance(event, "fork", base_run_id=base, agentdebug_title="reset", agentdebug_summary=reason)

    def _passes_on_failure(self, event: Event) -> bool:
        """Returns whether the run ends here with the failure of one of this moment's tasks.

        That task's error then stands for the run's.
        """
        failure = (event.kind == "workflowExecutionFailed" and event.details.get("failure")) or {}
        activity, child = (failure.get(f"{kind}FailureInfo") or {} for kind in ("activity", "childWorkflowExecution"))
        return int(activity.get("scheduledEventId") or child.get("initiatedEventId") or 0) in self._failed_here

    def _happen(self, event: Event) -> None:
        kind, details = event.kind, event.details
        if kind in (*_CALLS, "startChildWorkflowExecutionInitiated", "timerStarted"):
            self._open[event.id] = event
        elif kind == "activityTaskStarted":
            self._started[int(details["scheduledEventId"])] = event
        elif kind in _CALL_ENDS and (scheduled := self._open.pop(int(details["scheduledEventId"]), None)):
            self._end_call(scheduled, activities.ended(scheduled, self._started.get(scheduled.id), event), event)
        elif kind in _CHILD_ENDS and (child := self._open.pop(int(details["initiatedEventId"]), None)):
            error = None if kind.endswith("Completed") else _ending(event)
            self._finish(child, _name(child), "results", value_of(details.get("result")), error, event)
        elif kind in ("timerFired", "timerCanceled"):
            timer = self._open.pop(int(details["startedEventId"]), None)
            if timer and kind == "timerFired":
                self._did(Work(self._key(timer), _name(timer), {}))
        elif kind == "markerRecorded" and (call := activities.local(event)):
            self._end_call(event, call, event)
        elif kind == "workflowExecutionSignaled":
            self._signal(event, printable(details.get("signalName")), value_of(details.get("input")))
        elif kind == "workflowExecutionUpdateAccepted":
            update = (details.get("acceptedRequest") or {}).get("input") or {}
            self._signal(event, name_of(update), value_of(update.get("args")))

    def _did(self, work: Work) -> None:
        self._chronicle.ran(self.at, work)
        self._news = True

    def _signal(self, event: Event, name: str, value: Any) -> None:
        if repair := self._repair_in(event.details.get("identity")):
            self._add(event, "signals", name, value)
            kept = ",".join(task.id for task in self.at.tasks if task.output is not None)
            self._repaired(event, {**repair, "agentdebug_absorbs": kept})
        else:
            self._finish(event, name, "signals", value, None, event)

    def _add(self, event: Event, channel: str, name: str, value: Any) -> None:
        self._lists[channel].add({name: value})
        self.told.values[event.id] = channel, self._counts[channel], name
        self._counts[channel] += 1

    def _finish(self, began: Event, name: str, channel: str, value: Any, error: str | None, end: Event) -> None:
        if error is None:
            self._add(end, channel, name, value)
        else:
            self._failed_here.add(began.id)
        self._did(Work(self._key(began), name, {channel: [{name: value}]} if error is None else None, error))

    def _end_call(self, began: Event, call: SideEffect, end: Event) -> None:
        self._finish(began, call.tool, "results", call.result, call.error, end)
        recorded = self._record(began, call)
        if call.state == "confirmed" and call.earlier:
            message = f"`{call.tool}` succeeded on a retry. An earlier attempt may have had its effect too."
            remark = Remark(
                "repeated-effect", self.at.id, message, _CHECK_TWICE, call.tool, [call.earlier], recorded.id
            )
            self._chronicle.remark(remark)

    def _record(self, began: Event, call: SideEffect) -> Recorded:
        key = f"{self._owner} {began.id}"
        self.calls[key] = self._chronicle.called(key, self.at, call)
        return self.calls[key]

    def _record_open(self, *, running: bool) -> None:
        for event in self._open.values():
            if event.kind in _CALLS:
                self._record(event, activities.unfinished(event, self._run.description, running=running))

    def _close(self, event: Event) -> None:
        self._record_open(running=False)
        self.continued = event.kind.endswith("ContinuedAsNew")
        if self.continued or event.kind.endswith("Completed"):
            output = {} if self.continued else {"output": value_of(event.details.get("result"))}
            self._fixed = self._fixed | output
            self._did(Work(self._key(event), "continue as new" if self.continued else self._type, output))
            self._advance(event)
        elif not self._passes_on_failure(event):
            self._chronicle.ran(self.at, Work(self._key(event), self._type, error=_ending(event)), first=True)

    def _leave_open(self) -> None:
        self._record_open(running=True)
        due = [Work(self._key(event), _name(event)) for event in self._open.values()]
        due.sort(key=lambda work: work.name == "timer")
        if self._task_error:
            due.insert(0, Work("workflow task", self._type, error=self._task_error))
        elif self._task or len(self._run.events) == 1:
            due.append(Work("workflow task", self._type))
            message = f"`{self._type}` has a workflow task that no worker has completed."
            advice = "Check that a worker is polling its task queue."
            since = (self._task.time.timestamp() + 60) if self._task else None
            self._chronicle.remark(Remark("stalled", self.at.id, message, advice, self._type, problem_from=since))
        elif not due:
            due.append(Work("signal", self._type, questions=[{"value": _WAITING}]))
        for work in due:
            self._chronicle.ran(self.at, work)


def _name(event: Event) -> str:
    if event.kind in _CALLS:
        return activities.requested(event).tool
    if event.kind == "timerStarted":
        return "timer"
    return f"child {name_of(event.details.get('workflowType'))}"


def _ending(event: Event) -> str:
    word = next((word for end, word in _WORDS.items() if event.kind.endswith(end)), "")
    details = event.details
    said = failure_text(details.get("failure")) or printable(details.get("reason") or details.get("cause") or "")
    return ": ".join(filter(None, (word, said))) or "It failed without a message"
