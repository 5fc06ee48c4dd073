"""Turns the events of a CrewAI checkpoint into moments: one after each method, task, model call and tool call.

The files' own states are not used. They are written in the background, and often hold a later step's result.
"""

import json
from collections.abc import Sequence
from typing import Any

from agentdebug.runner.protocol.crewai_rows import (
    FORKED,
    MESSAGES,
    OUTPUTS,
    Event,
    Mark,
    PlainEdit,
    begins_branch,
    edited,
    mark_of,
    notes_of,
    output_in,
    parsed,
    reply_in,
    task_name,
    was_blocked,
    with_notes,
)
from checkpoints.history.remarks import Remark
from checkpoints.sources.base.event_logs import Chronicle, SideEffect, printable, utc_time
from checkpoints.sources.base.event_rows import GrowingList, GrowingState
from checkpoints.sources.base.json_states import Moment, Work, chat_message
from checkpoints.sources.crewai.logs import CrewaiLog, Place
from checkpoints.sources.crewai.records import Record

AFTER_FAILURE = (
    "Fix the cause, and resume the thread or restore its last checkpoint. A kickoff with the same id runs every"
    " method again, and CrewAI's own fork calls the real tools."
)
UNNAMED_NEXT, NO_END = "(next method)", "(no end on record)"
OPEN = "agentdebug_open"
"""Is set in the metadata of a moment at which a run stopped before its end."""
_ROLES = {"user": "human", "assistant": "ai", "system": "system", "developer": "system"}
_NEVER_RAN = ("usage_limit", "unknown_tool", "invalid_input", "repeated_call")


def tell(chronicle: Chronicle, records: Sequence[Record]) -> None:
    """Fills a chronicle from a thread's checkpoints.

    Each repeats all earlier events of its run, so those that share a beginning are branches.
    """
    trails = sorted(records, key=lambda record: [utc_time(event["timestamp"]) for event in record.events])
    seen: dict[str, Event] = {}
    log = chronicle.log = CrewaiLog()
    for record, following in zip(trails, [*trails[1:], None], strict=True):
        ids = [event["event_id"] for event in record.events]
        if following and set(ids) <= {event["event_id"] for event in following.events}:
            continue  # two files written at once have the same parent, and are no branches
        parting = next((id_ for id_ in ids if id_ not in seen), None) if ids[0] in seen else None
        # So that a branch tells the same moments when a fork or a repair takes it alone.
        own = (with_notes(event, parts=True) if event["event_id"] == parting else event for event in record.events)
        record.events[:] = [seen.setdefault(event["event_id"], event) for event in own]
        _Replay(chronicle, record, log).play()
    head = chronicle.head.id  # how a branch that was left ends is of no concern
    chronicle.remarks = {key: r for key, r in chronicle.remarks.items() if r.operation_id or r.at == head}


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in after.items() if key not in before or before[key] != value}


def question(message: Any, **more: Any) -> dict[str, Any]:
    return {"value": {"question": message, **{key: value for key, value in more.items() if value}}}


