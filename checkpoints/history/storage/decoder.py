"""Decodes stored bytes into plain values. Nothing is imported or unpickled, and no input makes it raise."""

import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, cast

import msgspec
from Crypto.Cipher import AES

from checkpoints.history.storage import forms, redis_json
from checkpoints.history.storage.redis_json import REDIS
from checkpoints.history.storage.rows import NOT_LOADED, Blob, Body, Ref
from checkpoints.history.values import Key, Value, mapping, opaque

MAX_VALUE_BYTES = 256 * 2**20
MAX_DEPTH = 150

_DAMAGE = (ValueError, TypeError, OverflowError, msgspec.DecodeError)
_TOO_DEEP = opaque("too deep", f"It is nested more than {MAX_DEPTH} levels deep.")


class _Extension(msgspec.Struct, frozen=True, gc=False):
    """A msgpack extension that stays packed until it is needed. It is hashable, as a dict's key can be one."""

    code: int
    data: bytes


class _Packed(msgspec.Struct):
    v: int
    ts: str | None = None
    channel_values: dict[str, msgspec.Raw] = {}
    channel_versions: dict[str, str | int | float] = {}
    versions_seen: dict[str, dict[str, str | int | float | None]] = {}
    pending_sends: msgspec.Raw = msgspec.Raw()


class _Values(msgspec.Struct):
    channel_values: dict[str, msgspec.Raw] = {}


class _Ending(msgspec.Struct, forbid_unknown_fields=True):
    channel_versions: dict[str, str | int | float]
    versions_seen: dict[str, dict[str, str | int | float | None]]
    updated_channels: list[str]


_ENDING = msgspec.msgpack.Decoder(_Ending).decode
_NONE = Blob("null")


def _decoders(shape: Any) -> dict[str, Callable[[Any], Any]]:
    """Returns, by the type of a blob, the function that decodes it into this shape."""
    from_json = msgspec.json.Decoder(shape).decode
    return {"msgpack": msgspec.msgpack.Decoder(shape).decode, "json": from_json, REDIS: from_json}


_VALUES, _CHECKPOINTS = _decoders(_Values), _decoders(_Packed)
_ITEMS, _FIELDS = _decoders(list[msgspec.Raw]), _decoders(dict[str, msgspec.Raw])
_unpack = msgspec.msgpack.Decoder(ext_hook=lambda code, data: _Extension(code, bytes(data))).decode
_to_json, _json_to_builtins = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_CHECKED_BYTES = 2**16
_REMEMBERED_BYTES = 3_000


