"""The page on which one masked value at a time is revealed."""

from collections.abc import Iterator
from itertools import islice

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from agentdebug.access import places
from agentdebug.access.reads import note_read
from agentdebug.access.roles import requires, user_of
from agentdebug.core.errors import Conflict
from agentdebug.masking import MASKED, mask
from agentdebug.web.shortcuts import link, whole_number
from checkpoints.history.values import Path, Value, children, same
from checkpoints.threads.documents import label_of
from checkpoints.threads.registry import source_of

_LISTED = 500


def masked_parts(value: Value, path: Path) -> Iterator[tuple[Path, Value, Value]]:
    """The smallest parts that masking changes: each one's path, how it is shown, and what it is."""
    shown = mask(value, path)
    if same(shown, value):
        return
    inner = (
        []
        if shown == MASKED
        else [found for key, part in children(value) or () for found in masked_parts(part, (*path, key))]
    )
    yield from inner or [(path, shown, value)]


@requires("reveal", on=places.thread)
def reveal_page(request: HttpRequest, source: str) -> HttpResponse:
    thread_id, at, user = request.GET.get("id", ""), request.GET.get("at", ""), user_of(request)
    with source_of(source, thread_id).read() as reader:
        header = reader.header(reader.locate(thread_id, at)) if at else reader.head(thread_id).header
        channels = reader.states.at(header.ref).channels
    note_read(user, source, thread_id)
    found = (part for key, value in channels.items() for part in masked_parts(value, (key,)))
    parts = list(islice(found, _LISTED))
    rows = [{"label": label_of(path), "value": shown} for path, shown, _ in parts]
    if request.method == "POST":
        number = whole_number(request, "number", request.POST)
        if number >= len(rows) or not at:
            raise Conflict("That value is not masked at this step. Reload the page.")
        what = {"path": rows[number]["label"], "at": header.ref.id, "reason": request.POST.get("reason", "")}
        note_read(user, source, thread_id, reveal=True, **what)
        rows[number] |= {"value": parts[number][2], "revealed": True}
    context = {
        "rows": rows,
        "header": header,
        "here": link("reveal", source, id=thread_id, at=header.ref.id),
        "back": link("thread", source, id=thread_id, ns=header.ref.ns, at=header.ref.id, tab="state"),
    }
    return render(request, "threads/reveal.html", context)
