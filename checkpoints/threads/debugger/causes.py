"""Builds the two tabs that look for a cause: Origin, for one value, and Why, for the whole thread."""

from collections.abc import Sequence
from typing import Any

from agentdebug.access.models import User
from agentdebug.sdk.tables import Operation
from agentdebug.web.shortcuts import link
from checkpoints.causes.suspects import Suspect
from checkpoints.doctor.case import Case
from checkpoints.history.paths import parse_path
from checkpoints.history.storage.rows import Ref
from checkpoints.sources.base.protocols import Source
from checkpoints.threads.debugger.values import as_text
from checkpoints.threads.debugger.view import View
from checkpoints.threads.documents import label_of
from checkpoints.threads.forms import WhyQuery
from checkpoints.threads.why import explanations
from checkpoints.threads.why.traces import MAX_LEAVES, Traces

_TITLES = {
    "wrong_effect": ("bad", "Effect differs"),
    "missing_effect": ("bad", "Effect missing"),
    "finding": ("warn", "Finding"),
    "untraced_value": ("warn", "Value from nowhere"),
}
_MENTIONS_SHOWN = 6


def origin(case: Case, ref: Ref, view: View) -> dict[str, Any]:
    def linked(mention: dict[str, Any]) -> dict[str, Any]:
        at, path = Ref(view.id, mention["namespace"], mention["checkpoint_id"]), mention["path"]
        return {**mention, "url": view.to(at, tab="origin", path=path) if path else view.to(at, tab="tasks")}

    values = []
    for entry in Traces.asked(case, ref, parse_path(view.path)):
        origins = [*entry["origins"], *filter(None, [entry["resembles"]])]
        values.append(
            {
                **entry,
                "text": as_text(entry["value"])[0],
                "url": view.to(Ref(view.id, entry["namespace"], entry["checkpoint_id"])),
                "origins": list(map(linked, origins[:_MENTIONS_SHOWN])),
                "more_origins": max(0, len(origins) - _MENTIONS_SHOWN),
                "uses": list(map(linked, entry["uses"])),
            }
        )
    return {"path": view.path, "values": values, "cut": len(values) == MAX_LEAVES, "history": view.url(tab="history")}


def why(source: Source, case: Case, recorded: Sequence[Operation], view: View, user: User) -> dict[str, Any]:
    criteria = explanations.criteria_for(source, view.same, view.good, [view.effects])
    form = WhyQuery({"same": criteria.same, "good": criteria.good, "effects": ", ".join(criteria.effects)})
    context: dict[str, Any] = {"form": form}
    form.full_clean()
    with form.refusals():
        found = explanations.explain(source, case, recorded, criteria, by=user)
        context |= {
            "why": found,
            "suspects": [_suspect(suspect, source, view) for suspect in found.suspects],
            "good": [(id_, link("side-by-side", source.name, id=view.id, other=id_)) for id_ in found.compared_with],
        }
    return context


def _suspect(suspect: Suspect, source: Source, view: View) -> dict[str, Any]:
    path, other = label_of(suspect.path), suspect.good_thread
    can_fork = path and not source.capabilities.fork
    return {
        "tone": _TITLES[suspect.kind][0],
        "title": _TITLES[suspect.kind][1],
        "suspect": suspect,
        "url": view.to(suspect.at),
        "origin": path and view.to(suspect.at, tab="origin", path=path),
        "beside": other is not None and link("side-by-side", source.name, id=view.id, other=other),
        "fork": can_fork and link("new-fork", source=source.name, id=view.id, at=suspect.at.id, path=path),
    }
