"""Finds the messages in what a step wrote, and in its state."""

from checkpoints.history.memo import DECODED_BYTES, Found
from checkpoints.history.messages import messages_within
from checkpoints.history.states import is_state
from checkpoints.history.steps import Step, Task
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.history.storage.rows import Blob
from checkpoints.history.tracks import Track
from checkpoints.history.values import Value, form_of

_READ_BY_ITEM_BYTES = 4096
_READABLE = ("msgpack", "json", "redis", "null", "bytes", "bytearray")
_POINTER_BYTES = 8


class StoredMessages:
    """Reads the steps of one track. A message that is also copied to another key comes first under `messages`."""

    def __init__(self, track: Track) -> None:
        self._track, self._decoder, self._memo = track, track.reader.decoder, track.memo
        self._items: dict[tuple[str, bytes], list[Value]] = {}

    def in_writes(self, step: Step) -> list[Found]:
        return self._memo.found(step, "writes", self._in_writes) if self._memo else self._in_writes(step)

    def in_state(self, step: Step) -> list[Found]:
        return self._memo.found(step, "state", self._in_state) if self._memo else self._in_state(step)

    def _in_writes(self, step: Step) -> list[Found]:
        writes = sorted(self._track.writes(step), key=lambda pair: pair[1].channel != "messages")
        return [found for task, write in writes if (found := self._in_blob(task, write.channel, write.blob))]

    def _in_state(self, step: Step) -> list[Found]:
        rows = self._track.reader.rows
        result = []
        for body in list(rows.bodies([step.header.ref])):
            if body.unreadable:
                result.append(Found(None, "", [], body.unreadable))
            rows.fill([(body, key) for key in body.versions if is_state(key)], MAX_VALUE_BYTES)
            keys = sorted(filter(is_state, body.cells), key=lambda key: key != "messages")
            result += [found for key in keys if (found := self._in_blob(None, key, body.cells[key]))]
        return result

    def _in_blob(self, task: Task | None, key: str, blob: Blob) -> Found | None:
        blob = self._decoder.decrypted(blob)
        if blob.type in _READABLE and key != "messages" and b"content" not in bytes(blob.data):
            return None
        items = self._decoder.items(blob) if blob.size > _READ_BY_ITEM_BYTES else None
        if items is None or len(items) <= 2:
            if form_of(value := self._decoder.value(blob)) == "$opaque":
                return Found(task, key, [], value)
            messages, size = messages_within(key, value), DECODED_BYTES * blob.size
        else:
            messages, size = self._in_items(key, items)
        return Found(task, key, messages, size=size) if messages else None

    def _in_items(self, key: str, items: list[Blob]) -> tuple[list[Value], int]:
        """A node may write the whole conversation at every step. Each message is decoded only once."""
        messages: list[Value] = []
        size = _POINTER_BYTES * len(items)
        for item in items:
            packed = key, bytes(item.data)
            if known := self._items.get(packed):
                messages += known
            elif known := messages_within(key, self._decoder.value(item)):
                self._items[packed] = known
                messages += known
                size += DECODED_BYTES * item.size
            elif not messages:  # it is a list of something else
                break
        return messages, size