class _Replay:
    """Goes through the events of one branch, and adds them to the chronicle."""

    def __init__(self, chronicle: Chronicle, record: Record, log: CrewaiLog) -> None:
        self._chronicle, self._record, self._log = chronicle, record, log
        self._root = record.events[0]
        self._flow = self._root.get("flow_name")
        self._state: dict[str, Any] = {}
        self._lists = {OUTPUTS: GrowingList(), MESSAGES: GrowingList()}
        self._open: dict[str, Work] = {}  # methods and tasks, by their start events
        self._tools: dict[str, Event] = {}
        self._asked: list[dict[str, Any]] = []  # tool calls that a model made and that have no result yet
        self._prompted: set[str] = set()
        self._tasks_begun: set[str] = set()
        self._ended = False
        self._records_end = record.records_end
        self._due: list[str] = []  # as the last mark names them
        self._stamps: dict[str, Any] = {}  # of the fork or the resume that is running
        self._said: list[str] = []
        self._way: list[tuple[Moment, int, int]] = []  # each moment, the place of its event, and its messages
        self._at = self._begin(self._root)

    def play(self) -> None:
        """Adds every event. The first that no earlier branch has is noted as the one where it `parts`."""
        for place, event in enumerate(self._record.events):
            kind, parts = event["type"], bool(notes_of(event).get("parts"))
            if not (mark := mark_of(event)):
                self._due = []
            if mark:
                self._mark(event, mark, left_by_another=parts)
            elif parts or (begins_branch(event) and event is not self._root):
                self._branch(event, left_by_another=parts)
            self._note_way(place)
            if kind.startswith("tool_usage_"):
                self._tool(event)
            elif kind.startswith("llm_call_"):
                self._model(event)
            elif kind.startswith("task_"):
                self._task(event)
            elif kind.startswith("method_execution_") and event["flow_name"] == self._flow:
                self._method(event)
            elif kind.startswith(self._root["type"].rpartition("_")[0]) and event.get("flow_name") == self._flow:
                self._end(event)
            self._note_way(place)
        self._stop()
        for number, (moment, _, _) in enumerate(self._way):
            self._log.add(moment.id, Place(self._record, self._way, number, self._said))

    def _note_way(self, place: int) -> None:
        if self._way[-1][0] is not self._at:
            self._way.append((self._at, place, len(self._said)))

    def _about(self, event: Event) -> dict[str, Any]:
        return {"graph_id": self._record.name, "event": event["type"], "event_id": event["event_id"], **self._stamps}

    def _state_after(self, start: Event) -> dict[str, Any]:
        """Returns a flow's state after an event. That state first shows in the next method's event."""
        later = self._record.events[self._record.events.index(start) :]
        methods = (e for e in later if e["type"] == "method_execution_started" and e["flow_name"] == self._flow)
        return dict(next((event["state"] for event in methods), self._state))

    def _begin(self, event: Event) -> Moment:
        given = event.get("inputs") or event.get("messages")
        self._state = self._state_after(event) if self._flow else {"inputs": given} if given else {}
        key, time, chronicle = _key(event), utc_time(event["timestamp"]), self._chronicle
        before = chronicle.head if chronicle.moments else None
        start = chronicle.begin(key, before, time, self._state, self._about(event))
        self._way = [(chronicle.moments[f"{key}-input"], 0, 0), (start, 0, 0)]
        return start

    def _advance(self, event: Event, work: Work) -> None:
        self._chronicle.ran(self._at, work)
        values = GrowingState(self._state, self._lists)
        self._at = self._chronicle.moment(
            _key(event), self._at, utc_time(event["timestamp"]), values, self._about(event)
        )

    def _branch(self, event: Event, *, left_by_another: bool) -> None:
        if not left_by_another:
            self._leave_open()
        self._open, self._tools, self._prompted, self._ended, self._stamps = {}, {}, set(), False, {}
        if self._at.source == "fork" and not self._at.tasks:
            return  # a fork's kickoff follows it
        self._state = self._state_after(event)
        forked = event["type"] == FORKED
        about = self._about(event) | {"agentdebug_title": "fork" if forked else "restored"}
        about["agentdebug_summary"] = f"Branch {event.get('branch')}" if forked else "From a checkpoint"
        time, values = utc_time(event["timestamp"]), GrowingState(self._state, self._lists)
        self._at = self._chronicle.moment(f"{_key(event)}-branch", self._at, time, values, about, "fork")

    def _mark(self, event: Event, mark: Mark, *, left_by_another: bool) -> None:
        """Adds what agentdebug did: the edits of a fork or a repair, the start of a resume, or a stop."""
        kind, time = mark["kind"], utc_time(event["timestamp"])
        for id_ in mark.get("unsent", ()):
            self._tools.pop(id_, None)
        self._due = [] if kind == "resume" else self._due  # those are what it goes on with
        if kind in ("update", "resume") and not left_by_another:
            self._leave_open()
        if kind != "stop":
            self._tools = {}
        self._open, self._records_end, self._due = {}, True, mark.get("due", [])
        self._ended = kind != "stop" and mark.get("due") == []
        for edit in mark.get("edits", ()):
            self._edit(edit)
        if kind == "stop":
            return
        values = GrowingState(self._state, self._lists)
        self._stamps = {} if "moment" in mark else mark.get("metadata", {})
        about = self._about(event) | mark.get("metadata", {})
        if kind == "fork":
            self._at.values = values
        elif kind == "resume":
            about |= {"agentdebug_title": "resumed", "agentdebug_summary": "By agentdebug"}
            self._at = self._chronicle.moment(_key(event), self._at, time, values, about, "fork")
        elif "moment" in mark:
            self._at = self._chronicle.repaired(mark["moment"], self._at, values, about)
        else:
            self._at = self._chronicle.moment(_key(event), self._at, time, values, about, "update")

    def _edit(self, edit: PlainEdit) -> None:
        key, *path = edit["path"]
        if key in self._state or key not in self._lists:
            self._state = edited(self._state, edit["path"], edit)
            return
        items = json.loads(b"[%s]" % self._lists[key].packed[1:])
        # The earlier moments share the old list.
        self._lists = {**self._lists, key: GrowingList()}
        self._lists[key].add(*edited(items, [path[0], "kwargs", *path[1:]] if key == MESSAGES else path, edit))

    def _taken(self, event: Event, name: str) -> Work:
        """Removes and returns the open work that this event ends."""
        ids = [id_ for id_, work in self._open.items() if work.name == name]
        id_ = event.get("started_event_id") if event.get("started_event_id") in ids else next(iter(ids), None)
        return self._open.pop(id_) if id_ else Work(event["event_id"], name)

    def _start(self, event: Event, name: str) -> None:
        for work in [work for work in self._open.values() if work.name == name and (work.error or work.questions)]:
            self._chronicle.ran(self._at, self._open.pop(work.id))
        self._open[event["event_id"]] = Work(event["event_id"], name)

    def _method(self, event: Event) -> None:
        name, phase = printable(event["method_name"]), event["type"].rpartition("_")[2]
        if phase == "started":
            return self._start(event, name)
        work = self._taken(event, name)
        if phase == "finished":
            work.output = changes(self._state, event["state"])
            work.output |= {} if event.get("result") is None else {"__return__": event["result"]}
            self._state = dict(event["state"])
            return self._advance(event, work)
        if phase == "paused":
            work.questions = [question(event.get("message"), outcomes=event.get("emit"))]
        else:
            work.error = _error(event)
        self._open[work.id] = work  # it decides the status, even if a parallel method finishes later
        return None

    def _task(self, event: Event) -> None:
        name = task_name(event.get("task_name"))
        if event["type"] == "task_started":
            self._ended = False  # it was the end of an inner crew, such as the one that plans
            self._tasks_begun.add(event.get("task_id") or "")
            self._prompted.discard(event.get("task_id") or "")
            self._start(event, name)
        elif event["type"] == "task_completed":
            item = {name: output_in(event)}
            self._lists[OUTPUTS].add(item)
            self._advance(event, Work(self._taken(event, name).id, name, {OUTPUTS: [item]}))
        elif event["type"] == "task_failed":
            work = self._taken(event, name)
            work.error = _error(event)
            if self._flow:  # its method may catch the error
                self._chronicle.ran(self._at, work)
            else:
                self._open[work.id] = work

    def _model(self, event: Event) -> None:
        if event["type"] != "llm_call_completed":
            return
        speaker, said = printable(event.get("agent_role") or "model").strip(), []
        # Later calls for a task repeat its prompt, and the answers and results that we have already.
        task_id = event.get("task_id") or event.get("agent_id")
        if not (task_id and (task_id in self._prompted or notes_of(event).get("prompted"))):
            said = _prompt(event.get("messages"))
        self._prompted.add(task_id or "")
        reply = reply_in(event)
        content, calls = reply["content"], reply["tool_calls"]
        self._asked = [*calls, *self._asked][:100]
        self._said += [*[""] * len(said), event["event_id"]]
        usage = event.get("usage") or None
        said.append(chat_message("ai", content=content, name=speaker, tool_calls=calls, usage_metadata=usage))
        self._lists[MESSAGES].add(*said)
        self._advance(event, Work(event["event_id"], speaker, {MESSAGES: said}))

    def _tool(self, event: Event) -> None:
        if event["type"] == "tool_usage_started":
            self._tools[event["event_id"]] = event
            return
        # Events of parallel calls name the wrong start, so the tool and its arguments decide.
        starts = [start for start in self._tools.values() if start["tool_name"] == event["tool_name"]]
        starts.sort(key=lambda start: _arguments(start) != _arguments(event))
        start = self._tools.pop(starts[0]["event_id"]) if starts else event
        call = _outcome(start, event)
        if not event.get("from_cache"):
            self._chronicle.called(event["event_id"], self._at, call)
        asked = sorted((c for c in self._asked if c["name"] == call.tool), key=lambda c: c["args"] != call.arguments)
        self._asked = [c for c in self._asked if not asked or c is not asked[0]]
        output = event.get("output", call.error)
        message = chat_message(
            "tool",
            content=output if type(output) is str else json.dumps(output),
            name=call.tool,
            tool_call_id=asked[0]["id"] if asked else None,
            status="error" if call.error else "success",
        )
        self._lists[MESSAGES].add(message)
        self._said.append(event["event_id"])
        self._advance(event, Work(start["event_id"], call.tool, {MESSAGES: [message]}))

    def _end(self, event: Event) -> None:
        phase = event["type"].rpartition("_")[2]
        if phase in ("finished", "completed"):
            self._ended = True
            if event["type"].startswith("lite_agent"):
                self._state = self._state | {"output": event.get("output")}
                self._advance(event, Work(event["event_id"], self._record.name, {"output": event.get("output")}))
        elif phase in ("failed", "error") and not any(work.error for work in self._open.values()):
            self._open[event["event_id"]] = Work(event["event_id"], self._record.name, error=_error(event))

    def _leave_open(self) -> None:
        if not self._ended:
            self._at.metadata[OPEN] = True
        for start in self._tools.values():
            caveat = "It had started when the last checkpoint was written, and no result is on record."
            self._chronicle.called(start["event_id"], self._at, _call(start)._replace(caveat=caveat))
        for name in self._due:
            self._chronicle.ran(self._at, Work(f"due {name}", name))
        if not self._ended:
            tools = [Work(id_, printable(start["tool_name"])) for id_, start in self._tools.items()]
            for work in [*self._open.values(), *tools]:
                self._chronicle.ran(self._at, work, first=True)

    def _stop(self) -> None:
        self._leave_open()
        if self._ended or self._due or any(work.error or work.questions for work in self._at.tasks):
            return
        if not (self._open or self._tools):
            tasks = self._record.tasks
            begun = max((n for n, (id_, _) in enumerate(tasks) if id_ in self._tasks_begun), default=-1)
            following = [Work(*task) for task in tasks[begun + 1 : begun + 2]]
            if self._flow and not self._records_end:
                message = "The flow's end is not on record. It may have finished, or crashed after this step."
                advice = "Add flow_finished and method_execution_failed to the checkpoint's on_events."
                no_ending(self._chronicle, self._at, message, advice)
                return
            if not (self._flow or following):
                if not tasks:  # a crew whose last task is complete has nothing left to do
                    message = "The run's end is not on record. It may have finished, or crashed after this step."
                    no_ending(self._chronicle, self._at, message, "Add the event of its end to on_events.")
                return
            self._chronicle.ran(self._at, following[0] if following else Work("next", UNNAMED_NEXT))
        self._chronicle.remark(stalled(self._at, self._at.tasks[0].name))


