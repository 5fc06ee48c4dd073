"""Warns a reviewer where a repair's diff shows an object that the agent may not get as one."""

from collections.abc import Sequence

from checkpoints.history.diffs import Change
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import form_of, walk


def warnings_for(reader: Reader, ref: Ref, changes: Sequence[Change]) -> list[str]:
    """Returns a warning for each changed key that holds one. The JSON does not tell which classes are rebuilt."""
    keys = {str(change.path[0]) for change in changes if change.path} if reader.rows.layout == "redis" else ()
    found = []
    for key, value in reader.states.at(ref, keys).channels.items() if keys else ():
        objects = (item for item in walk(value) if form_of(item) == "$object")
        if names := sorted({item["$object"] for item in objects if not item["module"].startswith("lang")}):
            found.append(
                f"`{key}` holds a `{names[0]}`. Unless that is a dataclass, or a class that the saver's serializer"
                " allows, the Redis saver gives the agent a dict with the fields under `kwargs`."
            )
    return found
