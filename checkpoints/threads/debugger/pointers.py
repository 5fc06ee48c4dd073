"""Finds the pointers to S3 inside a value. The `objects` app opens them."""

from itertools import islice
from typing import Any

from agentdebug.masking import mask_text, under_secret
from agentdebug.web.shortcuts import link
from checkpoints.history.pointers import pointers_in
from checkpoints.history.values import Path, Value
from checkpoints.threads.debugger.view import View
from checkpoints.threads.documents import label_of

_SHOWN = 5


def pointers(value: Value, path: Path, view: View, *, budget: int) -> list[dict[str, Any]]:
    found = (pair for pair in pointers_in(value, path, budget=budget) if pair[0] and not under_secret(pair[0]))
    return [
        {
            "uri": mask_text(pointer.uri),
            "size": pointer.size,
            "url": link("object", view.source, id=view.id, at=view.at, path=label_of(where)),
        }
        for where, pointer in islice(found, _SHOWN)
    ]
