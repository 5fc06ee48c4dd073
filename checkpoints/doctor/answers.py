"""Checks that what a person answered is what happened."""

import re
from collections.abc import Iterator

from checkpoints.doctor import texts
from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.messages import text_of
from checkpoints.history.queries.summaries import call_line, line, question_line
from checkpoints.history.steps import RESUME, Step, Task
from checkpoints.history.transcripts import Arrival, Exchange, Transcript
from checkpoints.history.values import Value, fields_of, same, without_types

_NO = re.compile(r"\s*(no?|reject(ed)?|den(y|ied)|declined?|cancel(led)?|abort|ignore|false)\W*\Z", re.IGNORECASE)
_DECISION_KEYS = ("type", "action", "decision", "approved", "approve", "confirm", "confirmed", "allow", "status")
_NOT_RUN = re.compile(
    r"reject|denie|declin|cancel|abort|refus|skip|ignor|said no|\bnot?\b|n't\b|\bkept\b|feedback", re.IGNORECASE
)
_REJECTION = re.compile(r"reject|denie|declin|said no|not (approved|executed)", re.IGNORECASE)


def is_rejection(result: Arrival) -> bool:
    """Tells whether a tool's result is a reviewer's refusal, and not the tool's own answer."""
    extras = fields_of(result.message.get("additional_kwargs")) or {}
    if (fields_of(extras.get("lc_data")) or {}).get("decision") == "reject":
        return True
    text = text_of(result.message)[:200]
    if result.task and result.task.answers:
        return any(map(_says_no, result.task.answers)) or bool(
            _REJECTION.search(text) and texts.has_failed(result.message)
        )
    return bool(re.search("user|reviewer|human|operator", text, re.IGNORECASE) and _REJECTION.search(text))


def _says_no(answer: Value) -> bool:
    if type(answer) is list and len(answer) == 1:
        return _says_no(answer[0])
    if fields := fields_of(answer):
        return any(_says_no(fields[key]) for key in (*_DECISION_KEYS, "decisions") if key in fields)
    return answer is False or (type(answer) is str and bool(_NO.match(answer)))


def rejected_calls(case: Case) -> Iterator[Finding]:
    """Finds tool calls that ran although a person had rejected them."""
    for transcript in case.transcripts:
        answered = [(step, task) for step in transcript.track.lineage for task in step.tasks if task.answers]
        for exchange in transcript.exchanges:
            if exchange.asked.passed_on or not exchange.results or not (answered or len(exchange.results) > 1):
                continue
            *earlier, result = exchange.results
            if texts.has_failed(result.message) or is_rejection(result):
                continue
            if any(map(is_rejection, earlier)) or _ran_after_no(transcript, exchange, answered):
                yield Finding(
                    "rejected-call-ran",
                    "problem",
                    result.step.header.ref,
                    f"`{exchange.call['name']}` ran after it was rejected.",
                    "Check what the call did, and undo it. In the graph, route a rejected call past the tools.",
                    transcript.track.name_of(result.node),
                    [
                        case.shown(exchange.call, render=call_line),
                        *(case.said(text_of(r.message)) for r in exchange.results),
                    ],
                )


def _ran_after_no(transcript: Transcript, exchange: Exchange, answered: list[tuple[Step, Task]]) -> bool:
    """Tells whether the last answer about a call was no, and a tool node then gave it an ordinary result."""
    result, name = exchange.results[-1], str(exchange.call["name"])
    # A tool such as `cancel_order` may well say "cancelled" when it has run.
    if "tool" not in result.node.lower() or any(
        word.lower() not in name.lower() for word in _NOT_RUN.findall(text_of(result.message)[:300])
    ):
        return False
    between = [t for step, t in answered if exchange.asked.step.id <= step.id < result.step.id and t is not result.task]
    calls = exchange.asked.message["tool_calls"]
    for task in reversed(between):
        question = line(task.questions[-1].value) if task.questions else ""
        if str(exchange.call["id"]) in question or (name in question and sum(c["name"] == name for c in calls) == 1):
            return len(task.answers) == 1 and _says_no(task.answers[0])
    return False


def ignored_answers(case: Case) -> Iterator[Finding]:
    """Finds a question that was answered twice from one checkpoint. LangGraph keeps giving the first answer."""
    for step, child in case.moves():
        given = [case.reader.decoder.value(write.blob) for write in step.loose_writes if write.channel == RESUME]
        answered = [task for task in step.tasks if task.answers] if given else []
        runs = sum(other.header.source == "loop" for other in case.root.children[step.id])
        # An answer is stored as its schema parsed it, so one that differs is a second one only if the task ran again.
        if not answered or not (runs > 1 or any(task.error is not None for task in answered)):
            continue
        if not any(_is_same(given[0], answer) for task in answered for answer in task.answers):
            task = answered[0]
            first, second = case.shown(task.answers[-1]), case.shown(given[0])
            yield Finding(
                "ignored-answer",
                "problem",
                child.header.ref,
                f"`{task.name}` was answered again, with {second}, but that was ignored."
                f" It used the first answer, {first}.",
                "Check what the first answer led to. To change an answer, repair the state that it led to.",
                task.name,
                [case.shown(question.value, render=question_line) for question in task.questions],
                group=f"A second answer to `{task.name}` was ignored.",
            )


def _is_same(given: Value, stored: Value) -> bool:
    given, stored = without_types(given), without_types(stored)
    if type(given) is dict and type(stored) is dict:  # a schema adds its defaults
        return all(key in stored and _is_same(part, stored[key]) for key, part in given.items())
    return same(given, stored)


CHECKS = [rejected_calls, ignored_answers]
