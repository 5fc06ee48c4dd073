"""Stores and loads values with the Redis saver's own code, so that they lose here just what they lose in Redis."""

import base64
import dataclasses
import functools
import importlib
import importlib.metadata
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from ..errors import Refusal

REDIS = "redis"  # the type of a row that holds what the saver calls `json`
_PACKAGE, _WRITTEN_LIKE = "langgraph-checkpoint-redis", "0.5"
_USED = ("_dump_checkpoint", "_load_checkpoint", "_dump_metadata", "_deserialize_channel_values")
_MARKERS = frozenset(("lc", "__interrupt__", "__send__", "__delta_snapshot__"))
_MISSING = object()


class RedisFormat:
    """The serializer of a thread from Redis, with the further steps that the saver takes for a whole checkpoint."""

    def __init__(self, mode: str, own: Any) -> None:
        """`own` is the project's serializer, which is used if it is one for Redis."""
        self._for_real = mode == "resume"
        self._saver = _bare_saver()
        if mode in ("stage", "check", "resume"):
            _must_be_supported()
        if isinstance(own, type(self._saver.serde)):
            self._saver.serde = own

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        if isinstance(value, BaseException) and not self._for_real:  # the saver would drop the message
            return JsonPlusSerializer().dumps_typed(value)
        kind, data = self._saver.serde.dumps_typed(value)
        return REDIS if kind == "json" else kind, data

    def loads_typed(self, typed: tuple[str, bytes]) -> Any:
        """Returns a value as near as can be to the one that was written, which the rest of that run went on with.

        A run that loads the thread gets less: see `load_write` and `load_checkpoint`.
        """
        kind, data = typed
        return json.loads(data, object_hook=self._revived) if kind == REDIS else self._saver.serde.loads_typed(typed)

    def _revived(self, item: dict[str, Any]) -> Any:
        if item.keys() == {"__bytes__"}:
            with suppress(TypeError, ValueError):
                return base64.b64decode(item["__bytes__"])
        if is_envelope(item) and item["lc"] == 2:
            *path, name = map(str, item["id"])
            kind = getattr(sys.modules.get(".".join(path)), name, None)
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                with suppress(Exception):
                    return kind(**item["kwargs"])
                return kind.model_construct(**item["kwargs"])
        return item if _MARKERS.isdisjoint(item) else self._saver.serde._revive_if_needed(item)

    def load_write(self, typed: tuple[str, bytes]) -> Any:
        return self._saver.serde.loads_typed(("json" if typed[0] == REDIS else typed[0], typed[1]))

    def load_checkpoint(self, typed: tuple[str, bytes]) -> Any:
        if typed[0] != REDIS:
            raise Refusal(f"This checkpoint cannot be loaded: it is stored in {typed[0]}.")
        stored = json.loads(typed[1])
        values = self._saver._deserialize_channel_values(stored.get("channel_values", {}))
        return self._saver._load_checkpoint(stored, values, [])

    def dump_checkpoint(self, checkpoint: Any, edited: tuple[str, bytes] | None) -> tuple[str, bytes]:
        """Returns a checkpoint as the saver would store it.

        If it was made by editing another, all that the edit left alone keeps its stored form. Loading a value and
        storing it again may change it, as when its class has changed.
        """
        stored = self._saver._dump_checkpoint(checkpoint)
        if edited and not self._for_real:
            old = json.loads(edited[1])["channel_values"]
            again = self._saver._dump_checkpoint(self.load_checkpoint(edited))["channel_values"]
            stored["channel_values"] = restored(stored["channel_values"], old, again)
        return REDIS, json.dumps(stored, ensure_ascii=False, separators=(",", ":")).encode()

    def dump_metadata(self, config: Any, metadata: Any) -> str:
        """Returns the metadata with our stamps. Unlike other savers, this one adds nothing of the run's config."""
        stamps = {key: part for key, part in (config.get("metadata") or {}).items() if key.startswith("agentdebug_")}
        return str(self._saver._dump_metadata({**stamps, **metadata}))

    def must_keep(self, key: str, value: Any) -> None:
        """Refuses a value of which the saver would store a part only by its class, as it does a `Decimal`."""
        for part in _objects_in(value):
            kind, data = typed = self.dumps_typed(part)
            stored = json.loads(data) if kind == REDIS else {}
            if is_envelope(stored) and not stored["kwargs"] and self.load_write(typed) != part:
                raise Refusal(
                    f"The Redis saver cannot store the {type(part).__name__} in {key}: the agent would load it without"
                    " its value. Give a number, text or a list instead."
                )


