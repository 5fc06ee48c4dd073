"""The tools that read threads."""

import json
from typing import Annotated, Any, Literal

from django.http import HttpRequest
from msgspec import Meta, Struct

from agentdebug.mcp.server import (
    PAGE_CHARACTERS,
    Offset,
    Reply,
    SourceName,
    StepName,
    ThreadName,
    brief,
    only,
    page_of,
    reply,
    source_for,
    text_of,
    thread_page,
    tool,
)
from agentdebug.web.shortcuts import link
from checkpoints.threads import api as threads
from checkpoints.threads.why import api as causes
from checkpoints.threads.why import stories

_Pairs = Annotated[list[str], Meta(max_length=20, description="Each is written name=value.")]
_ORIGINS_SHOWN = 3


class _Thread(Struct, kw_only=True):
    thread_id: ThreadName
    source: SourceName = ""


class ListThreads(Struct, kw_only=True):
    source: SourceName = ""
    text: Annotated[str, Meta(description='Words or an id that the thread holds. Put a "phrase" in quotes.')] = ""
    status: Literal["", "failed", "interrupted", "pending", "done", "unreadable"] = ""
    tool: Annotated[str, Meta(description="A tool that was called.")] = ""
    argument: _Pairs = []
    node: Annotated[str, Meta(description="A node that ran or is due.")] = ""
    check: Annotated[str, Meta(description="A kind of finding, as this tool lists them under `findings`.")] = ""
    metadata: _Pairs = []
    mark: Literal["", "good", "wrong"] = ""
    since: Annotated[str, Meta(description="An age such as 6h, or a date.")] = ""
    after: Annotated[str, Meta(description="Pass the last reply's `next_after` to get more.")] = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


@tool(read_only=True)
def list_threads(request: HttpRequest, asked: ListThreads) -> Reply:
    """Finds threads, newest first. Each comes with its status, what the user asked, its tools and its findings."""
    source = source_for(request, asked.source)
    shared = {
        name: getattr(asked, name) for name in ("status", "tool", "argument", "check", "metadata", "mark", "since")
    }
    filters = {**shared, "q": asked.text, "ran": asked.node}
    found = threads.list_threads(request, source=source, **filters, after=asked.after, limit=asked.limit)
    listed = [
        only(thread, "thread_id", "status", "node", "request", "summary", "tools", "mark")
        | {"updated_at": thread["updated_at"][:19]}
        | only({"findings": [f"{it['check']} ({it['severity']})" for it in thread.get("findings", ())]}, "findings")
        for thread in found["threads"]
    ]
    standing = found["source"]
    advice = "The index is not complete yet, so threads may be missing." if standing.progress else ""
    data = {"threads": listed, **only({"source_error": standing.error}, "source_error")}
    return reply(request, link("threads", source, **filters), data, advice, source=source, next_after=found["next"])


class ShowThread(_Thread, kw_only=True):
    step: Annotated[StepName, Meta(description="Show only this step, with its texts at length.")] = None
    start: Annotated[StepName, Meta(description="Show as much as fits from this step on.")] = None
    budget: Annotated[int, Meta(ge=stories.LEAST_BUDGET, le=100_000, description="In characters.")] = stories.BUDGET


@tool(read_only=True)
def show_thread(request: HttpRequest, asked: ShowThread) -> Reply:
    """Shows a thread or a fork as a person would read it: findings, operations, and each turn with its calls.

    Each line begins with its step's number, which the other tools take. A line in brackets says how to get what was
    left out.
    """
    source, step = source_for(request, asked.source, asked.thread_id), text_of(asked.step)
    told = causes.get_story(
        request, source=source, id=asked.thread_id, step=step, start=text_of(asked.start), budget=asked.budget
    )

    def hint(what: str, number: int | None) -> str:
        return "a larger budget, or with get_state" if what == "budget" else f"{what}={number}"

    lines = list(filter(None, stories.as_lines(told, hint, of_one_step=bool(step))))
    return reply(request, thread_page(source, asked.thread_id, at=step), lines)


class GetState(_Thread, kw_only=True):
    step: StepName = None
    path: Annotated[str, Meta(description="One part of the state, such as messages[3].tool_calls[0].args")] = ""
    offset: Offset = 0


@tool(read_only=True)
def get_state(request: HttpRequest, asked: GetState) -> Reply:
    """Returns the state at a step, or at the end, as JSON. Use it to see the paths that fork and propose_repair set.

    A value that is too long comes as pieces of its JSON text.
    """
    source, at = source_for(request, asked.source, asked.thread_id), text_of(asked.step)
    found = threads.get_state(request, source=source, id=asked.thread_id, at=at, path=asked.path)
    data, end = only(found, "caveats") | {"value": found["value"]}, asked.offset + PAGE_CHARACTERS
    if len(text := json.dumps(found["value"], ensure_ascii=False)) > PAGE_CHARACTERS:
        data = only(found, "caveats") | {"characters": len(text), "piece": text[asked.offset : end]}
    page = thread_page(source, asked.thread_id, at=at, tab="state", path=asked.path)
    return reply(request, page, data, next_offset=end if end < len(text) else None)