class Decoder:
    """Decodes blobs, and decrypts them if it has the key. `met_encryption` says whether any was encrypted."""

    def __init__(self, aes_key: bytes | None = None) -> None:
        self._aes_key = aes_key
        self.met_encryption = False

    def value(self, blob: Blob) -> Value:
        """Returns a blob's plain value. What cannot be read becomes an `$opaque` form that says why."""
        blob = self.decrypted(blob)
        if blob.size > MAX_VALUE_BYTES:
            limit = MAX_VALUE_BYTES // 2**20
            return opaque("too large", f"It takes {blob.size // 2**20:,} MB; the limit is {limit} MB.")
        try:
            match blob.type:
                case "msgpack":
                    return _from_msgpack(_unpack(blob.data), 0)
                case "json":
                    return _from_json(json.loads(bytes(blob.data)), 0)
                case redis_json.REDIS:
                    return _from_json(json.loads(bytes(blob.data)), 0, redis_json.recognised)
                case "null":
                    return None
                case "bytes" | "bytearray":
                    return forms.bytes_form(bytes(blob.data))
        except RecursionError:
            return _TOO_DEEP
        except _DAMAGE:
            return _damaged(blob)
        return self._unreadable(blob)

    def items(self, blob: Blob) -> list[Blob] | None:
        """Returns the items of a stored list, still packed, or None if the blob is no list."""
        blob = self.decrypted(blob)
        try:
            return [Blob(blob.type, raw) for raw in _ITEMS[blob.type](blob.data)]
        except (KeyError, RecursionError, *_DAMAGE):
            return None

    def narrowed(self, blob: Blob, keys: Sequence[Key]) -> tuple[int, bytes | msgspec.Raw]:
        """Follows `keys` down through plain dicts, and returns how deep it got and the packed part there.

        If two such results are equal, so is all below them, and neither has to be decoded.
        """
        data = blob.data
        for depth, key in enumerate(keys):
            try:
                fields = _FIELDS[blob.type](data)
                if "lc" in fields:  # an object in JSON
                    return depth, data
                data = fields[key]
            except (KeyError, RecursionError, *_DAMAGE):
                return depth, data
        return len(keys), data

    def body(self, ref: Ref, blob: Blob, *, complete: bool = True) -> Body:
        """Splits a stored checkpoint into its bookkeeping and its channels, which stay packed."""
        blob = self.decrypted(blob)
        if blob.type not in _CHECKPOINTS:
            return Body(ref, unreadable=self._unreadable(blob))
        try:
            packed = _split(blob)
        except RecursionError:
            return Body(ref, unreadable=_TOO_DEEP)
        except (AttributeError, KeyError, *_DAMAGE):
            return Body(ref, unreadable=_damaged(blob))
        cells = {channel: Blob(blob.type, raw) for channel, raw in packed.channel_values.items()}
        sends = self.items(Blob(blob.type, bytes(packed.pending_sends))) if packed.pending_sends else None
        versions, seen = packed.channel_versions, packed.versions_seen
        return Body(ref, packed.v, packed.ts, versions, seen, cells, sends or [], complete, json=blob.type == "json")

    def outline(self, ref: Ref, tail: bytes) -> Body | None:
        """Returns a body that tells which tasks are due, from only the last bytes of a msgpack checkpoint.

        Returns None where the channels' values are needed to tell.
        """
        try:
            ending = _ENDING(b"\x83" + tail[tail.rindex(b"\xb0channel_versions") :])
        except (RecursionError, *_DAMAGE):
            return None
        # LangGraph lists a trigger as updated exactly when it fires.
        fired = {channel: _NONE for channel in ending.updated_channels if channel.startswith("branch:to:")}
        joins = any(channel.startswith("join:") for channel in ending.channel_versions)
        if joins or any(channel.startswith("__") for channel in ending.updated_channels):
            return None
        return Body(ref, 4, None, ending.channel_versions, ending.versions_seen, fired, complete=False)

    def cell(self, blob: Blob, channel: str) -> Blob | None:
        """Returns one channel of a stored checkpoint, still packed, without decoding the others."""
        try:
            raw = _VALUES[blob.type](blob.data).channel_values.get(channel)
        except (KeyError, RecursionError, *_DAMAGE):
            body = self.body(Ref("", "", ""), blob)
            return blob if body.unreadable else body.cells.get(channel)
        return None if raw is None else Blob(blob.type, raw.copy())

    def decrypted(self, blob: Blob) -> Blob:
        """Returns the blob in clear if it can be decrypted, and otherwise as it is."""
        if "+" not in blob.type:
            return blob
        self.met_encryption = True
        kind, _, cipher = blob.type.partition("+")
        if cipher != "aes" or not self._aes_key:
            return blob
        data = bytes(blob.data)
        try:
            aes = AES.new(self._aes_key, AES.MODE_EAX, nonce=data[:16])
            return Blob(kind, aes.decrypt_and_verify(data[32:], data[16:32]))
        except ValueError:
            return blob

    def encrypted(self, blob: Blob) -> Blob:
        """Returns the blob as LangGraph's EncryptedSerializer would store it."""
        assert self._aes_key
        aes = AES.new(self._aes_key, AES.MODE_EAX)
        data, tag = aes.encrypt_and_digest(bytes(blob.data))
        return Blob(f"{blob.type}+aes", bytes(aes.nonce) + tag + data)

    def _unreadable(self, blob: Blob) -> Value:
        if blob.type == "pickle":
            return opaque("pickle", "It is pickled, and pickles are never loaded.")
        if blob.type == NOT_LOADED:
            return opaque(NOT_LOADED, f"It takes {blob.size:,} bytes.")
        if "+" not in blob.type:
            return opaque("unknown type", f"It was stored as {blob.type[:40]!r}.")
        if not blob.type.endswith("+aes"):
            return opaque("encrypted", "It is encrypted with a custom cipher.")
        if self._aes_key:
            return opaque("encrypted", "LANGGRAPH_AES_KEY does not open it.")
        return opaque("encrypted", "Set LANGGRAPH_AES_KEY to read it.")


def read_metadata(text: bytes | str | None) -> dict[str, Value]:
    """Parses a checkpoint's metadata.

    Of the copy of the step's writes that old versions keep there, only the keys are kept.
    """
    try:
        metadata = msgspec.json.decode(text or "{}")
    except (RecursionError, *_DAMAGE):
        metadata = Decoder().value(Blob("json", text.encode() if isinstance(text, str) else text or b""))
    if type(metadata) is not dict:
        return {}
    if type(writes := metadata.pop("writes", None)) is dict:
        metadata["writes"] = list(writes)
    return metadata


