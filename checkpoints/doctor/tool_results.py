"""Checks that each tool call is followed directly by its result, as model providers demand."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.messages import calls_of, text_of
from checkpoints.history.queries.summaries import call_line
from checkpoints.history.values import Value

_SWALLOWED = re.compile(r"GraphInterrupt|NodeInterrupt|\bInterrupt\(value=")
_REJECTED = "Models reject such a history, so later turns fail."


def pairing(case: Case) -> Iterator[Finding]:
    """Finds calls without a result, results that are misplaced or answer no call, and swallowed interrupts."""
    for key, messages in case.conversations.items():
        for finding in chain(_calls(case, messages), _results(case, messages)):
            finding.facts["key"] = key
            yield finding


def _calls(case: Case, messages: list[Value]) -> Iterator[Finding]:
    answered = Counter(str(message.get("tool_call_id")) for message in messages)
    made = Counter(str(call["id"]) for message in messages for call in calls_of(message))
    for position, message in enumerate(messages):
        if message["$message"] != "ai" or not ("tool_calls" in message or "invalid_tool_calls" in message):
            continue
        end = position + 1
        while end < len(messages) and messages[end]["$message"] == "tool":
            end += 1
        in_place = {str(result.get("tool_call_id")) for result in messages[position + 1 : end]}
        for call in calls_of(message):
            if str(call["id"]) in in_place:
                continue
            if answered[str(call["id"])] >= made[str(call["id"])]:  # some providers reuse their ids
                yield replace(_misplaced(case, message, call), facts={"call": call, "at": end})
            elif end < len(messages) or case.status == "done":  # otherwise it is still to be run
                yield replace(
                    _missing(case, message, call, blocks=end < len(messages)), facts={"call": call, "at": end}
                )
        invalid = message.get("invalid_tool_calls")
        for call in invalid if type(invalid) is list else ():
            if type(call) is dict:
                went_on = str(call.get("id")) in in_place or any(m["$message"] == "ai" for m in messages[end:])
                yield Finding(
                    "unparseable-tool-call",
                    "note" if went_on else "problem",
                    case.where_said(message),
                    f"The model's call to `{call.get('name')}` had arguments that are not valid JSON, so it never ran.",
                    "Add an error result for the call so that the model tries again, or remove the message.",
                    evidence=[case.shown(call.get("args"))],
                    facts={"call": call, "at": end, "answered": str(call.get("id")) in in_place},
                )


def _missing(case: Case, asking: Value, call: Value, *, blocks: bool) -> Finding:
    at = case.where_said(asking)
    evidence = [f"{case.shown(call, render=call_line)}, id {call['id']}"]
    step = case.steps.get(at.id)
    culprit = next((task for task in step.tasks if task.state in ("failed", "waiting")), None) if step else None
    cause = f" `{culprit.name}` raised {case.said(culprit.error_text)} on it." if culprit and culprit.error else ""
    if blocks:
        message = f"The call to `{call['name']}` has no result.{cause} {_REJECTED}"
    else:
        message = f"The thread ended on a call to `{call['name']}` that has no result. A further turn may be rejected."
    advice = "Insert a tool message for the call directly after it. Appending one at the end does not help."
    node = culprit.name if culprit else ""
    return Finding("missing-tool-result", "problem" if blocks else "note", at, message, advice, node, evidence)


def _misplaced(case: Case, asking: Value, call: Value) -> Finding:
    return Finding(
        "misplaced-tool-result",
        "problem",
        case.where_said(asking),
        f"The result of `{call['name']}` does not directly follow its call. {_REJECTED}",
        "Move the tool message to just after the message that made the call.",
        evidence=[f"{case.shown(call, render=call_line)}, id {call['id']}"],
    )


def _results(case: Case, messages: list[Value]) -> Iterator[Finding]:
    open_calls: set[str] = set()
    made = [_call_ids(message) for message in messages]
    every_call = {call_id for ids in made for call_id in ids}
    closed: set[str] = set()
    # A graph may run tools without a model, or keep their results in a list of their own.
    roles = {message["$message"] for message in messages}
    for_a_model = "ai" in roles or (case.status == "failed" and roles != {"tool"})
    for position, (message, ids) in enumerate(zip(messages, made, strict=True)):
        open_calls.update(ids)
        if message["$message"] != "tool":
            continue
        call_id, name = str(message.get("tool_call_id")), message.get("name") or "a tool"
        if for_a_model and (call_id not in every_call or (call_id in closed and call_id not in open_calls)):
            kind = "is a second result for its call" if call_id in closed else "answers no call in the conversation"
            yield Finding(
                "orphan-tool-result",
                "problem",
                case.where_said(message),
                f"A result from `{name}` {kind}. {_REJECTED}",
                "Remove the tool message, or restore the message that made the call.",
                evidence=[f"id {call_id}: {case.said(text_of(message))}"],
                facts={"at": position},
            )
        open_calls.discard(call_id)
        closed.add(call_id)
        if "Interrupt" in (start := text_of(message)[:300]) and _SWALLOWED.search(start):
            yield Finding(
                "swallowed-interrupt",
                "problem",
                case.where_said(message),
                f"`{name}` raised an interrupt that was caught and stored as its result, so nobody was asked.",
                "Let GraphInterrupt pass through the tool's error handling. Check what the agent did without the"
                " answer.",
                evidence=[case.said(text_of(message))],
            )


def _call_ids(message: Value) -> list[str]:
    if message["$message"] in ("human", "tool"):
        return []
    invalid = message.get("invalid_tool_calls")
    extra = [call for call in invalid if type(call) is dict and "id" in call] if type(invalid) is list else []
    return [str(call["id"]) for call in (*calls_of(message), *extra)]


CHECKS = [pairing]
