"""Notes things that often go with a wrong result. Each is also true of some healthy threads, so none is a problem."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from checkpoints.doctor import texts
from checkpoints.doctor.answers import is_rejection
from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.due_tasks import START
from checkpoints.history.messages import leaves_of, text_of
from checkpoints.history.queries.summaries import call_line, line
from checkpoints.history.spellings import Text, Wanted, kind_of
from checkpoints.history.states import is_state
from checkpoints.history.storage.rows import Ref
from checkpoints.history.transcripts import Exchange
from checkpoints.history.values import Value, canonical

_MOST_UNTRACED = 5
_READS = re.compile(
    r"(?<![a-z])(get|list|ls|search|read|fetch|find|look_?up|query|check|view|show|describe|retrieve|load|grep|glob"
    r"|calc\w*|think\w*|status|poll|wait|track|browse|count|test\w*|todos|transfer_(back_)?to|hand_?off|weather)(?![a-z])"
)
_RESULT_KEY = re.compile("response|answer|result|output|report|verdict|final|decision", re.IGNORECASE)


def tool_errors(case: Case) -> Iterator[Finding]:
    """Notes a tool whose last call failed, in a turn that went on to its end."""
    for transcript in case.transcripts:
        last = {str(e.call["name"]): e for e in transcript.exchanges if e.results and not e.asked.given}
        for name, exchange in last.items():
            result = exchange.results[-1]
            if result.passed_on or not texts.has_failed(result.message) or is_rejection(result):
                continue
            if case.status != "done" and transcript.is_last([result]) and transcript.track.head.next:
                continue  # the model may still try again
            replies = [a for a in transcript.arrivals if a.turn == result.turn and a.role == "ai"]
            told = text_of(replies[-1].message) if replies and replies[-1] is not exchange.asked else ""
            yield Finding(
                "tool-error",
                "note",
                result.step.header.ref,
                f"`{name}` failed, and no later call of it worked: {case.said(text_of(result.message))}",
                "Check that the reply does not claim that it worked.",
                transcript.track.name_of(result.node),
                [case.shown(exchange.call, render=call_line), *([f"the reply: {case.said(told)}"] if told else [])],
            )


def may_have_effects(tool: str) -> bool:
    """Guesses from a tool's name whether it changes something."""
    return not _READS.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", tool).lower())


def repeated_calls(case: Case) -> Iterator[Finding]:
    """Notes a call that seems to change something, and worked twice with equal arguments."""
    guarded = {entry.tool for entry in case.operations}  # the ledger answers or holds a second call
    for transcript in case.transcripts:
        by_tool: dict[str, list[Exchange]] = {}
        for exchange in transcript.exchanges:
            if exchange.results and not (exchange.asked.given or exchange.asked.passed_on):
                by_tool.setdefault(str(exchange.call["name"]), []).append(exchange)
        for name, exchanges in by_tool.items():
            if len(exchanges) < 2 or name in guarded or not may_have_effects(name):
                continue
            seen: dict[str, Exchange] = {}
            for exchange in exchanges:
                if texts.has_failed((result := exchange.results[-1]).message) or is_rejection(result):
                    continue
                if (first := seen.setdefault(canonical(exchange.call["args"]), exchange)) is not exchange:
                    yield Finding(
                        "repeated-call",
                        "note",
                        exchange.asked.step.header.ref,
                        f"The model called `{name}` twice with equal arguments, and it ran both times.",
                        "If the tool changes something, check that first. Then guard it with the ledger.",
                        transcript.track.name_of(exchange.asked.node),
                        [
                            case.shown(exchange.call, render=call_line),
                            *(case.said(text_of(e.results[-1].message)) for e in (first, exchange)),
                        ],
                    )
                    break


def untraced_values(case: Case) -> Iterator[Finding]:
    """Notes an id or an amount in a call's arguments that neither the user, a tool nor the state had given."""
    return islice(_untraced(case), _MOST_UNTRACED)  # each takes a read of the state


