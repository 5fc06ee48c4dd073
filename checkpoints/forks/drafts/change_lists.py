"""Works with a draft's changes as `diff` lists them: in order, and with each index counting the changes before it."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from checkpoints.history.diffs import Change, apply, diff
from checkpoints.history.paths import MISSING, lookup
from checkpoints.history.states import State
from checkpoints.history.values import Path, Value, fields_of, same


def tidied(state: State, changes: Sequence[Change]) -> list[Change]:
    """Returns the fewest changes with the same effect. A value that was changed back is left out."""
    after, found = apply(state.channels, changes), []
    for key in dict.fromkeys(str(change.path[0]) for change in changes):
        if state.caveats.get(key) == "incomplete" and key in after:  # its old value is not known
            found.append(Change("changed", (key,), state.channels.get(key), after[key]))
        else:
            old, new = ({key: side[key]} if key in side else {} for side in (state.channels, after))
            found += diff(old, new)
    return found


def with_old_values(state: Value, changes: Sequence[Change]) -> Iterator[Change]:
    for change in changes:
        yield change if change.kind == "added" else replace(change, old=lookup(state, change.path))
        state = apply(state, [change])


def fit(changes: Sequence[Change], made_on: Value, other: Value) -> bool:
    """Tells whether the changes mean the same in another state, because all that they touch stands there alike."""
    for change in changes:
        path = change.path
        if change.kind != "added":
            alike = is_alike(path, made_on, other)
        elif type(holder := lookup(other, path[:-1])) is list:
            before = (*path[:-1], int(path[-1]) - 1)
            alike = type(lookup(made_on, path[:-1])) is list and (path[-1] == 0 or is_alike(before, made_on, other))
        else:
            alike = fields_of(holder) is not None and lookup(other, path) is MISSING
        if not (alike and _in_the_same_items(path[:-1], made_on, other)):
            return False
        made_on, other = apply(made_on, [change]), apply(other, [change])
    return True


def is_alike(path: Path, one: Value, other: Value) -> bool:
    value = lookup(one, path)
    return value is not MISSING and same(value, lookup(other, path)) and _in_the_same_items(path, one, other)


def _in_the_same_items(path: Path, one: Value, other: Value) -> bool:
    """Tells whether a path leads through items with the same ids. Two messages may both say "yes"."""
    ids = ((*path[: depth + 1], "id") for depth, key in enumerate(path) if type(key) is int)
    return all(same(lookup(one, id_), lookup(other, id_)) for id_ in ids)


def moved(path: Path, state: Value, changes: Sequence[Change]) -> Path | None:
    """Returns where a part of the state stands after the changes, or None if they remove it."""
    for change in changes:
        if change.kind == "removed" and path[: len(change.path)] == change.path:
            return None
        if change.kind != "changed" and type(lookup(state, change.path[:-1])) is list:
            path = _shifted(path, change.path, 1 if change.kind == "added" else -1)
        state = apply(state, [change])
    return None if lookup(state, path) is MISSING else path


def without(state: Value, changes: Sequence[Change], number: int) -> list[Change]:
    """Returns the changes without one of them. The indices that counted on it are corrected."""
    undone, earlier, later = changes[number], changes[:number], changes[number + 1 :]
    if undone.kind != "changed" and type(lookup(apply(state, earlier), undone.path[:-1])) is list:
        by = -1 if undone.kind == "added" else 1
        later = [replace(change, path=_shifted(change.path, undone.path, by)) for change in later]
    return [*earlier, *later]


def _shifted(path: Path, item: Path, by: int) -> Path:
    """Moves a path that leads through this item of a list, or through a later one."""
    depth = len(item) - 1
    if len(path) > depth and path[:depth] == item[:depth] and int(path[depth]) >= int(item[depth]):
        return (*path[:depth], int(path[depth]) + by, *path[depth + 1 :])
    return path