def no_ending(chronicle: Chronicle, at: Moment, message: str, advice: str) -> None:
    """Marks a thread whose end is not on record.

    A made-up task is left due, so that the thread is `pending`, and not `done`.
    """
    chronicle.ran(at, Work("next", NO_END))
    chronicle.remark(Remark("no-ending", at.id, message, advice))


def stalled(at: Moment, name: str, evidence: Sequence[str] = ()) -> Remark:
    """Returns the remark that nothing is on record for a task. It becomes a problem after 15 minutes."""
    return Remark(
        "stalled",
        at.id,
        f"Nothing is on record for `{name}`. It may still be working, or it failed or its process died.",
        "Calls made since the last checkpoint leave no trace. Check what it did before you run it again.",
        name,
        evidence,
        problem_from=at.time.timestamp() + 15 * 60 if at.time else 0,
    )


def _key(event: Event) -> str:
    return printable(event["event_id"])[:13]


def _error(event: Event) -> str:
    return printable(event.get("error") or "An error without a message")


def _prompt(messages: Any) -> list[Any]:
    if type(messages) is not list:
        return [chat_message("human", content=messages)] if messages else []
    spoken = (item for item in messages if type(item) is dict and item.get("role") in _ROLES and item.get("content"))
    return [chat_message(_ROLES[item["role"]], content=item["content"]) for item in spoken]


def _arguments(event: Event) -> Any:
    return parsed(event.get("tool_args"))


def _call(start: Event) -> SideEffect:
    return SideEffect(printable(start["tool_name"]), _arguments(start), utc_time(start["timestamp"]))


def _outcome(start: Event, end: Event) -> SideEffect:
    call = _call(start)._replace(ended=utc_time(end["timestamp"]))
    failure, output = end.get("failure") or {}, end.get("output")
    if failure.get("reason") in _NEVER_RAN or was_blocked(end):
        return call._replace(state="failed", error=printable(output), caveat="CrewAI did not let it run.")
    if failure or end["type"] == "tool_usage_error":
        error = printable(failure.get("message") or _error(end))
        return call._replace(error=error, caveat="It ended with an error, which may have come after its effect.")
    return call._replace(state="confirmed", result=output)