class Diff(_Thread, kw_only=True):
    old: Annotated[StepName, Meta(description="By default, the step before `new`.")] = None
    new: Annotated[StepName, Meta(description="By default, the last step.")] = None
    other: Annotated[str, Meta(description="Another thread of the source, such as a good one.")] = ""
    offset: Offset = 0


@tool(read_only=True)
def diff(request: HttpRequest, asked: Diff) -> Reply:
    """Lists how the state differs between two steps of a thread. The changes apply in order.

    With `other` and no steps, it lays two threads side by side instead, and lists where they did something else.
    """
    source, old, new = source_for(request, asked.source, asked.thread_id), text_of(asked.old), text_of(asked.new)
    if asked.other and not (old or new):
        return _side_by_side(request, source, asked)
    found = threads.get_diff(request, source=source, id=asked.thread_id, old=old, new=new, other=asked.other)
    changes, following = page_of([{key: brief(part) for key, part in change.items()} for change in found], asked.offset)
    page = thread_page(source, asked.thread_id, at=new, tab="changes", against=old, other=asked.other)
    return reply(request, page, changes, next_offset=following)


def _side_by_side(request: HttpRequest, source: str, asked: Diff) -> Reply:
    def said(event: dict[str, Any] | None) -> str | None:
        return f"step {event['step']}, {event['who']}: {event['text']}" if event else None

    found = causes.get_side_by_side(request, source=source, id=asked.thread_id, other=asked.other, limit=10**9)
    rows = [{"this": said(row["left"]), "other": said(row["right"])} for row in found["rows"] if row["how"] != "same"]
    listed, following = page_of(rows, asked.offset)
    page = link("side-by-side", source, id=asked.thread_id, other=asked.other)
    return reply(request, page, listed, next_offset=following)


class Trace(_Thread, kw_only=True):
    step: Annotated[StepName, Meta(description="Trace only this step's calls, or `path` at this step.")] = None
    path: Annotated[str, Meta(description="Trace this value of the state, and list what used and changed it.")] = ""
    offset: Offset = 0


@tool(read_only=True)
def trace(request: HttpRequest, asked: Trace) -> Reply:
    """Says where each argument of each tool call first appeared: in the user's words, a tool's result, the system
    prompt, a node's write, or nowhere. To follow a link further back, call it with an origin's `step` and `path`.
    """
    source, at = source_for(request, asked.source, asked.thread_id), text_of(asked.step)
    found = causes.get_trace(request, source=source, id=asked.thread_id, at=at, path=asked.path)
    values, following = page_of(list(map(_traced, found)), asked.offset)
    data = {"values": values}
    if asked.path:
        changes = threads.get_blame(request, source=source, id=asked.thread_id, path=asked.path, at=at, limit=10)
        data["last_changes"] = [only(it, "step", "nodes") | {"new": brief(it.get("new"), 200)} for it in changes]
    page = thread_page(source, asked.thread_id, at=at, tab="origin" if asked.path else "conversation", path=asked.path)
    return reply(request, page, data, next_offset=following)


def _traced(entry: dict[str, Any]) -> dict[str, Any]:
    def mention(found: dict[str, Any]) -> dict[str, Any]:
        # Inside a subgraph, only the checkpoint's id names the step.
        step = found["checkpoint_id"] if found["namespace"] else found["step"]
        return {"step": step, **only(found, "kind", "path"), "text": "".join(found["excerpt"])}

    lists = {
        "origins": list(map(mention, entry["origins"][:_ORIGINS_SHOWN])),
        "resembles": entry["resembles"] and mention(entry["resembles"]),
        "uses": list(map(mention, entry.get("uses", ()))),
    }
    about = {"path": entry["state_path"], "value": brief(entry["value"], 200), "comes_from": entry["comes_from"]}
    return only(entry, "step", "tool") | about | only(lists, *lists)


class Why(_Thread, kw_only=True):
    same: Annotated[
        str, Meta(description="Metadata that threads of one kind share. By default, similar ones count.")
    ] = ""
    good: Annotated[str, Meta(description="The metadata of good threads, as name=value, beside people's marks.")] = ""
    effects: Annotated[list[str], Meta(description="Tools that change something, as names or globs like book_*.")] = []


@tool(read_only=True)
def why(request: HttpRequest, asked: Why) -> Reply:
    """Compares a thread with good threads of the same kind, and ranks the suspects with their evidence: an effect that
    differs or is missing, a finding, or a value from nowhere. A suspect is a guess, which a fork can prove.
    """
    source, choices = source_for(request, asked.source, asked.thread_id), {"same": asked.same, "good": asked.good}
    found = causes.get_why(request, source=source, id=asked.thread_id, **choices, effect=asked.effects)
    suspects = [
        only(it, "step", "kind", "message", "evidence", "path", *["checkpoint_id"] * bool(it["namespace"]))
        for it in page_of(found["suspects"], 0)[0]
    ]
    data = {"summary": found["summary"], "suspects": suspects, **only(found, "compared_with", "effects", "notes")}
    advice = (
        "To test a suspect, fork at its `step`, and `set` its `path` to the right value."
        " The state may hold copies of that value, which trace with that `path` lists under `uses`."
    ) * bool(suspects)
    page = thread_page(source, asked.thread_id, tab="why", **choices, effects=",".join(asked.effects))
    return reply(request, page, data, advice)
