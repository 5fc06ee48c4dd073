"""Names a thread's keys as each of LangGraph's Redis savers does."""

from enum import Enum
from typing import Any, NamedTuple

from checkpoints.history.storage.rows import Ref

EMPTY_TEXT, EMPTY_ID = "__empty__", "00000000-0000-0000-0000-000000000000"
LISTS = _ZSET, _REGISTRY = "write_keys_zset", "write_registry"  # the prefixes of the lists of writes


class Saver(Enum):
    """The savers whose keys differ. `AsyncRedisSaver` writes what `RedisSaver` does."""

    FULL = "RedisSaver"
    SHALLOW = "ShallowRedisSaver"
    ASYNC_SHALLOW = "AsyncShallowRedisSaver"

    @classmethod
    def of_shallow(cls, document: dict[str, Any]) -> "Saver":
        """Tells from a checkpoint's document which of the two shallow savers wrote it."""
        return cls.ASYNC_SHALLOW if type(document.get("metadata")) is str else cls.SHALLOW


class Names(NamedTuple):
    """The saver's two prefixes. Those of its lists of writes cannot be configured."""

    checkpoint_prefix: str = "checkpoint"
    checkpoint_write_prefix: str = "checkpoint_write"

    @property
    def pointer_prefix(self) -> str:
        return f"{self.checkpoint_prefix}_latest"

    def checkpoint(self, saver: Saver, ref: Ref) -> bytes:
        if saver is Saver.FULL:
            return _key(self.checkpoint_prefix, *_place(ref), ref.id)
        return self.only_checkpoint(ref.thread_id, ref.ns)

    def only_checkpoint(self, thread_id: str, ns: str) -> bytes:
        """Returns the key of the one checkpoint that a shallow saver keeps of a namespace."""
        return _key(self.checkpoint_prefix, thread_id, ns)

    def pointer(self, thread_id: str, ns: str) -> bytes:
        """Returns the key that names the checkpoint which the saver loads. A shallow saver has none."""
        return _key(self.pointer_prefix, *_place(Ref(thread_id, ns, "")))

    def write(self, ref: Ref, task_id: str, idx: int) -> bytes:
        return _key(self.checkpoint_write_prefix, *_place(ref), ref.id, task_id, str(idx))

    def registry(self, saver: Saver, ref: Ref) -> bytes:
        """Returns the key of the sorted set that lists a checkpoint's writes.

        A shallow saver has one for the whole namespace, and never takes a write off it.
        """
        if saver is Saver.FULL:
            return _key(_ZSET, *_place(ref), ref.id)
        prefix = _REGISTRY if saver is Saver.SHALLOW else _ZSET
        return _key(prefix, ref.thread_id, ref.ns or EMPTY_TEXT, "shallow")


def stored_id(identifier: str) -> bytes:
    return _key(identifier or EMPTY_ID)


def plain_id(stored: str) -> str:
    return "" if stored in (EMPTY_ID, EMPTY_TEXT) else stored


def _place(ref: Ref) -> tuple[str, str]:
    return ref.thread_id or EMPTY_ID, ref.ns or EMPTY_TEXT


def _key(*parts: str) -> bytes:
    return ":".join(parts).encode(errors="backslashreplace")
