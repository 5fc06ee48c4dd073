"""Decides what each call of a fork gets: a fake, the recorded outcome, or what the operator has answered."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from temporalio.api.failure.v1 import Failure

from ..common.fakes import Fakes, error_in
from ..protocol import received
from ..protocol.messages import CallReport
from ..protocol.results import Ask
from ..protocol.rows import Packed, packed
from .calls import Call, Outcome
from .histories import payload_of, value_of, values_of
from .records import Record, RecordedCall


@dataclass
class Plan:
    """What is known of how a call will end."""

    key: str  # of the operator's answer
    recorded: "RecordedCall | None"
    outcome: "Outcome | None" = None
    due: int = 0
    report: "CallReport | None" = None


class Answers:
    def __init__(self, job: received.Fork, record: Record, cut: int, edited: set[int]) -> None:
        """`cut` is the event at which the fork starts, and `edited` has the events whose values were changed."""
        self._job, self._record, self._cut, self._edited = job, record, cut, edited
        self._fakes = Fakes(job["fakes"], {})  # a fork that goes on runs again from its start
        self._unused = [call for id_, call in record.calls.items() if id_ > cut]
        self._plans: dict[Call, Plan] = {}
        self._seen: Counter[str] = Counter()

    def plan(self, call: Call, now: int) -> Plan:
        if call not in self._plans:
            request = json.dumps([call.name, call.request], sort_keys=True)
            self._seen[request] += 1
            plan = self._plans[call] = Plan(key_of(request, self._seen[request]), self._match(call), due=now)
            if (recorded := plan.recorded) and recorded.outcome:
                plan.outcome, plan.due = recorded.outcome, recorded.due
                plan.report = _report(call, "operator" if recorded.ended_id in self._edited else "recording")
            is_edit = recorded and recorded.ended_id in self._edited
            if call.kind != "timer" and not is_edit and (fake := self._fakes.take(call.name, call.arguments)):
                plan.outcome, plan.report = _written(fake[1]), {**_report(call, "fake"), "rule": fake[0]}
        return self._plans[call]

    def asks(self, calls: list[Call], now: int) -> list[Ask]:
        """Returns the asks for these calls. Once all have been answered, it returns none and gives them those outcomes.

        Taking some answers before the others would give another history each time that the fork runs again.
        """
        plans = {call: self.plan(call, now) for call in calls}
        if missing := [self._ask(call, plan) for call, plan in plans.items() if plan.key not in self._job["answers"]]:
            return missing
        for call, plan in plans.items():
            plan.outcome, plan.due = _written(self._job["answers"][plan.key]), now
            plan.report = _report(call, "operator")
        return []

    def _match(self, call: Call) -> "RecordedCall | None":
        if 0 < call.event_id <= self._cut:
            return self._record.calls.get(call.event_id)
        for recorded in self._unused:
            if recorded.name == call.name and _request_of(recorded) == call.request:
                self._unused.remove(recorded)
                return recorded
        return None

    def _ask(self, call: Call, plan: Plan) -> Ask:
        alike = next((other for other in self._unused if other.name == call.name), None)
        result = alike and alike.outcome and alike.outcome.result
        why = "The source made this call with another input." if alike else "The source did not make this call."
        return {
            "kind": "tool",
            "key": plan.key,
            "node": call.name,
            "name": call.name,
            "why": "The source has no outcome for this call." if plan.recorded else why,
            "content": content(request=value_of(call.payloads), hint=value_of([result]) if result else None),
        }


def _request_of(recorded: RecordedCall) -> "list[Any] | None":
    if recorded.name == "timer":
        return [recorded.milliseconds]
    return None if recorded.payloads is None else values_of(recorded.payloads)


def _report(call: Call, answer: Any) -> CallReport:
    return {"kind": "tool", "name": call.name, "answer": answer}


def _written(answer: Any) -> Outcome:
    """Turns a fake or an answer into an outcome. An error is the call's last word, after all its retries."""
    if error_in(answer) is None:
        return Outcome(result=payload_of(answer))
    named, _, text = str(answer["$raise"]).partition(":")
    kind, message = (named, text.strip() or named) if named.isidentifier() else ("", answer["$raise"])
    fields: dict[str, Any] = {"message": message, "application_failure_info": {"type": kind}}
    return Outcome("failed", failure=Failure(**fields))


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def content(**parts: Any) -> Packed:
    """Packs values so that the server can decode them like any stored value."""
    return packed(("json", json.dumps(parts).encode()))
