"""Holds what is special about resuming a CrewAI run, which goes on from the start of a method or a task."""

import json
from collections.abc import Iterator

from agentdebug.core.errors import Conflict
from agentdebug.runner.protocol.crewai_progress import Progress
from agentdebug.runner.protocol.crewai_rows import Effect, task_name
from agentdebug.runner.protocol.results import CheckResult
from checkpoints.doctor.case import Case
from checkpoints.history.reader import Reader
from checkpoints.history.remarks import RowsWithRemarks
from checkpoints.history.storage.rows import StoredRows
from checkpoints.production.resumes.reasons import Reason
from checkpoints.sources.base.logs import log_of
from checkpoints.sources.crewai.checkpoints import CheckpointThreads
from checkpoints.sources.crewai.logs import CrewaiLog, row_of
from checkpoints.sources.stores import Store
from ledger import operations

LAYOUT = "crewai"
_ACTS = ("tool_usage_started", "llm_call_completed")  # a reply is handed to the task's callbacks and guardrails


def applies_to(reader: Reader) -> bool:
    return reader.rows.layout == LAYOUT


def must_fit(result: CheckResult) -> None:
    if misfit := result.get("misfit"):
        raise Conflict(f"Today's code does not fit the thread. {misfit}")
    if not result["tasks"]:
        raise Conflict("Nothing is due: under today's code, the thread has no method or task left to run.")


class Standing:
    """Says what a thread would run next, and what of that it has run before."""

    def __init__(self, case: Case, due: list[str] | None) -> None:
        log = log_of(case.reader.rows, case.thread_id)
        assert isinstance(log, CrewaiLog)
        events = log.place(case.head.id).events
        self._case, self._progress = case, Progress(events)
        self._unit = "method" if self._progress.flow else "task"
        self.will_run = due or list(self._progress.open) or case.head.next
        own, family = {event["event_id"] for event in events}, "method_execution" if self._progress.flow else "task"
        branches = {id(place.record): place.record.events for place in log.places.values()}.values()
        ends = [
            (event, task_name(event.get("method_name") or event.get("task_name")))
            for branch in branches
            if branch[0]["event_id"] in own
            for event in branch
            if event["type"].startswith(family) and event.get("flow_name") == self._progress.flow
        ]
        self._left_behind = list(dict.fromkeys(name for event, name in ends if event["event_id"] not in own))
        last = {name: event["type"] for event, name in ends if event["event_id"] in own}
        self._failed = {name for name, kind in last.items() if kind.endswith("_failed")}

    def reasons(self) -> Iterator[Reason]:
        if self._case.head.open_questions:
            text = "CrewAI keeps that question outside the checkpoint. Answer it with `Flow.from_pending(id).resume()`."
            yield Reason("blocked", "It waits for a person", text)
        rows = self._case.reader.rows
        assert isinstance(rows, RowsWithRemarks)
        for remark in (remark for remark in rows.remarks(self._case.thread_id) if remark.check == "unreadable"):
            text = f"{remark.message} Whatever only it records is not known here, and may happen again."
            yield Reason("cannot_tell", "A checkpoint cannot be read", text)
        again = [name for name in self._progress.open if name not in self._left_behind]
        for name in again:
            yield self._again(name)
        for name in self._left_behind:
            text = f"`{name}` has run on a branch that the thread has left. If it comes up, it runs again. {self._rest}"
            yield Reason("cannot_tell", f"A {self._unit} may run again", text)
        if fresh := [name for name in self.will_run if name not in (*again, *self._left_behind)]:
            names = "The next method" if fresh[0].startswith("(") else ", ".join(f"`{name}`" for name in fresh)
            text = f"{names} may have begun after the last checkpoint, where CrewAI records nothing."
            yield Reason("cannot_tell", "It may have begun", f"{text} Only the ledger's SDK stops a repeat of that.")

    def _again(self, name: str) -> Reason:
        title = f"A {self._unit} runs again"
        if name not in self._failed:
            text = f"`{name}` was cut off, and runs again from its start. {self._rest}"
            return Reason("cannot_tell", title, f"{text} So do any calls that it made after the last checkpoint.")
        text = f"`{name}` ran until it raised, and runs again from its start. {self._rest}"
        # If its prompt has changed, the model may ask for the same effect in other words.
        since = self._progress.events[self._progress.since :]
        has_acted = self._progress.flow or any(event["type"] in _ACTS for event in since)
        return Reason("cannot_tell" if has_acted else "safe", title, text)

    @property
    def _rest(self) -> str:
        others = "Its own code and its calls" if self._progress.flow else "Its callbacks, its guardrails and its calls"
        return (
            "A tool call that is confirmed gets its recorded result, if it comes with the same arguments."
            f" {others} with other arguments happen for real, unless the ledger's SDK guards them."
        )


def rows_to_resume(store: Store, reader: Reader, thread_id: str) -> StoredRows:
    """Returns the head's events with nothing masked, and every tool call of its run that is known to have happened.

    These rows go only to the runner in production. A masked value would otherwise be sent in a secret's place.
    """
    assert isinstance(reader.rows, CheckpointThreads)
    chronicle, records = reader.rows.with_keys(thread_id)
    assert isinstance(chronicle.log, CrewaiLog)
    place = chronicle.log.place(chronicle.head.id)
    same_run = (record for record, _ in records if record.events[0]["event_id"] == place.record.events[0]["event_id"])
    ours = {event["event_id"] for record in same_run for event in record.events}
    settled = {operation.id: operation for operation in operations.of_thread(store.config, thread_id) or ()}
    effects: list[Effect] = [
        {
            "id": id_,
            "tool": call.tool,
            "arguments": json.loads(call.arguments),
            "result": json.loads(known.result or "null"),
        }
        for id_, call in chronicle.calls.items()
        for known in [call if call.settled else settled.get(call.id, call)]
        if id_ in ours and known.state == "confirmed"
    ]
    return StoredRows([row_of(chronicle.head.id, {**place.run, "effects": effects}, place.events)])
