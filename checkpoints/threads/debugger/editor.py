"""The editor, in whose rows a person types the edits of a fork or a repair."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from django.http import HttpRequest, HttpResponse

from agentdebug.access.reads import note_read
from agentdebug.access.roles import user_of
from agentdebug.core.errors import BadInput, NotFound
from agentdebug.masking import mask, under_secret
from agentdebug.web.shortcuts import link
from checkpoints.history.diffs import Change, apply
from checkpoints.history.due_tasks import START, UNNAMED
from checkpoints.history.messages import calls_of
from checkpoints.history.paths import parse_path
from checkpoints.history.states import is_state
from checkpoints.history.values import Path, Value, children, is_message, walk
from checkpoints.sources.stores import Store
from checkpoints.threads import documents, edits, names
from checkpoints.threads.debugger import tree
from checkpoints.threads.debugger.timeline import named, one_line
from checkpoints.threads.forms import EditorQuery, EditorRowsForm
from checkpoints.threads.index import contents, heads
from checkpoints.threads.registry import source_of

_SUGGESTIONS = 300
_MAX_EDITED_CHARACTERS = 2**20


def context(request: HttpRequest, source: str, thread_id: str, at: str) -> dict[str, Any]:
    """Returns what a page with the editor needs: the step, its nodes and tools, suggested paths, and the rows."""
    opened = source_of(source, thread_id)
    with opened.read() as reader:
        step = reader.step(reader.locate(thread_id, at)) if at else reader.head(thread_id)
        ref = step.header.ref
        channels = reader.states.at(ref, max_bytes=2**20).channels
        nodes = {name for seen in reader.page(thread_id, ref.ns).steps for name in seen.next} - {START, UNNAMED}
        head = reader.head(thread_id)
        latest = reader.states.at(head.header.ref, max_bytes=2**20).channels
        row = heads.row_for(opened, head, reader.extent(thread_id).checkpoints) if isinstance(opened, Store) else None
    note_read(user_of(request), source, thread_id)
    code = (row and contents.report_on(row)) or {}
    tools = {str(call["name"]) for item in walk(latest) if is_message(item) for call in calls_of(item)}
    keys = set() if ref.ns else {*latest, *filter(is_state, code.get("keys", ()))}
    return {
        "source": source,
        "ref": ref,
        "step": step,
        "capabilities": opened.capabilities,
        "next": named(task for task in step.tasks if task.planned),
        "sends": any(task.send_index is not None for task in step.tasks),
        "nodes": sorted({*nodes, *(() if ref.ns else code.get("nodes", ()))} - {START}),
        "tools": sorted({*tools, *code.get("tools", ())}),
        "keys": sorted(keys),
        "suggestions": [
            (documents.label_of(path), one_line(value, path)[:80])
            for path, value in islice(_parts(channels), _SUGGESTIONS)
        ],
        "rows": EditorRowsForm(request.POST).rows() or [(EditorQuery(request.GET).checked()["path"], "")],
        "typed": request.POST,
        "back": link("thread", source, id=thread_id, ns=ref.ns, at=ref.id),
    }


def _parts(channels: dict[str, Value]) -> Iterator[tuple[Path, Value]]:
    """Yields the paths that are worth suggesting. Of a list it takes only the end, where trouble usually is."""

    def within(path: Path, value: Value) -> Iterator[tuple[Path, Value]]:
        yield path, value
        parts = (children(value) or []) if len(path) < 8 and not under_secret(path) else []
        if is_message(value):
            parts = [(key, part) for key, part in parts if key in ("content", "tool_calls")]
        for key, part in reversed(parts[-8:]) if type(value) is list else parts[:30]:
            yield from within((*path, key), part)

    for key, value in channels.items():
        yield from islice(within((key,), value), _SUGGESTIONS // 3)


def respond(request: HttpRequest, source: str, thread_id: str, at: str) -> HttpResponse:
    """Answers with the present value at a path, to start an edit from. The answer is empty if there is none."""
    with source_of(source, thread_id).read() as reader:
        ref = reader.locate(thread_id, at) if at else reader.head(thread_id).header.ref
        try:
            path = parse_path(EditorQuery(request.GET).checked()["value_of"])
            text = json.dumps(mask(tree.value_at(reader, ref, path), path), indent=2, ensure_ascii=False)
        except (BadInput, NotFound):
            text = ""
    note_read(user_of(request), source, thread_id)
    return HttpResponse(
        text.encode(errors="backslashreplace") if len(text) < _MAX_EDITED_CHARACTERS else "",
        "text/plain; charset=utf-8",
    )


def refuse_new_keys(shown: dict[str, Any], values: Mapping[str, Value], first: Sequence[Change] = ()) -> None:
    """Refuses typed values that add a key to the state, after the changes in `first`. `shown` is the `context`."""
    ref = shown["ref"]
    with source_of(shown["source"], ref.thread_id).read() as reader:
        state = reader.states.at(ref)
    try:
        made = edits.as_changes(edits.edits_for(state, values, first=first))[len(first) :]
    except BadInput:  # making the fork or the repair will say more about it
        return
    names.refuse_new_keys(apply(state.channels, first), made, shown["keys"])


def typed_values(request: HttpRequest) -> dict[str, Value]:
    """Returns the values that were typed into the editor, by their paths. Empty rows are left out."""
    form = EditorRowsForm(request.POST)
    if not form.is_valid():
        raise BadInput(str(form.errors["value"][0]))
    values: dict[str, Value] = form.cleaned_data["value"]
    return values
