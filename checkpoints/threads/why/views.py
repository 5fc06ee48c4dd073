"""The page that shows two threads side by side."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.config import SANDBOX_SOURCE
from agentdebug.web.filters import visible
from agentdebug.web.shortcuts import link
from checkpoints.threads.debugger.values import marked
from checkpoints.threads.forms import SideBySideQuery
from checkpoints.threads.registry import store_named
from checkpoints.threads.why import pairs

_ROWS = 200


@requires("viewer", on=places.thread)
def side_by_side_page(request: HttpRequest, source: str) -> HttpResponse:
    asked = SideBySideQuery(request.GET).checked()
    names, offset = (asked["id"], asked["other"]), asked["offset"]
    found = pairs.side_by_side(source, *names, offset, _ROWS, by=user_of(request), right_source=asked["other_source"])
    place = {"id": names[0], "other": names[1], "other_source": asked["other_source"]}
    threads = [(source, names[0]), (asked["other_source"] or source, names[1])]
    of_forks = any(name == SANDBOX_SOURCE for name, _ in threads)
    context = {
        "source": source,
        "names": names,
        "rows": [_row(threads, row, of_forks=of_forks) for row in found["rows"]],
        "earlier": offset and link("side-by-side", source, **place, offset=max(0, offset - _ROWS)),
        "later": found["total"] > offset + _ROWS and link("side-by-side", source, **place, offset=offset + _ROWS),
        "threads": threads,
        "ends": link("thread", threads[1][0], id=names[1], tab="changes", other=names[0], other_source=source),
        "can_fork": threads[1][0] == source and not of_forks and not store_named(source).capabilities.fork,
    }
    return render(request, "threads/side_by_side.html", context)


def _row(threads: list[tuple[str, str]], row: dict[str, Any], *, of_forks: bool) -> dict[str, Any]:
    sides = row["left"], row["right"]
    texts = [side and visible(side["text"]) for side in sides]
    # Two people never word a thing alike, so marking their words would only hide the calls that differ.
    if differs := row["how"] == "differs" and (of_forks or row["left"]["kind"] not in ("user", "reply")):
        texts = list(marked(row["left"]["text"], row["right"]["text"]))
    cells = [
        side
        and {
            **side,
            "text": text,
            "url": link("thread", source, id=name, ns=side["namespace"], at=side["checkpoint_id"]),
        }
        for side, text, (source, name) in zip(sides, texts, threads, strict=True)
    ]
    counts = of_forks or (row["left"] or row["right"])["kind"] == "call"
    return {"cells": cells, "how": row["how"], "differs": differs, "stands_out": counts and row["how"] != "same"}