def is_envelope(value: Any) -> bool:
    """Tells whether the value is an object in its stored form, as the saver loads one that it cannot rebuild."""
    return (
        type(value) is dict
        and (value.get("lc"), value.get("type")) in ((1, "constructor"), (2, "constructor"))
        and type(value.get("kwargs")) is dict
        and type(value.get("id")) is list
        and len(value["id"]) > 1
    )


def restored(new: Any, old: Any, again: Any) -> Any:
    """Returns `new` with `old` back in each place where it only has `again`, which is `old` after a round trip."""
    if _same(new, again):
        return old
    if type(new) is type(old) is type(again) is dict:
        parts = {key: restored(part, old.get(key, _MISSING), again.get(key, _MISSING)) for key, part in new.items()}
        # Without a stored form, a part was made up by the round trip, as a new field's default is.
        made = {key: part for key, part in parts.items() if part is not _MISSING}
        return {**made, **{key: part for key, part in old.items() if key not in again and key not in new}}
    if type(new) is type(old) is type(again) is list and len(old) == len(again):
        # Items are matched from both ends, as one may have been inserted or removed in between.
        shift, shared = len(new) - len(old), min(len(new), len(old))
        start = next((n for n in range(shared) if not _same(new[n], again[n])), shared) if shift else shared
        places = [n if n < start else n - shift if n - shift >= start else None for n in range(len(new))]
        return [
            part if n is None or (shift and not _same(part, again[n])) else restored(part, old[n], again[n])
            for part, n in zip(new, places, strict=True)
        ]
    return new


def _same(left: Any, right: Any) -> bool:
    """Compares JSON values. Python alone takes 1 for True and for 1.0, and overlooks the order of keys."""
    return right is not _MISSING and left == right and json.dumps(left) == json.dumps(right)


def _objects_in(value: Any) -> Iterator[Any]:
    """Yields the parts of a value that are neither plain nor made of parts which the saver looks into."""
    if isinstance(value, Mapping):
        parts: Any = value.values()
    elif isinstance(value, list | tuple | set):
        parts = value
    elif isinstance(value, BaseModel):
        parts = vars(value).values()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        parts = ()
        if not (value is None or isinstance(value, str | int | float | bytes)):
            yield value
    for part in parts:
        yield from _objects_in(part)


def _bare_saver() -> Any:
    """Returns a saver that has no connection, and so can only convert values."""
    try:
        base = importlib.import_module("langgraph.checkpoint.redis.base").BaseRedisSaver
    except ImportError as error:
        raise Refusal(
            f"This thread is from Redis, and only {_PACKAGE} can load it as the agent would."
            f" Install that for the project's Python. Importing it gave: {error}"
        ) from None
    if not all(hasattr(base, name) for name in _USED):
        raise Refusal(f"The project has {_PACKAGE} {_version()}, which is not supported. Use {_WRITTEN_LIKE}.x.")
    unconnected = dict.fromkeys(("configure_client", "create_indexes"), lambda *_, **__: None)
    return type("Unconnected", (base,), unconnected)(redis_client=object())


def _must_be_supported() -> None:
    if not _version().startswith(f"{_WRITTEN_LIKE}."):
        raise Refusal(
            f"The project has {_PACKAGE} {_version()}. agentdebug writes the keys of {_WRITTEN_LIKE}.x, which another"
            " version may not read, so nothing was written."
        )


@functools.cache
def _version() -> str:
    try:
        return importlib.metadata.version(_PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        return "of an unknown version"