def _untraced(case: Case) -> Iterator[Finding]:
    for transcript in case.transcripts:
        if not transcript.exchanges:
            continue
        told: list[Text] = []
        reported: set[str] = set()
        for arrival in transcript.arrivals:
            message = arrival.message
            if arrival.role != "ai" or arrival.given:
                told.append(Text(text_of(message) + (f" {line(message['artifact'])}" if "artifact" in message else "")))
                continue
            for call in () if arrival.passed_on else message.get("tool_calls", ()):
                for key, value in leaves_of(call["args"]):
                    kind = kind_of(key, value)
                    if not kind or str(value) in reported or _is_held(reversed(told), key, value, kind):
                        continue
                    reported.add(str(value))
                    if _is_held([Text(_beside_messages(case, arrival.step.header.ref))], key, value, kind):
                        continue
                    yield Finding(
                        "untraced-value",
                        "note",
                        arrival.step.header.ref,
                        f"The {kind} {case.shown(value, (key,))} that was passed to `{call['name']}`"
                        " appears nowhere earlier."
                        f" The model may have {'made it up' if kind == 'id' else 'worked it out, or made it up'}.",
                        "Check the value. It may also come from a prompt that the state does not hold.",
                        transcript.track.name_of(arrival.node),
                        [case.shown(call, render=call_line)],
                        f"An {kind} that was passed to `{call['name']}` appears nowhere earlier.",
                    )


def _is_held(told: Iterable[Text], key: str, value: Value, kind: str) -> bool:
    """Tells whether any text has the value. An amount may be in cents on one side, and in whole units on the other."""
    wanted = Wanted(value, key)
    return any(wanted.find(text) or (kind == "amount" and wanted.scaled(text)) for text in told)


def _beside_messages(case: Case, ref: Ref) -> str:
    """Returns the state's other values and the metadata before a step, and any answer that a person gave."""
    step = case.step_at(ref)
    before = ref._replace(id=step.header.parent_id) if step and step.header.parent_id else ref
    keys = [key for key in case.state.channels if key not in case.conversations]
    values = case.reader.states.at(before, keys).channels if keys else {}
    answers = [task.answers for each in case.lineage for task in each.tasks]
    return line([values, step.header.metadata if step else {}, answers])


def stale_results(case: Case) -> Iterator[Finding]:
    """Notes a result that the turn before wrote and the last turn did not, so that the caller got it again."""
    keys = [key for key, value in case.state.channels.items() if value and _RESULT_KEY.search(key)]
    if case.status != "done" or not keys:
        return
    runs: list[dict[str, str]] = []
    for step in case.lineage:
        runs += [{}] if step.header.source == "input" or not runs else []
        runs[-1] |= {
            write.channel: task.name for task in step.tasks for write in task.output if is_state(write.channel)
        }
        runs[-1] |= {write.channel: START for write in step.loose_writes}
    if len(runs) < 2 or case.head.header.source != "loop" or not runs[-1]:
        return
    for key in keys:
        if key not in runs[-1] and runs[-2].get(key, START) != START and key not in case.conversations:
            yield Finding(
                "stale-result",
                "note",
                case.head.header.ref,
                f"`{key}` is left over from the previous turn."
                " The last turn did not write it, so the caller got the old value.",
                f"Clear `{key}` when a turn begins.",
                runs[-2][key],
                [f"{key} = {case.shown(case.state.channels[key], (key,))}"],
            )


def earlier_errors(case: Case) -> Iterator[Finding]:
    """Notes a run that failed and was never resumed, because new input came."""
    for step, child in case.moves():
        if child.header.source == "input" and step.tasks and (verdict := step.verdict())[0] == "failed" and verdict[1]:
            at, node = case.innermost(step, verdict[1])
            yield Finding(
                "earlier-error",
                "note",
                at,
                f"In an earlier turn, `{node}` raised {case.said(verdict[1].error_text)}. It was never resumed.",
                "Check whether the user got what they asked for in that turn.",
                node,
            )


CHECKS = [tool_errors, repeated_calls, untraced_values, stale_results, earlier_errors]
