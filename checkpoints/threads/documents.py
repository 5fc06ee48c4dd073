"""Builds the JSON that the API and the command line share. It is masked unless it is revealed."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from agentdebug.masking import mask, mask_text, under_secret
from checkpoints.history.diffs import Change
from checkpoints.history.paths import MISSING, format_path
from checkpoints.history.queries.blame import blame
from checkpoints.history.queries.entries import entries
from checkpoints.history.reader import Reader, batched
from checkpoints.history.states import Difference
from checkpoints.history.storage.rows import Header, Ref
from checkpoints.history.values import Path, Value
from checkpoints.threads.index.heads import Summary
from checkpoints.threads.index.thread_list import ListedThread
from checkpoints.threads.masked_states import MaskedStates, is_masked_by_item


def thread_json(thread: ListedThread | Summary) -> dict[str, Any]:
    return {
        "thread_id": thread.thread_id,
        "status": thread.status,
        "head_checkpoint_id": thread.head_id,
        "checkpoint_count": thread.checkpoint_count,
        "updated_at": datetime.fromtimestamp(thread.updated_at, UTC).isoformat(),
        "node": thread.node or None,
        "graph": thread.graph or None,
    }


def history(
    reader: Reader, headers: list[Header], *, values: bool, reveal: bool, states: MaskedStates | None = None
) -> Iterator[dict[str, Any]]:
    """Yields the JSON of each step. Pass the same `states` again to go on with a thread whose secrets are the same."""
    states = states or MaskedStates()
    for batch in batched(headers, 500):
        for entry in entries(reader, batch, values=values):
            yield entry if reveal else _masked(entry, states)


def _masked(fields: dict[str, Any], states: MaskedStates, path: Path = ()) -> dict[str, Any]:
    """Masks the values of a step or a task. The keys are ours, so a configured pattern must not rewrite them."""

    def shown(key: str, value: Any) -> Any:
        if key == "tasks" and not under_secret((key,)):
            return [_masked(task, states, (key,)) for task in value]
        if key == "values":
            return states.masked(value, (*path, key))
        if key == "name" and not under_secret((*path, key)):
            return mask_text(value, is_name=True)
        return mask(value, (*path, key))

    return {key: shown(key, value) for key, value in fields.items()}


def part_of(value: Value, path: Path, offset: int, limit: int, *, reveal: bool) -> dict[str, Any]:
    """Returns a part of a list or a text, and the offset of the next part. Any other value comes whole.

    The parts add up to what `mask` makes of the whole, so a secret cannot escape by straddling two of them.
    """
    end = offset + limit
    if not reveal and is_masked_by_item(value, path):
        part = [mask(item, path) for item in value[offset:end]]
    else:
        value = value if reveal else mask(value, path)
        if type(value) not in (list, str):
            return {"value": value, "next": None}
        part = value[offset:end]
    return {"value": part, "next": end if end < len(value) else None}


def label_of(path: Path) -> str:
    """Returns a path as text, with any secret in its keys masked."""
    return format_path(tuple(mask_text(key) if isinstance(key, str) else key for key in path))


def revisions(reader: Reader, ref: Ref, path: Path, limit: int, *, reveal: bool = False) -> list[dict[str, Any]]:
    """Returns the steps up to `ref` that changed a value, newest first."""
    unsure = reader.states.at(ref, [str(path[0])], 0).caveats.get(str(path[0])) == "updates"
    return [
        {
            "checkpoint_id": revision.header.ref.id,
            "step": revision.header.step,
            "nodes": [node if reveal else mask_text(node, is_name=True) for node in revision.nodes],
            **({"caveat": "updates"} if unsure else {}),
            **{
                side: value if reveal else mask(value, path)
                for side, value in (("old", revision.old), ("new", revision.new))
                if value is not MISSING
            },
        }
        for revision in blame(reader, ref, path, limit)
    ]


def changes_json(difference: Difference, *, reveal: bool = False) -> list[dict[str, Any]]:
    """Returns the changes as JSON. A change in a key of which only the updates are known carries a caveat."""
    unsure = {key for key, caveat in difference.caveats.items() if caveat == "updates"}
    return [
        change_json(change, reveal=reveal) | ({"caveat": "updates"} if unsure & set(change.path[:1]) else {})
        for change in difference.changes
    ]


def change_json(change: Change, *, reveal: bool = False) -> dict[str, Any]:
    if reveal:
        return change.as_json()
    masked = Change(change.kind, change.path, mask(change.old, change.path), mask(change.new, change.path))
    return {**masked.as_json(), "path": label_of(change.path)}
