"""Turns what a person typed into edits for the runner. A part that they left as it was shown is not edited."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agentdebug.core.errors import BadInput
from agentdebug.masking import MASKED, MASKED_TEXT, mask
from agentdebug.runner.protocol.rows import Edit
from checkpoints.history.diffs import Change, apply, diff
from checkpoints.history.paths import MISSING, format_path, lookup, parse_path
from checkpoints.history.states import State, is_state
from checkpoints.history.values import Key, Path, Value, canonical, fields_of, form_of, same, walk
from checkpoints.threads import names
from checkpoints.threads.documents import label_of


def edits_for(
    state: State,
    values: Mapping[str, Value],
    *,
    first: Sequence[Change] = (),
    insert: Mapping[str, Value] | None = None,
    remove: Sequence[str] = (),
) -> list[Edit]:
    """Returns the edits in the order in which they apply: `first`, `values`, `insert`, then `remove`.

    Nobody typed the changes in `first`, so they hold real values and no masked ones.
    """
    if state.unreadable:
        raise BadInput(f"This checkpoint cannot be read. {state.unreadable['reason']}")
    must_be_well_formed([*values.values(), *(insert or {}).values()], "A value")
    current: Value = state.channels
    edits: list[Edit] = []

    def make(changes: Iterable[Change]) -> None:
        nonlocal current
        for change in changes:
            _refuse_stand_ins(change)
            path, label = list(change.path), label_of(change.path)
            inserted = change.kind == "added" and lookup(current, change.path) is not MISSING
            edits.append({"kind": change.kind, "path": path, "label": label, "new": change.new, "inserted": inserted})
            current = apply(current, [change])

    def parsed(text: str, *, whole_will_do: bool = False) -> Path:
        path = _absolute(current, parse_path(text))
        if not is_state(str(path[0])):
            raise BadInput(f"{path[0]} is LangGraph's own bookkeeping, not state. Choose a key of the state.")
        must_be_known(state, path[:1])
        if state.caveats.get(str(path[0])) == "incomplete" and not (whole_will_do and len(path) == 1):
            raise BadInput(f"Part of the history of {path[0]} is gone, so its value is not known. Set it as a whole.")
        return path

    must_be_known(state, [change.path[0] for change in first if change.path])
    make(first)
    for text, new in values.items():
        path = parsed(text, whole_will_do=True)
        unknown = state.caveats.get(str(path[0])) == "incomplete"
        make([Change("changed", path, new=new)] if unknown else _changes(current, path, new))
    for text, new in (insert or {}).items():
        path = parsed(text)
        holder, index = lookup(current, path[:-1]), path[-1]
        if type(holder) is not list or type(index) is not int or not 0 <= index <= len(holder):
            raise BadInput(f"{format_path(path)} is no place in a list, so nothing can be inserted there.")
        make([Change("added", path, new=new)])
    # All of these paths mean the same state, so later items of a list go first.
    for path in sorted(
        set(map(parsed, remove)), key=lambda path: [(type(key) is int, key) for key in path], reverse=True
    ):
        if lookup(current, path) is MISSING:
            raise BadInput(f"The state has no {format_path(path)} to remove.")
        make([Change("removed", path)])
    return edits


def must_be_well_formed(value: Value, what: str) -> None:
    for item in walk(value):
        pairs = item.get("$map", []) if type(item) is dict else []
        if type(pairs) is not list or not all(type(pair) is list and len(pair) == 2 for pair in pairs):
            raise BadInput(f"{what} has a $ form that is not complete: $map takes a list of [key, value] pairs.")
        if form_of(item) == "$object" and "fields" not in item:
            raise BadInput(f"{what} has a $ form that is not complete: $object needs its fields.")


def unmasked(real: Value, typed: Value, what: str) -> Value:
    """Returns `typed`, an edit of `real` as it was shown, with the masked parts that it left alone put back."""
    must_be_well_formed(typed, "A value")
    changes = _changes({what: real}, (what,), typed)
    for change in changes:
        _refuse_stand_ins(change)
    return apply({what: real}, changes)[what]


def must_be_known(state: State, keys: Iterable[Key]) -> None:
    """Refuses keys whose value could not be rebuilt from their updates."""
    for key in (key for key in keys if state.caveats.get(str(key)) == "updates"):
        raise BadInput(
            f"{key} is a DeltaChannel, and the project's code could not rebuild its value. Check that the project"
            " loads and has this thread's graph: `agentdebug doctor SOURCE THREAD` says if it does not."
        )


def _absolute(state: Value, path: Path) -> Path:
    for depth, key in enumerate(path):
        holder = lookup(state, path[:depth])
        if isinstance(key, int) and key < 0 and type(holder) is list and -key <= len(holder):
            path = (*path[:depth], len(holder) + key, *path[depth + 1 :])
    return path


def _changes(state: Value, path: Path, new: Value) -> list[Change]:
    old = lookup(state, path)
    if old is not MISSING:
        try:
            changes = list(diff(mask(old, path), new, path))
        except (LookupError, TypeError, ValueError):
            raise BadInput(f"The value for {format_path(path)} has a $ form that is not complete.") from None
        _refuse_guesswork(state, changes)
        return changes
    holder, place = lookup(state, path[:-1]), format_path(path[:-1])
    if holder is MISSING:
        depth = next(n for n in range(len(path)) if lookup(state, path[: n + 1]) is MISSING)
        near = names.hint(str(path[depth]), names.keys_at(state, path[:depth]))
        raise BadInput(f"The state has no {place}, so {format_path(path)} cannot be set. {near}".strip())
    if type(holder) is list and path[-1] != len(holder):
        raise BadInput(f"{place} is a list of {len(holder)} items. Use [{len(holder)}] to add one at its end.")
    if type(holder) is not list and (
        fields_of(holder) is None or (isinstance(path[-1], int) and form_of(holder) != "$map")
    ):
        raise BadInput(f"{place} has no part {path[-1]!r}. Set {place} as a whole.")
    return [Change("added", path, new=new)]


def _refuse_guesswork(state: Value, changes: list[Change]) -> None:
    """Refuses an edit of a list whose masked items cannot be told apart.

    Items that differ only in what is masked look alike, so a masked value could end up on another item.
    """
    resized = {change.path[:-1] for change in changes if change.kind != "changed" and type(change.path[-1]) is int}
    for place in resized:
        items = lookup(state, place)
        if type(items) is not list or same(shown := mask(items, place), items):
            continue
        if all(type(item) is dict and item.get("id") for item in shown) and len(
            {canonical(i["id"]) for i in shown}
        ) == len(shown):
            continue  # these are told apart by their ids
        inside = [change for change in changes if change.path[: len(place)] == place]
        removed = [canonical(change.old) for change in inside if change.kind == "removed" and change.path[:-1] == place]
        twins = any(
            len({canonical(real) for real, item in zip(items, shown, strict=True) if canonical(item) == gone}) > 1
            for gone in removed
        )
        if twins or any(change.kind == "changed" or change.path[:-1] != place for change in inside):
            raise BadInput(
                f"{format_path(place)} holds masked values, and it is not clear which of its items this keeps."
                " Remove or change each item by its own path."
            )


def is_masked(item: Value) -> bool:
    """Tells whether the item is the mark of a masked secret, or a text that has one."""
    return item == MASKED or (type(item) is str and MASKED_TEXT in item)


def _refuse_stand_ins(change: Change) -> None:
    """Refuses a masked or unreadable part, because writing it would replace the real value with a placeholder."""
    place = format_path(change.path)
    for item in walk([change.new, [key for key in change.path if type(key) is str]]):
        if is_masked(item):
            raise BadInput(
                f"The new value for {place} holds a masked secret. Write it out, or edit only the parts beside it."
            )
        if form_of(item) == "$opaque":
            raise BadInput(f"The new value for {place} holds a part that could not be read, which cannot be written.")


def as_changes(edits: Iterable[Edit]) -> list[Change]:
    return [Change(edit["kind"], tuple(edit["path"]), new=edit["new"]) for edit in edits]


def described(edits: list[Edit]) -> list[dict[str, Any]]:
    """Returns the edits masked, as pages and the API show them."""
    return [{"kind": e["kind"], "path": e["label"], "new": mask(e["new"], e["path"])} for e in edits]
