"""The page that previews a value in S3, and its download."""

from typing import Any

from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.core.errors import Problem
from agentdebug.web.shortcuts import link, target_of
from checkpoints.objects import contents
from checkpoints.objects.forms import ObjectQuery
from checkpoints.threads.documents import label_of

_CHECKED_UNASKED_BYTES = 32 * 2**20


def _found(request: HttpRequest, source: str, query: dict[str, Any]) -> contents.FoundPointer:
    return contents.find(source, query["id"], query["at"], query["path"], by=user_of(request))


@requires("viewer", on=places.thread)
def object_page(request: HttpRequest, source: str) -> HttpResponse:
    query = ObjectQuery(request.GET).checked()
    found = _found(request, source, query)
    where = {"id": found.place.thread_id, "at": found.checkpoint_id, "path": query["path"]}
    context: dict[str, Any] = {
        **contents.promised(found),
        "thread_id": found.place.thread_id,
        "path": label_of(found.path),
        "back": link("thread", source, **where, tab="state"),
        "verify_url": link("object", source, **where, verify=1),
        "download_url": link("download-object", source, **where),
    }
    partial, checking, status = target_of(request) is not None, query["verify"], 200
    try:
        context |= {} if partial and checking else contents.describe(found)
        context |= contents.verify(found) if checking else {}
    except Problem as problem:
        context["problem"], status = problem, problem.status
    context["check_now"] = (size := context.get("size")) is not None and size <= _CHECKED_UNASKED_BYTES
    template = ("objects/_checksum.html" if checking else "objects/_object.html") if partial else "objects/object.html"
    return render(request, template, context, status=status)


@requires("viewer", on=places.thread)
@require_POST
def download_object(request: HttpRequest, source: str) -> StreamingHttpResponse:
    return contents.download(_found(request, source, ObjectQuery(request.GET).checked()))
