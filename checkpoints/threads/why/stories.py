"""Tells a thread as a person would read it, within a budget of characters. `show` and the MCP server print this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, takewhile
from typing import Any

from agentdebug.config import SANDBOX_SOURCE
from agentdebug.core.errors import BadInput
from agentdebug.masking import mask_text
from agentdebug.sdk.tables import Operation
from checkpoints.causes import phrases
from checkpoints.causes.events import Event, Events, has_failed, is_input
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.history.queries.summaries import call_line, clipped, line, question_line, shortened
from checkpoints.history.storage.rows import Ref
from ledger import operations

BUDGET, STEP_BUDGET, LEAST_BUDGET = 8_000, 50_000, 1_000
_NARROWEST = 100
_FOR_HINTS = 300  # of the budget, for the lines that say what was left out
_SUMMARY_WIDTH = 300
# How much of the width each kind gets. A system prompt is long, and the same in every thread.
_SHARES = {"user": 2.0, "call": 2.0, "error": 2.0, "question": 2.0, "system": 0.5}

Entry = dict[str, Any]
Hint = Callable[[str, int | None], str]
"""Spells how to ask for more: "step" or "start" with a step's number, or "budget" with None."""


def story(
    case: Case,
    source: str,
    recorded: Sequence[Operation],
    *,
    step: Ref | None = None,
    start: Ref | None = None,
    budget: int | None = None,
) -> dict[str, Any]:
    """Returns a thread's events, findings and operations. With `step`, it has only those of that step, at length.

    With `start`, it has as much as fits from that step on. Otherwise a long thread loses its middle. A `budget` of 0
    sets no limit.
    """
    if budget is not None and 0 != budget < LEAST_BUDGET:
        raise BadInput(f"The budget must be at least {LEAST_BUDGET:,} characters, or 0 for no limit.")
    if step and start:
        raise BadInput("Ask either for one step, or for the thread from a step on.")
    room = (budget or 10**12) if budget is not None else STEP_BUDGET if step else BUDGET
    events, about = Events(case), _about(case, source, recorded, step, room // 3)
    chosen = events.at(step) if step else events.all
    if start:
        moment = events.moment_of(start) or ()
        chosen = [e for e in chosen if e.moment >= moment or events.outer_step(e).header.ref == start]
    room -= _FOR_HINTS + sum(len(text) + 1 for text in _opening(about))
    entries, left_out = _Fitting(events, chosen, room, whole=bool(step)).result(from_the_start=bool(step or start))
    return {**about, "events": entries, "left_out": left_out}


def _about(case: Case, source: str, recorded: Sequence[Operation], step: Ref | None, room: int) -> dict[str, Any]:
    findings = [finding for finding in diagnose(case) if step in (None, finding.at)]
    if source == SANDBOX_SOURCE:  # a fork that waits for an answer has no worker to be missed
        findings = [finding for finding in findings if finding.check != "stalled"]
    made_from = step and (found := case.step_at(step)) and found.header.parent_id
    recorded = [
        op for op in recorded if not step or op.checkpoint_id in (made_from, case.head.id == step.id and step.id)
    ]
    shown = _within((finding.as_json() for finding in findings), _finding_line, room // 2)
    # An unsettled operation matters most, and after it the latest.
    urgent = sorted(recorded, key=lambda operation: (operation.settled, -operation.created_at))
    described = _within((operations.describe(source, op) for op in urgent), _operation_line, room // 2)
    keys = ("id", "tool", "state", "arguments", "result", "error")
    return {
        "thread_id": case.thread_id,
        "status": case.status,
        "last_step": case.head.header.step,
        "next": [mask_text(node, is_name=True) for node in case.head.next[:10]],
        "findings": shown,
        "more_findings": len(findings) - len(shown),
        "operations": [{key: op[key] for key in keys} for op in sorted(described, key=lambda op: op["created_at"])],
        "more_operations": len(recorded) - len(described),
    }


def _within(items: Iterable[Entry], as_line: Callable[[Entry], str], room: int) -> list[Entry]:
    found = []
    for item in items:
        if (room := room - len(as_line(item)) - 1) < 0:
            break
        found.append(item)
    return found


class _Fitting:
    """Cuts every text alike until all events fit. Only when they are as short as is useful does it leave events out."""

    def __init__(self, events: Events, chosen: list[Event], room: int, *, whole: bool) -> None:
        self._events, self._chosen, self._room, self._whole = events, chosen, room, whole
        self._text = cache(lambda event: _text_of(events.case, event, room))

    def result(self, *, from_the_start: bool) -> tuple[list[Entry], dict[str, Any] | None]:
        """Returns the entries, and what says which were left out."""
        chosen, width = self._chosen, self._room
        while width > _NARROWEST and self._count(chosen, width, self._room) < len(chosen):
            width = max(_NARROWEST, int(width * 0.7))
        if self._count(chosen, width, self._room) == len(chosen):
            return [self._entry(event, width) for event in chosen], None
        width, head_room = 2 * width, self._room if from_the_start else self._room // 4
        first = self._whole_steps(self._count(chosen, width, head_room))
        last = len(chosen) - self._count(chosen[first:][::-1], width, self._room - head_room)
        numbers = [self._events.outer_step(chosen[n]).header.step for n in (first, last - 1)]
        left_out = {"events": last - first, "first_step": numbers[0], "last_step": numbers[1], "after": first}
        return [self._entry(event, width) for event in (*chosen[:first], *chosen[last:])], left_out

    def _whole_steps(self, count: int) -> int:
        """Ends a page between two steps, so that the next can begin at a step. One huge step is cut instead."""
        steps = [self._events.outer_step(event) for event in self._chosen[: count + 1]]
        return next(n for n, step in enumerate(steps) if step is steps[-1]) or count

    def _count(self, events: Sequence[Event], width: int, room: int) -> int:
        sizes = (sum(len(text) + 1 for text in _lines_of(self._entry(event, width))) for event in events)
        return sum(1 for _ in takewhile(lambda total: total <= room, accumulate(sizes)))

    def _entry(self, event: Event, width: int) -> Entry:
        limit, text = int(width * _SHARES.get(event.kind, 1)), self._text(event)
        return _entry(self._events, event, text if self._whole else " ".join(text.split()), limit)


def entry_of(events: Events, event: Event, limit: int) -> Entry:
    """Returns one event, masked, with its text cut to `limit` characters."""
    return _entry(events, event, _text_of(events.case, event, limit), limit)


def _entry(events: Events, event: Event, text: str, limit: int) -> Entry:
    return {
        "step": events.outer_step(event).header.step,
        "checkpoint_id": event.ref.id,
        "namespace": event.ref.ns,
        "kind": event.kind,
        "who": _who(events.case, event),
        "text": text[:limit] + "…" * (len(text) > limit),
        "cut": len(text) > limit,
    }


def _text_of(case: Case, event: Event, limit: int) -> str:
    within = event.path if event.kind == "write" else (event.arrival.key,) if event.arrival else ()
    shown = case.mask(clipped(event.value, 2 * limit, limit, 40), within)
    if event.kind == "call":
        return call_line({"name": case.said(event.tool), "args": shown})
    if event.kind == "write":
        return f"{phrases.label(case, event.path) or ('it' if is_input(event) else 'its result')} = {line(shown)}"
    if event.kind == "question":
        return question_line(shown)
    return shown if type(shown) is str and event.kind != "answer" else line(shown)


def _who(case: Case, event: Event) -> str:
    node = "input" if is_input(event) else case.said(event.node.replace("__start__", "input")) or "edit"
    if event.kind == "result":
        failed = event.exchange and has_failed(event)
        return f"{case.said(event.tool) or 'a tool'} {'failed' if failed else 'returned'}"
    if event.kind == "call":
        return f"{node} calls" if event.exchange and event.exchange.results else f"{node} calls, with no result"
    verbs = {"reply": "says", "note": "writes", "write": "sets", "question": "asks", "error": "raised"}
    return f"{node} {verbs[event.kind]}" if event.kind in verbs else event.kind


def _lines_of(entry: Entry) -> list[str]:
    """Only the first line has a step's number, so that no text can pass for an event of its own."""
    first, *rest = entry["text"].splitlines() or [""]
    number = "" if entry["step"] is None else entry["step"]
    return [
        *[""] * (entry["kind"] == "user"),
        f"{number:>4}  {entry['who']}: {first}",
        *(f"      | {text}" for text in rest),
    ]


def _finding_line(finding: Entry) -> str:
    where = f"step {finding['step']}{' of a subgraph' * bool(finding['namespace'])}"
    return shortened(f"{finding['severity'].capitalize()} at {where}: {finding['message']}", _SUMMARY_WIDTH)


def _operation_line(operation: Entry) -> str:
    call = call_line({"name": operation["tool"], "args": clipped(operation["arguments"], 100)})
    ending = operation["error"] or (
        line(clipped(operation["result"], 100)) if operation["state"] == "confirmed" else ""
    )
    return shortened(f"Operation, {operation['state']}: {call}{f' → {ending}' if ending else ''}", _SUMMARY_WIDTH)


def _opening(told: dict[str, Any]) -> Iterator[str]:
    due = f", and {shortened(', '.join(told['next']), 100)} is next" if told["next"] else ""
    yield f"{shortened(told['thread_id'], 100)}: {told['status']}. Its last step is {told['last_step']}{due}."
    yield from map(_finding_line, told["findings"])
    if told["more_findings"]:
        yield f"Findings that are left out: {told['more_findings']}. The doctor lists them all."
    yield from map(_operation_line, told["operations"])
    if told["more_operations"]:
        yield f"Operations that are left out: {told['more_operations']}. The ledger lists them all."


def as_lines(told: dict[str, Any], hint: Hint, *, of_one_step: bool) -> Iterator[str]:
    """Yields a story as lines of text, and says how to get what is not in it."""
    yield from _opening(told)
    gap, entries = told["left_out"], told["events"]
    for number in range(len(entries) + 1):
        if gap and number == gap["after"]:
            way = hint("budget", None) if of_one_step else hint("start", gap["first_step"])
            what = f"{gap['events']:,} events of steps {gap['first_step']} to {gap['last_step']}"
            yield f"      [{what} are left out. Read on with {way}]"
        yield from _lines_of(entries[number]) if number < len(entries) else ()
    if not entries and not gap:
        yield "Nothing was said, called or written here."
    if cut := [entry["step"] for entry in entries if entry["cut"]]:
        way = (
            f"them with {hint('budget', None)}"
            if of_one_step
            else f"one step, for example with {hint('step', cut[-1])}"
        )
        yield f"[Texts that end in … are cut. Read all of {way}]"
