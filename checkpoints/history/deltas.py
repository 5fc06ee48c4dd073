"""Rebuilds the value of a DeltaChannel, which stores its updates and not its value.

Its reducer is not stored, so the updates alone do not always tell the value.
"""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple, TypeAlias, get_args

from checkpoints.history.messages import messages_in
from checkpoints.history.paths import MISSING
from checkpoints.history.storage.rows import Header
from checkpoints.history.values import Value, fields_of, form_of, is_message, mapping

Caveat: TypeAlias = Literal["reconstructed", "updates", "incomplete"]

_DEEPAGENTS_CHANNELS = ("messages", "files")


class Trail(NamedTuple):
    """A DeltaChannel's last whole value, whether stored or overwritten, and the updates since."""

    start: Value = MISSING
    updates: tuple[Value, ...] = ()
    complete: bool = True  # False if earlier checkpoints are gone

    def after(self, writes: Iterable[Value]) -> "Trail":
        """Returns the trail with these writes added. An `Overwrite` starts it anew."""
        trail = self
        for write in writes:
            if (replacement := overwritten(write)) is MISSING:
                trail = trail._replace(updates=(*trail.updates, write))
            else:
                trail = Trail(MISSING if replacement is None else replacement)
        return trail


def delta_channels(header: Header) -> Collection[str]:
    """Returns the DeltaChannels that have had updates since their last snapshot, as of this checkpoint."""
    counters = header.metadata.get("counters_since_delta_snapshot")
    return counters if type(counters) is dict else ()


def gravest(caveats: Iterable[Caveat]) -> Caveat:
    """Returns the caveat that leaves the most doubt."""
    return max(caveats, key=get_args(Caveat).index)


def unwrap(value: Value) -> Value:
    """Returns the value inside a DeltaChannel's snapshot. Any other value is returned as it is."""
    return value["$snapshot"] if form_of(value) == "$snapshot" else value


def overwritten(write: Value) -> Value:
    """Returns what an `Overwrite` holds, or MISSING for an ordinary write."""
    fields = fields_of(write) or {}
    if (form_of(write) == "$object" and write["$object"] == "Overwrite") or fields.get("type") == "__overwrite__":
        return fields.get("value")
    return fields["__overwrite__"] if fields.keys() == {"__overwrite__"} else MISSING


def is_of_deepagents(header: Header, channel: str) -> bool:
    return channel in _DEEPAGENTS_CHANNELS and header.metadata.get("ls_integration") == "deepagents"


def without_code(channel: str, trail: Trail, *, of_deepagents: bool) -> tuple[Value, Caveat]:
    """Returns a channel's value as far as it is known without the agent's reducer, and a caveat.

    The value is rebuilt if the trail leaves no doubt, or if the reducer is a known one. Otherwise it is the messages
    that were written, or else the list of updates.
    """
    parts = [*([] if trail.start is MISSING else [trail.start]), *trail.updates]
    sure: Caveat = "reconstructed" if trail.complete else "incomplete"
    unsure: Caveat = "updates" if trail.complete else "incomplete"
    if trail.start is not MISSING and not trail.updates:
        return trail.start, sure
    if of_deepagents and channel == "files" and all(map(_are_files, parts)):
        files = {name: file for part in parts for name, file in (fields_of(part) or {}).items()}
        return mapping([(name, file) for name, file in files.items() if file is not None]), sure
    written = [[] if part == [] else messages_in(channel, part) for part in parts]
    if None in written:
        return parts, unsure
    return _standing(message for messages in written for message in messages or ()), sure if of_deepagents else unsure


def _are_files(update: Value) -> bool:
    """Returns whether an update has the shape of deepagents' files.

    The metadata is not enough: a subagent inherits it, and may have a key `files` of its own.
    """
    files = fields_of(update)
    return files is not None and all(file is None or "content" in (fields_of(file) or {}) for file in files.values())


def _standing(updates: Iterable[Value]) -> list[Value]:
    """Returns the messages, without those that a later one has replaced or removed by its id."""
    standing: dict[object, Value] = {}
    for update in filter(is_message, updates):
        key = update["id"] if type(update["id"]) is str else object()
        if update["$message"] != "remove":
            standing[key] = update
        elif key == "__remove_all__":
            standing.clear()
        else:
            standing.pop(key, None)
    return list(standing.values())
