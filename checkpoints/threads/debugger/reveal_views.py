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
from agentdebug.web.forms import posted
from agentdebug.web.shortcuts import link
from checkpoints.history.values import Path, Value, children, same
from checkpoints.threads.documents import label_of
from checkpoints.threads.forms import RevealForm, StepQuery
from checkpoints.threads.registry import source_of

_LISTED = 500


def masked_parts(value: Value, path: Path) -> Iterator[tuple[Path, Value, Value]]:
    """Yields the smallest parts that masking changes. Each comes as its path, its masked value and its real value."""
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
    query = StepQuery(request.GET).checked()
    thread_id, at, user = query["id"], query["at"], user_of(request)
    with source_of(source, thread_id).read() as reader:
        header = reader.header(reader.locate(thread_id, at)) if at else reader.head(thread_id).header
        channels = reader.states.at(header.ref).channels
    note_read(user, source, thread_id)
    found = (part for key, value in channels.items() for part in masked_parts(value, (key,)))
    parts = list(islice(found, _LISTED))
    rows = [{"label": label_of(path), "value": shown} for path, shown, _ in parts]
    form = RevealForm(posted(request))
    if form.is_valid():
        with form.refusals():
            number = form.cleaned_data["number"]
            if number >= len(rows) or not at:
                raise Conflict("That value is not masked at this step. Reload the page.")
            what = {"path": rows[number]["label"], "at": header.ref.id, "reason": form.cleaned_data["reason"]}
            note_read(user, source, thread_id, reveal=True, **what)
            rows[number] |= {"value": parts[number][2], "revealed": True}
    context = {
        "form": form,
        "rows": rows,
        "header": header,
        "here": link("reveal", source, id=thread_id, at=header.ref.id),
        "back": link("thread", source, id=thread_id, ns=header.ref.ns, at=header.ref.id, tab="state"),
    }
    return render(request, "threads/reveal.html", context, status=form.http_status)
