"""Checks the keys, nodes and tools that a person typed into a page against those that exist."""

import difflib
from collections.abc import Collection, Iterable

from agentdebug.core.errors import BadInput
from agentdebug.masking import mask_text, under_secret
from checkpoints.history.diffs import Change, apply
from checkpoints.history.paths import lookup
from checkpoints.history.values import Path, Value, fields_of
from checkpoints.threads.documents import label_of

ALLOW_NEW = "Allow a new name"
_LISTED = 12


def hint(name: str, known: Collection[str]) -> str:
    """Returns a sentence that offers the nearest of the known names, or else lists them."""
    if close := difflib.get_close_matches(name, known, 1):
        return mask_text(f"Did you mean `{close[0]}`?")
    listed = ", ".join(f"`{each}`" for each in sorted(known)[:_LISTED]) + " and more" * (len(known) > _LISTED)
    return mask_text(f"Choose from {listed}.") if known else ""


def keys_at(state: Value, path: Path) -> list[str]:
    """Returns the keys that a hint may name. Those inside a secret are part of the secret."""
    return [] if under_secret(path) else [str(key) for key in fields_of(lookup(state, path)) or ()]


def refuse_unknown(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        told = f"No {kind} named `{mask_text(name)}` is known. {hint(name, known)}".strip()
        raise BadInput(f"{told} If it exists all the same, tick “{ALLOW_NEW}”.")


def refuse_new_keys(state: Value, changes: Iterable[Change], unwritten: Collection[str] = ()) -> None:
    """Refuses a change that adds a key, as that is mostly a typo. The graph's `unwritten` keys may be added."""
    changes = list(changes)
    for number, change in enumerate(changes):
        *place, key = change.path
        holder = lookup(state, tuple(place))
        if change.kind == "added" and type(holder) is not list and (place or key not in unwritten):
            # A key that was renamed in the JSON editor has been removed just before.
            gone = [other.path[-1] for other in changes[:number] if list(other.path[:-1]) == place]
            known = {*keys_at(state, tuple(place)), *map(str, gone), *(() if place else unwritten)}
            told = f"The state has no `{label_of(change.path)}`. {hint(str(key), known)}".strip()
            raise BadInput(f"{told} To add it, tick “{ALLOW_NEW}”.")
        state = apply(state, [change])