def _split(blob: Blob) -> _Packed:
    try:
        return cast(_Packed, _CHECKPOINTS[blob.type](blob.data))
    except msgspec.DecodeError:
        if blob.type != "json":
            raise
    # NaN and lone surrogates are not JSON, but Python and JavaScript write them.
    loose = json.loads(bytes(blob.data))
    values, sends = loose.pop("channel_values", {}), loose.pop("pending_sends", [])
    packed: _Packed = _CHECKPOINTS["json"](json.dumps(loose).encode())
    packed.channel_values = {name: msgspec.Raw(json.dumps(value)) for name, value in values.items()}
    packed.pending_sends = msgspec.Raw(json.dumps(sends))
    return packed


def _damaged(blob: Blob) -> Value:
    return opaque("damaged", f"Its {blob.size:,} bytes are not valid {blob.type}.")


def _from_float(number: float) -> Value:
    return number if math.isfinite(number) else {"$float": str(number)}


def _from_msgpack(item: Any, depth: int) -> Value:
    kind = type(item)
    if kind is str or kind is int or kind is bool or item is None:
        return item
    if depth > MAX_DEPTH:
        return _TOO_DEEP
    depth += 1
    if kind is dict:
        for key in item:
            if type(key) is not str or key[:1] == "$":
                return {"$map": [[_from_msgpack(k, depth), _from_msgpack(v, depth)] for k, v in item.items()]}
        return {key: part if type(part) is str else _from_msgpack(part, depth) for key, part in item.items()}
    if kind is list or kind is tuple:
        return [_from_msgpack(part, depth) for part in item]
    if kind is float:
        return _from_float(item)
    if kind is bytes:
        return forms.bytes_form(item)
    if kind is not _Extension:
        return {"$datetime": item.isoformat()}  # msgpack's own timestamp
    try:
        return (_from_recent_extension if len(item.data) < _REMEMBERED_BYTES else _from_extension)(item, depth)
    except RecursionError:
        return _TOO_DEEP
    except _DAMAGE:
        return _damaged(Blob("msgpack", item.data))


def _is_plain(item: Any, depth: int) -> bool:
    """Returns whether an item is plain JSON already, as most objects are.

    A round trip in C tells that several times faster than a walk in Python.
    """
    try:
        text = _to_json(item)
    except TypeError:
        return False
    shallow = text.count(b"{") + text.count(b"[") < MAX_DEPTH - depth
    return shallow and b'"$' not in text and bool(_json_to_builtins(text) == item)


def _from_extension(extension: _Extension, depth: int) -> Value:
    code = extension.code
    if code == 8:
        return opaque("transcript", "It points to a transcript that this saver does not store.")
    if not 0 <= code <= 7:
        return opaque("unknown type", f"It was stored as msgpack extension {code}.")
    payload = _unpack(extension.data)
    if code == 7:
        return {"$snapshot": _from_msgpack(payload, depth)}
    if code == 6:
        dtype, shape, *_ = payload
        return {"$ndarray": _from_msgpack(dtype, depth), "shape": _from_msgpack(shape, depth)}
    module, name, content, *_ = payload
    if type(module) is not str or type(name) is not str:
        raise TypeError
    if not (len(extension.data) < _CHECKED_BYTES and _is_plain(content, depth)):
        content = _from_msgpack(content, depth)
    if code == 0:
        return forms.from_argument(module, name, content)
    if code == 1:
        return forms.from_arguments(module, name, list(content))
    if code == 3:
        return forms.from_arguments(module, name, [content])
    return forms.from_fields(module, name, content)


# Each checkpoint repeats the messages of the one before, byte for byte. So a decoded value is never changed in place.
_from_recent_extension = lru_cache(maxsize=4096)(_from_extension)


def _from_object(item: dict[str, Value]) -> Value:
    return forms.from_envelope(item) if item.get("lc") in (1, 2) else mapping(list(item.items()))


def _from_json(item: Any, depth: int, recognise: Callable[[dict[str, Value]], Value] = _from_object) -> Value:
    kind = type(item)
    if kind is str:
        # A lone surrogate cannot be sent to a browser or a database; keep it visible.
        return item if item.isascii() else item.encode(errors="backslashreplace").decode()
    if kind is float:
        return _from_float(item)
    if kind is not dict and kind is not list:
        return item
    if depth > MAX_DEPTH:
        return _TOO_DEEP
    if kind is list:
        return [_from_json(part, depth + 1, recognise) for part in item]
    return recognise({_from_json(key, 0): _from_json(part, depth + 1, recognise) for key, part in item.items()})
