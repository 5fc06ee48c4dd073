"""Checks fake tools, and keeps a project's named sets of them.

A fake is a result, `{"$raise": text}`, `{"$sequence": [those]}`,
or `{"$cases": [{"when": arguments, "then": any of those}]}`.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count
from typing import NamedTuple

from django.db import transaction

from agentdebug import config
from agentdebug.access import audit
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.core.errors import BadInput, Conflict, NotFound
from agentdebug.core.fields import key_of
from agentdebug.core.parsing import json_or_text, parse_json
from agentdebug.launcher.projects import load_project
from checkpoints.forks.models import FakeSet
from checkpoints.history.values import Value, form_of, same


class Row(NamedTuple):
    """One case of a fake, as it is typed into a form."""

    tool: str = ""
    when: str = ""
    kind: str = "result"  # or `error`, or `sequence`
    result: str = ""


def _cases(fake: Value) -> Value:
    return fake["$cases"] if form_of(fake) == "$cases" else [{"when": {}, "then": fake}]


def _from_cases(cases: Mapping[str, list[Value]]) -> dict[str, Value]:
    return {
        tool: found[0]["then"] if len(found) == 1 and found[0]["when"] == {} else {"$cases": found}
        for tool, found in cases.items()
        if found
    }


def with_case(fakes: Mapping[str, Value], tool: str, when: Value, then: Value) -> dict[str, Value]:
    """Returns the fakes with one more case. It replaces a case for the same arguments."""
    others = [case for case in (_cases(fakes[tool]) if tool in fakes else ()) if not same(case["when"], when)]
    return checked({**fakes, **_from_cases({tool: [{"when": when, "then": then}, *others]})})


def joined(fakes: Mapping[str, Value], more: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the cases of both. Those in `more` come first."""
    for tool, fake in more.items():
        for case in reversed(_cases(fake)):
            fakes = with_case(fakes, tool, case["when"], case["then"])
    return dict(fakes)


def without_case(fakes: Mapping[str, Value], number: int) -> dict[str, Value]:
    """Returns the fakes without one case, which is numbered as in `as_rows`."""
    numbers = count()
    return _from_cases(
        {tool: [case for case in _cases(fake) if next(numbers) != number] for tool, fake in fakes.items()}
    )


def check_calls(calls: Value) -> None:
    """Refuses the tool calls of a written reply if they are malformed."""
    if type(calls) is not list or not all(
        type(c) is dict and type(c.get("name")) is str and type(c.get("args", {})) is dict for c in calls
    ):
        raise BadInput('Write the model\'s calls as {"tool_calls": [{"name": "refund", "args": {"cents": 5}}]}.')


def checked(fakes: Mapping[str, Value]) -> dict[str, Value]:
    for tool, fake in fakes.items():
        cases = _cases(fake)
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
    return checked(_from_cases(cases))


def as_rows(fakes: Mapping[str, Value]) -> list[Row]:
    rows = []
    for tool, fake in fakes.items():
        for case in _cases(fake):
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


def _may_save(source: str, name: str, by: User) -> None:
    require(by, "operator", "save fakes", Place(source))
    if not re.fullmatch(r"\w[\w .-]{0,59}", name):
        raise BadInput(f"{name!r} cannot name a set of fakes. Use up to 60 letters, digits, spaces and dashes.")


def refuse_loss(source: str, name: str, fakes: Mapping[str, Value], *, replace: bool, by: User) -> None:
    """Refuses to save a set from a form if that would delete a set, or replace one without being asked to."""
    _may_save(source, name, by)
    if not fakes:
        raise BadInput("There is no fake to save. Add one, or leave the name empty.")
    if not replace and not same(sets_of(source, by=by).get(name, fakes), fakes):
        raise Conflict(f"A set named {name!r} exists, with other fakes. Tick “Replace it”, or choose another name.")


def save_set(source: str, name: str, fakes: Mapping[str, Value], *, by: User) -> None:
    """Saves a set under its name. Saving an empty set deletes it."""
    _may_save(source, name, by)
    place: dict[str, Value] = {"project": _project(source), "name": name}
    with transaction.atomic():
        if fakes:
            FakeSet.objects.update_or_create(**place, defaults={"fakes": checked(fakes), "saved_by": by})
        else:
            FakeSet.objects.filter(**place).delete()
        audit.record(by, "fakes.saved" if fakes else "fakes.deleted", source=source, name=name)
