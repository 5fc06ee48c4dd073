"""Hooks for schemathesis. Made-up names end at 404, so most requests are pointed at things that exist."""

import json
import os
import random

import schemathesis

KNOWN = json.loads(os.environ.get("FUZZ_KNOWN", "{}"))
TEXTS = ["\0", "a\0b", "x" * 5000, "9" * 30, "9" * 30 + "d", "²", "0001-01-01T00:00+23:00", "a=\0", "cents[-1]"]
FORMS = [{"$map": 1}, {"$message": []}, {"$cases": [1]}, {"$sequence": 1}, {"$bytes": 0}, {"$set": 0}, {"$object": 0}]
_chance = random.Random(0)


def _awkward(value):
    """Of the same type, so that it gets past the schema. These are values that schemathesis seldom makes."""
    if type(value) is dict:
        return {_chance.choice([*TEXTS, *["cents"] * 9]): _chance.choice([*TEXTS, *FORMS, 10**30])}
    return {str: _chance.choice(TEXTS), int: 10**30, list: [_chance.choice(TEXTS)]}.get(type(value), value)


@schemathesis.hook
def before_call(context, case, kwargs):
    aimed = _chance.random() < 0.8
    for part in (case.path_parameters, case.query, case.body):
        for name in list(part) if isinstance(part, dict) else ():
            known = KNOWN.get(f"{case.path.split('/')[3]}.{name}") or KNOWN.get(name)
            if known and (aimed or name == "token_id"):  # it must not revoke the token that it runs with
                part[name] = _chance.choice(known)
            elif _chance.random() < 0.25:
                part[name] = _awkward(part[name])
