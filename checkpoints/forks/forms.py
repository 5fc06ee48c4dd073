"""What is typed into the pages of a fork."""

import math
from typing import Any

from django.http import HttpRequest

from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import json_or_text, parse_context
from checkpoints.forks.inputs import bases, fakes
from checkpoints.forks.lifecycle import Experiment
from checkpoints.history.values import Value
from checkpoints.threads.debugger import editor


def fake_rows(request: HttpRequest) -> list[fakes.Row]:
    return [fakes.Row(*row) for row in zip(*map(request.POST.getlist, fakes.Row._fields), strict=False)]


def experiment(request: HttpRequest, at: str) -> Experiment:
    typed = request.POST
    return Experiment(
        at=at,
        values=editor.typed_values(request),
        as_node=typed.get("as_node", "").strip(),
        fakes=fakes.from_rows(fake_rows(request)),
        follow="follow" in typed,
        context=parse_context(typed.get("context", "")),
        live=_live(request) if "live" in typed else None,
        until=until(request),
        base=bases.ref(typed.get("base", "")),
        memory=[name for line in typed.get("memory", "").splitlines() if (name := line.strip())],
    )


def _live(request: HttpRequest) -> dict[str, Any]:
    chosen: dict[str, Any] = {name: request.POST.get(name, "").strip() or None for name in ("prompt", "model")}
    for name, kind in (("temperature", float), ("max_calls", int)):
        try:
            chosen[name] = kind(text) if (text := request.POST.get(name, "").strip()) else None
            if not math.isfinite(chosen[name] or 0):
                raise ValueError
        except (ValueError, OverflowError):
            raise BadInput(f"The {'temperature' if kind is float else 'budget'} must be a number.") from None
    return chosen


def until(request: HttpRequest) -> str:
    if "to_node" not in request.POST:
        return request.POST.get("until", "")
    if not (node := request.POST.get("node", "").strip()):
        raise BadInput("Name the node to run to.")
    return node


def answers(request: HttpRequest) -> dict[str, Value]:
    typed = {name: str(text) for name, text in request.POST.items() if name.startswith("answer-") and str(text).strip()}
    return {name.removeprefix("answer-"): json_or_text(text, "The answer") for name, text in typed.items()}
