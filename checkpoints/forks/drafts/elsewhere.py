"""Finds where a value that was changed still stands in the state, so that it can be changed there too."""

import re
from collections.abc import Iterable, Iterator

from agentdebug.masking import mask
from checkpoints.history.diffs import Change
from checkpoints.history.values import Path, Value, leaves, name_in, same

_TOKEN = re.compile(r"\w+(?:[-.@:/]\w+)*")
_SHORTEST = 3  # a shorter value stands in many places by chance
_MAX_SWAPS = 3
_BOOKKEEPING = {"usage_metadata", "response_metadata"}


def offers(state: Value, changes: Iterable[Change]) -> Iterator[Change]:
    """Yields a change for each other place of the old values. The `state` is the one with the `changes` made."""
    changed = [change for change in changes if change.kind == "changed"]
    edited = {change.path for change in changed}
    plain = [change for change in changed if _is_telling(change)]
    swaps = {old: new for change in plain for old, new in _swaps(change)}
    words = "|".join(map(re.escape, sorted(swaps, key=len, reverse=True)))
    pattern = re.compile(rf"(?<!\w)(?<!\w[-.,@:/])(?:{words})(?!\w|[-.,@:/]\w)")
    for path, value in leaves(state) if plain else ():
        if path in edited or _BOOKKEEPING.intersection(path):
            continue
        new = next((change.new for change in plain if _repeats(change, path, value)), value)
        if new is value and type(value) is str and swaps:
            new = pattern.sub(lambda found: swaps[found[0]], value)
        # If only a masked part would change, the offer would tell what the secret holds.
        if not same(new, value) and not same(mask(new, path), mask(value, path)):
            yield Change("changed", path, value, new)


def _is_telling(change: Change) -> bool:
    is_plain = [part for part, _ in leaves(change.old)] == [()] and change.old not in (None, "")
    return is_plain and same(mask(change.old, change.path), change.old)


def _repeats(change: Change, path: Path, value: Value) -> bool:
    is_rare = type(value) is not bool and len(str(value)) >= _SHORTEST
    return same(value, change.old) and (is_rare or name_in(path) == name_in(change.path))


def _swaps(change: Change) -> list[tuple[str, str]]:
    """Returns the figures, ids and addresses that a change replaces, as they would stand in a text."""
    if not {type(change.old), type(change.new)} <= {str, int, float}:
        return []
    old, new = (_TOKEN.findall(side) if type(side) is str else [str(side)] for side in (change.old, change.new))
    pairs = {pair for pair in zip(old, new, strict=False) if pair[0] != pair[1]} if len(old) == len(new) else set()
    telling = [pair for pair in sorted(pairs) if len(pair[0]) >= _SHORTEST and re.search(r"[\d@]", pair[0])]
    return telling if len(pairs) <= _MAX_SWAPS else []
