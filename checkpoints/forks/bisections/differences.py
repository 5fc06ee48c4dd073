"""Lists the values in which one state differs from another, such that any choice of them can be taken over."""

from collections.abc import Iterator

from agentdebug.masking import mask
from checkpoints.history.diffs import Change
from checkpoints.history.messages import calls_of
from checkpoints.history.states import State
from checkpoints.history.values import Path, Value, fields_of, form_of, is_message, same, walk


def takeable(ours: State, theirs: State) -> list[Change]:
    """Returns the differences, without those that hold a secret or that cannot be read whole."""
    keys = {key for state in (ours, theirs) for key, caveat in state.caveats.items() if caveat != "reconstructed"}
    old, new = ({key: value for key, value in state.channels.items() if key not in keys} for state in (ours, theirs))
    return [
        change
        for change in _between(old, new, ())
        if all(same(mask(value, change.path), value) for value in (change.old, change.new))
        if not any(form_of(item) == "$opaque" for item in walk([change.old, change.new]))
    ]


def _between(old: Value, new: Value, path: Path) -> Iterator[Change]:
    """No change adds to a list or removes from it, as that would move the items that the other changes name."""
    before, after = fields_of(old), fields_of(new)
    if same(old, new):
        return
    if type(old) is list and type(new) is list and old and new and is_message(old[-1]) and is_message(new[-1]):
        for back in range(1, min(len(old), len(new)) + 1):
            if not (is_message(old[-back]) and is_message(new[-back])):
                break
            yield from _between(old[-back], new[-back], (*path, len(old) - back))
    elif type(old) is list and type(new) is list and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _between(*pair, (*path, index))
    elif is_message(old) and is_message(new):
        yield from _in_messages(old, new, path)
    elif before is None or after is None or (form_of(old), old.get("$object")) != (form_of(new), new.get("$object")):
        yield Change("changed", path, old, new)
    else:
        for key in {**before, **after}:
            if key not in after:
                yield Change("removed", (*path, key), old=before[key])
            elif key not in before:
                yield Change("added", (*path, key), new=after[key])
            else:
                yield from _between(before[key], after[key], (*path, key))


def _in_messages(old: Value, new: Value, path: Path) -> Iterator[Change]:
    """Compares only what was said and asked for. Ids tie a call to its result, and stay as they are."""
    if (old["$message"], old.get("name")) != (new["$message"], new.get("name")):
        return
    if not same(old["content"], new["content"]):
        yield Change("changed", (*path, "content"), old["content"], new["content"])
    for index, (ours, theirs) in enumerate(zip(calls_of(old), calls_of(new), strict=False)):
        if ours["name"] == theirs["name"]:
            yield from _between(ours["args"], theirs["args"], (*path, "tool_calls", index, "args"))
