"""Checks the model's replies: those that the provider did not finish, and those that are no answer at all."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from checkpoints.doctor import texts
from checkpoints.doctor.case import Case
from checkpoints.doctor.endings import Ending, ending_of
from checkpoints.doctor.findings import Finding
from checkpoints.history.messages import text_of
from checkpoints.history.queries.summaries import call_line
from checkpoints.history.transcripts import Arrival, Transcript

_ENDINGS = {
    "cut-off": (
        "was cut off by the token limit",
        "Raise the limit on output tokens, or have the graph ask for the rest. Then run the step again.",
    ),
    "filtered": (
        "was blocked by the provider's content filter",
        "Look at what set off the filter, and have the graph tell the user when a reply is filtered.",
    ),
    "refused": (
        "is a refusal",
        "Look at what the model was asked, and have the graph tell the user when the model refused.",
    ),
    "malformed": (
        "was malformed or failed at the provider",
        "Run the step again. If it happens often, simplify the tools' schemas, or have the graph retry.",
    ),
}
_ASKS_AGAIN = re.compile(r"\b(continue|go on|keep going|carry on|again|retry|the rest|finish)\b", re.IGNORECASE)
_ASKS_FOR_CODE = re.compile(r"\b(json|example|format|schema|syntax|payload|(tool|function).call)", re.IGNORECASE)


class Fault(NamedTuple):
    """What is wrong with one reply."""

    check: str
    message: str
    advice: str
    evidence: list[str] = []
    group: str = ""


def faulty_replies(case: Case) -> Iterator[Finding]:
    """Finds replies that were cut off, filtered, refused, malformed or empty, and errors or calls stored as replies."""
    for transcript in case.transcripts:
        turns = transcript.turns
        for number, turn in enumerate(turns):
            replies = [arrival for arrival in turn if arrival.role == "ai" and not arrival.given]
            for position, reply in enumerate(replies):
                last = reply is replies[-1]
                if reply.passed_on or not (fault := _fault(case, transcript, turn, reply, last=last)):
                    continue
                later = [other for other in replies[position + 1 :] if other.step is not reply.step or not other.task]
                if any(other.node == reply.node for other in later):
                    continue  # the node was run again, or was asked for the rest
                unfinished = transcript.is_last(turn) and case.status == "pending" and transcript.track.head.next
                made_good = later or _was_asked_again(turn, turns[number + 1 : number + 2])
                breaks = case.status == "failed" and reply.held and not transcript.is_last(turn)
                yield Finding(
                    fault.check,
                    "note" if made_good or unfinished else "problem",
                    reply.step.header.ref,
                    fault.message
                    + (
                        " Providers refuse a history that has an empty message, so no retry works until it is removed."
                        if breaks and texts.is_blank(reply.message)
                        else ""
                    ),
                    fault.advice,
                    transcript.track.name_of(reply.node),
                    fault.evidence,
                    fault.group or fault.message,
                    {"reply": reply, "ends_thread": last and transcript.is_last(turn) and case.status == "done"},
                )


def _fault(case: Case, transcript: Transcript, turn: Sequence[Arrival], reply: Arrival, *, last: bool) -> Fault | None:
    message = reply.message
    ending = ending_of(message)
    if "tool_calls" in message:
        return None
    if ending:
        return _unfinished(case, reply, ending)
    if texts.is_step_limit(message):
        return Fault(
            "step-limit",
            "The run hit its step limit, and a stock sentence was stored as the reply. The task is unfinished.",
            "Look for a loop before this step. If there is none, raise the recursion limit or the call limit.",
            [case.said(text_of(message))],
        )
    if texts.is_error(message) and not _quotes(turn, text_of(message)):
        text = (
            f"An error was stored as the reply, and the run went on as if it were an answer:"
            f" {case.said(text_of(message))}"
        )
        return Fault("error-as-reply", text, "Remove the reply, and run the step again. Let such errors fail the run.")
    if not last:
        return None
    if texts.is_blank(message) and not (turn[-1].role == "tool" or _has_structured_answer(transcript, reply)):
        what = "has only thinking and no text" if texts.has_thinking(message) else "is empty"
        asked = any(arrival.role == "human" for arrival in transcript.arrivals)
        return Fault(
            "empty-reply",
            f"The model's reply {what}, so the user got {'an empty answer' if 'thinking' in what else 'nothing'}."
            + ("" if asked else " The run had no message from the user."),
            "Check what the model was sent. Then remove the reply, and run the step again.",
        )
    request = " ".join(text_of(arrival.message) for arrival in turn if arrival.role == "human")
    if turn[-1].role != "tool" and (tool := texts.written_call(text_of(message), in_code=True)) is not None:
        if _ASKS_FOR_CODE.search(request) and texts.written_call(text_of(message), in_code=False) is None:
            return None
        what = f"its call of `{case.said(tool)}`" if tool else "a tool call"
        return Fault(
            "call-as-text",
            f"The model wrote {what} as text, so it never ran.",
            "Check that the tools are bound to the model, and that the model's server has the right tool parser.",
            [case.said(text_of(message))],
        )
    return None


def _unfinished(case: Case, reply: Arrival, ending: Ending) -> Fault:
    what, advice = _ENDINGS[ending.kind]
    text = text_of(reply.message).strip()
    message = f"The model's reply {what}{'' if text else ', and is empty'} ({case.said(ending.said)})."
    evidence = [f"it ends: …{case.mask(text[-600:], ())[-80:]}"] if text and ending.kind == "cut-off" else []
    return Fault(f"{ending.kind}-reply", message, advice, [*map(case.said, evidence)], f"The model's reply {what}.")


def _quotes(turn: Sequence[Arrival], text: str) -> bool:
    """Tells whether the text is about an error that the user or a tool reported."""
    names = set(re.findall(r"\b[A-Z]\w*(?:Error|Exception)\b", text[:200]))
    earlier = [arrival.message for arrival in turn if arrival.role in ("human", "tool")]
    return any(name in text_of(message) for name in names for message in earlier) or (
        not names and "Error code" not in text and any(texts.has_failed(message) for message in earlier[-1:])
    )


def _has_structured_answer(transcript: Transcript, reply: Arrival) -> bool:
    """Tells whether the run's answer went to `structured_response`, at the reply's step or after it."""
    lineage = transcript.track.lineage
    since = lineage[max(0, lineage.index(reply.step) - 1) :]
    decoder = transcript.track.reader.decoder
    writes = (write for step in since for task in step.tasks for write in task.output)
    return any(write.channel == "structured_response" and decoder.value(write.blob) for write in writes)


def _was_asked_again(turn: Sequence[Arrival], following: Sequence[Sequence[Arrival]]) -> bool:
    """Tells whether the user's next turn asked for the rest or put the same question, and got a reply."""
    asked = {text_of(arrival.message) for arrival in turn if arrival.from_user}
    for then in following:
        said = [text_of(arrival.message) for arrival in then if arrival.from_user]
        again = any(text in asked or (len(text) < 60 and _ASKS_AGAIN.search(text)) for text in said)
        return again and any(arrival.role == "ai" for arrival in then)
    return False


def cut_off_calls(case: Case) -> Iterator[Finding]:
    """Finds tool calls in a reply that the provider did not finish. LangChain completes their JSON, so they run."""
    for transcript in case.transcripts:
        for exchange in transcript.exchanges:
            asked = exchange.asked
            # Only the last call of a reply was being written when the reply ended.
            if asked.given or asked.passed_on or exchange.call is not asked.message["tool_calls"][-1]:
                continue
            if not (ending := ending_of(asked.message)) or "invalid_tool_calls" in asked.message:
                continue
            ran = any(not texts.has_failed(result.message) for result in exchange.results)
            verb = "ran with" if ran else "failed on" if exchange.results else "is to run with"
            cause = _ENDINGS[ending.kind][0]
            message = f"`{exchange.call['name']}` {verb} arguments that may be cut off, as the reply {cause}"
            yield Finding(
                "cut-off-call",
                "note" if exchange.results and not ran else "problem",
                asked.step.header.ref,
                f"{message} ({case.said(ending.said)}).",
                "Check what the tool did with the truncated arguments. Have the graph run no call of such a reply.",
                transcript.track.name_of(asked.node),
                [case.shown(exchange.call, render=call_line)],
                message,
            )


CHECKS = [cut_off_calls, faulty_replies]
