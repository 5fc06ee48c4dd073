"""Chooses what an exported test expects, unless the operator chooses otherwise."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from agentdebug.masking import scrub
from checkpoints.history.messages import calls_of
from checkpoints.history.values import Path, Value, children, form_of, is_message, same, walk, without_message_ids
from checkpoints.threads.documents import label_of

_MOST_VALUES, _MOST_CHARACTERS = 100, 2000  # of one value that is not split into its parts
_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-|[0-9a-f]{24}")


def values_to_expect(start: Value, end: Value, known: str) -> dict[str, Value]:
    """Returns what the run left in the state, by path. It leaves out secrets, and ids that the `known` text lacks."""
    written = {key: value for key, value in end.items() if not _equal(start.get(key, ...), value)}
    # A conversation comes last, and its end first, should there be too many values.
    ordered = sorted(written.items(), key=lambda item: any(map(is_message, walk(item[1]))))
    found = (pair for key, value in ordered for pair in _parts((key,), start.get(key), value, known))
    return {label_of(path): value for path, value in islice(found, _MOST_VALUES)}


def is_steady(value: Value, path: Path = (), known: str = "") -> bool:
    """Tells whether another run would give this whole value again, and whether it may be written to a file."""
    if any(is_message(item) or form_of(item) == "$opaque" for item in walk(value)):
        return False
    return same(scrub(value, path), value) and all(id_ in known for id_ in _ID.findall(json.dumps(value)))


def _equal(left: Value, right: Value) -> bool:
    return same(without_message_ids(left), without_message_ids(right))


def _parts(path: Path, before: Value, value: Value, known: str) -> Iterator[tuple[Path, Value]]:
    if is_message(value):
        yield from _parts((*path, "content"), None, value["content"], known)
        for number, call in enumerate(calls_of(value)):
            for part in ("name", "args"):
                yield from _parts((*path, "tool_calls", number, part), None, call[part], known)
        return
    parts = children(value)
    if is_steady(value, path, known) and (not parts or len(json.dumps(value)) <= _MOST_CHARACTERS):
        yield path, value
    elif type(value) is list:
        # By its place from the end, so that an item too many or too few shows.
        yield from _parts((*path, -1), None, value[-1], known)
        old = before if type(before) is list else []
        for number in (n for n in reversed(range(len(value))) if n >= len(old) or not _equal(old[n], value[n])):
            yield from _parts((*path, number), None, value[number], known)
    else:
        for key, part in parts or ():
            yield from _parts((*path, key), None, part, known)
