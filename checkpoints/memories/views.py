"""The pages for long-term memory: a list of namespaces and items, and one item."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_GET

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.web.shortcuts import link
from checkpoints.history.queries.summaries import clipped, line, shortened
from checkpoints.memories import items, names
from checkpoints.memories.forms import MemoryItemQuery, MemoryListQuery, MemoryRevealForm
from checkpoints.memories.tables import NoStore

_PAGE = 50
_CHARACTERS_SHOWN = 200_000


@requires("memory", on=places.source)
@require_GET
def memories(request: HttpRequest, source: str) -> HttpResponse:
    given, user = MemoryListQuery(request.GET).checked(), user_of(request)
    namespace, query, offset, skipped = given["namespace"], given["q"], given["offset"], given["namespaces"]
    try:
        below = items.namespaces(source, namespace, skipped, _PAGE + 1, by=user)
        found = items.items(source, namespace, query, offset, _PAGE, by=user)
    except NoStore as reason:
        return render(request, "memories/list.html", {"source": source, "no_store": reason})
    here = {"namespace": names.reference(names.referred(namespace)), "q": query}
    context = {
        **here,
        "source": source,
        "trail": _trail(source, namespace),
        "below": [{**entry, "url": link("memories", source, namespace=entry["ref"])} for entry in below[:_PAGE]],
        "more_below": len(below) > _PAGE and link("memories", source, **here, namespaces=skipped + _PAGE),
        "rows": [_row(source, item) for item in found["items"]],
        "total": found["total"],
        "searched": found["next"],
        "more": found["next"] and link("memories", source, **here, offset=found["next"]),
    }
    return render(request, "memories/list.html", context)


@requires("memory", on=places.source)
def memory_item(request: HttpRequest, source: str) -> HttpResponse:
    """Shows one item. Only a POST reveals its secrets, so that following a link never does."""
    given = MemoryItemQuery(request.GET).checked()
    namespace, key = given["namespace"], given["key"]
    reveal = request.method == "POST" and MemoryRevealForm(request.POST).checked()["action"] == "reveal"
    item = items.item(source, namespace, key, reveal=reveal, by=user_of(request))
    text = json.dumps(item["value"], indent=2, ensure_ascii=False)
    context = {
        "source": source,
        "trail": _trail(source, namespace),
        "item": _row(source, item),
        "text": text[:_CHARACTERS_SHOWN],
        "cut": len(text) > _CHARACTERS_SHOWN,
        "revealed": reveal,
    }
    return render(request, "memories/item.html", context)


def _row(source: str, item: dict[str, Any]) -> dict[str, Any]:
    return {
        **item,
        "url": link("memory-item", source, **item["ref"]),
        "preview": shortened(line(clipped(item["value"], 200)), 200),
        "expired": item["expires_at"] and item["expires_at"] < timezone.now(),
    }


def _trail(source: str, namespace: str) -> list[tuple[str, str]]:
    """Each enclosing namespace's last label, and its page."""
    labels = names.referred(namespace).split(".") if namespace else []
    enclosing = [".".join(labels[: number + 1]) for number in range(len(labels))]
    shown = names.shown(".".join(labels)).split(".")
    if len(shown) != len(labels):  # a secret spans several of them
        return [(".".join(shown), link("memories", source, namespace=names.reference(name))) for name in enclosing[-1:]]
    return [
        (label, link("memories", source, namespace=names.reference(name)))
        for label, name in zip(shown, enclosing, strict=True)
    ]
