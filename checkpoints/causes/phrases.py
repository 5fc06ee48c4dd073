"""Puts events and origins into words. All that comes out is masked."""

from checkpoints.causes.events import Event, is_input
from checkpoints.causes.origins import Mention, Traced
from checkpoints.doctor.case import Case
from checkpoints.history.paths import format_path
from checkpoints.history.queries.summaries import call_line, shortened
from checkpoints.history.values import Path, Value

_PARTS_NAMED = 3


def name(case: Case, text: str) -> str:
    """Returns the name of a tool, a node or a thread, to stand in a sentence."""
    return f"`{case.said(text)}`"


def label(case: Case, path: Path) -> str:
    return format_path(tuple(case.mask(key, ()) if isinstance(key, str) else key for key in path))


def call(case: Case, tool: str, arguments: Value) -> str:
    return shortened(call_line({"name": case.said(tool), "args": case.mask(arguments, ())}), 600)


def step_of(event: Event) -> str:
    return f"step {event.step.header.step}" + (" of a subgraph" if event.ref.ns else "")


def source_of(case: Case, event: Event) -> str:
    """Says whose words an event is, as in "the result of `lookup_order`"."""
    node = name(case, event.node) if event.node else "an edit or an unnamed node"
    match event.kind:
        case "result":
            return f"the result of {name(case, event.tool)}" if event.tool else "a tool's result"
        case "call":
            return f"a call of {name(case, event.tool)}" if event.tool else f"a call by {node}"
        case "write" | "note":
            return "the input" if is_input(event) else f"what {node} wrote"
        case "question" | "error":
            return f"the {event.kind} of {node}"
    fixed = {"user": "the user's words", "answer": "a person's answer", "system": "the system prompt"}
    return fixed.get(event.kind, "the model's reply")


def place_of(case: Case, mention: Mention) -> str:
    return f"{source_of(case, mention.event)} at {step_of(mention.event)}"


def origin_of(case: Case, traced: Traced) -> str:
    """Says where a value first appeared, to follow the words "It comes from"."""
    if traced.is_masked:
        return "somewhere that is not shown, as it is masked"
    if traced.by_parts:
        parts = [
            f"{case.said(found.excerpt[1])} from {place_of(case, found)}" for found in traced.origins[:_PARTS_NAMED]
        ]
        return f"no one place, but it has {', '.join(parts)}{', and more' * (len(traced.origins) > _PARTS_NAMED)}"
    if traced.origins:
        return place_of(case, traced.origins[0])
    nowhere = "nowhere that could be read" if has_gaps(case) else "nowhere in the thread"
    if traced.stray:
        return f"{nowhere}, and neither does the {case.said(traced.stray)} in it"
    if near := traced.resembles:
        return f"{nowhere}, but {place_of(case, near)} has {near.excerpt[1]}, which is {near.how}"
    return f"{nowhere}, and first stands in {place_of(case, traced.said)}" if traced.said else nowhere


def has_gaps(case: Case) -> bool:
    """Tells whether a part of the thread is gone or cannot be read, so that a value may have come from there."""
    return case.lineage[0].header.parent_id is not None or any(transcript.unread for transcript in case.transcripts)
