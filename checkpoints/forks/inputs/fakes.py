"""Checks fake tools, and keeps a project's named sets of them.

A fake is a result, `{"$raise": text}`, `{"$sequence": [those]}`,
or `{"$cases": [{"when": arguments, "then": any of those}]}`.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from django.db import transaction

from agentdebug import config
from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.core.errors import BadInput, NotFound
from agentdebug.core.fields import key_of
from agentdebug.core.parsing import json_or_text, parse_json
from agentdebug.launcher.projects import load_project
from checkpoints.forks.models import FakeSet
from checkpoints.history.values import Value, form_of


class Row(NamedTuple):
    """One case of a fake, as it is typed into a form."""

    tool: str = ""
    when: str = ""
    kind: str = "result"  # or `error`, or `sequence`
    result: str = ""


def checked(fakes: Mapping[str, Value]) -> dict[str, Value]:
    for tool, fake in fakes.items():
        cases = fake["$cases"] if form_of(fake) == "$cases" else [{"when": {}, "then": fake}]
        if type(cases) is not list or not all(
            type(case) is dict and case.keys() == {"when", "then"} and type(case["when"]) is dict for case in cases
        ):
            raise BadInput(f'The cases of {tool} must be a list like [{{"when": {{"order": "A-1"}}, "then": "ok"}}].')
        if any(form_of(case["then"]) == "$sequence" and type(case["then"]["$sequence"]) is not list for case in cases):
            raise BadInput(f'The sequence of {tool} must be a list, such as [{{"$raise": "TimeoutError"}}, "ok"].')
    return dict(fakes)


def from_rows(rows: Iterable[Row]) -> dict[str, Value]:
    cases: dict[str, list[Value]] = {}
    for row in rows:
        if not (tool := row.tool.strip()):
            if row.result.strip():
                raise BadInput("Name the tool that gives this result.")
            continue
        when = parse_json(row.when, f"The arguments of {tool}") if row.when.strip() else {}
        then = row.result.strip() if row.kind == "error" else json_or_text(row.result, f"The result of {tool}")
        forms = {"error": {"$raise": then}, "sequence": {"$sequence": then}}
        cases.setdefault(tool, []).append({"when": when, "then": forms.get(row.kind, then)})
    return checked(
        {
            tool: found[0]["then"] if len(found) == 1 and found[0]["when"] == {} else {"$cases": found}
            for tool, found in cases.items()
        }
    )


def as_rows(fakes: Mapping[str, Value]) -> list[Row]:
    rows = []
    for tool, fake in fakes.items():
        for case in fake["$cases"] if form_of(fake) == "$cases" else [{"when": {}, "then": fake}]:
            form = form_of(case["then"]) or ""
            kind = {"$raise": "error", "$sequence": "sequence"}.get(form, "result")
            then = case["then"] if kind == "result" else case["then"][form]
            text = str(then) if kind == "error" else json.dumps(then, ensure_ascii=False)
            rows.append(Row(tool, json.dumps(case["when"], ensure_ascii=False) if case["when"] else "", kind, text))
    return rows


def _project(source: str) -> str:
    return key_of(str(load_project(config.source(source)).folder))


def sets_of(source: str, *, by: User) -> dict[str, dict[str, Value]]:
    """Returns the project's sets by name. Reading them takes the whole source, as they may quote any thread."""
    require(by, "viewer", "read the saved fakes", Place(source))
    return {found.name: found.fakes for found in FakeSet.objects.filter(project=_project(source)).order_by("name")}


def named_set(source: str, name: str, *, by: User) -> dict[str, Value]:
    known = sets_of(source, by=by)
    if name not in known:
        raise NotFound(f"This project has no set of fakes named {name!r}. It has: {', '.join(known) or 'none'}.")
    return known[name]


def save_set(source: str, name: str, fakes: Mapping[str, Value], *, by: User) -> None:
    """Saves a set under its name. Saving an empty set deletes it."""
    require(by, "operator", "save fakes", Place(source))
    if not re.fullmatch(r"\w[\w .-]{0,59}", name):
        raise BadInput(f"{name!r} cannot name a set of fakes. Use up to 60 letters, digits, spaces and dashes.")
    place: dict[str, Value] = {"project": _project(source), "name": name}
    with transaction.atomic():
        if fakes:
            FakeSet.objects.update_or_create(**place, defaults={"fakes": checked(fakes), "saved_by": by})
        else:
            FakeSet.objects.filter(**place).delete()
        audit.record(by, "fakes.saved" if fakes else "fakes.deleted", source=source, name=name)
