import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentdebug.masking import mask
from checkpoints.history.queries.summaries import clipped, line
from checkpoints.history.storage import decoder as storage_decoder
from checkpoints.history.storage.decoder import Decoder, read_metadata
from checkpoints.history.storage.rows import Blob, Ref
from checkpoints.history.values import children
from tests.history.strategies import natives, stored

kinds = st.sampled_from(["msgpack", "json", "bytes", "pickle", "msgpack+aes", "null", "other"])
loose = st.recursive(
    st.none() | st.integers(-5, 2**40) | st.floats() | st.sampled_from(["", "x", "$timezone", "ai"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["content", "id", "tool_calls", "type", "tzinfo", "name", "args", "$map"]), inner
        )
    ),
    max_leaves=8,
)
classes = st.sampled_from(
    [
        ("langchain_core.messages.ai", "AIMessage"),
        ("datetime", "time"),
        ("langgraph.types", "Send"),
        ("app", "SecretStr"),
        ("app", "Own"),
    ]
    + [(module, name.replace("*", "Path")) for module, name in storage_decoder.forms._BUILDERS]
)


def survives(blob):
    """Decoding gives strict JSON, which everything that shows a value can take."""
    decoder = Decoder(b"k" * 16)
    value = decoder.value(blob)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    assert isinstance(line(mask(clipped(value, 80))), str)
    children(value)
    decoder.items(blob)
    decoder.cell(blob, "messages")
    decoder.body(Ref("", "", ""), blob)
    assert isinstance(read_metadata(bytes(blob.data)), dict)


@settings(max_examples=1000)
@given(kinds, st.binary(max_size=60))
def test_it_survives_any_bytes(kind, data):
    survives(Blob(kind, data))


@settings(max_examples=500)
@given(natives, st.data())
def test_it_survives_damage_to_a_real_value(native, data):
    damaged = bytearray(stored([native]).data)
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    survives(Blob("msgpack", bytes(damaged)))


@settings(max_examples=1500)
@given(st.integers(0, 9), classes, loose)
def test_it_survives_a_known_class_with_any_content(code, named, content):
    encode = msgspec.msgpack.encode
    survives(Blob("msgpack", encode(msgspec.msgpack.Ext(code, encode([*named, content])))))
    path = [*filter(None, named[0].split(".")), named[1]]
    for part in ("args", "kwargs"):
        survives(Blob("json", json.dumps({"lc": 2, "type": "constructor", "id": path, part: content}).encode()))


@given(st.recursive(st.none() | st.integers(-(2**63), 2**63) | st.text(), st.lists), st.text("ab"))
def test_plain_data_comes_back_as_it_went_in(value, key):
    assert Decoder().value(stored({key: value})) == {key: value}


@pytest.mark.parametrize("depth", [200, 100_000])
def test_a_value_that_is_nested_too_deeply_is_refused(depth):
    for blob in (Blob("msgpack", b"\x91" * depth + b"\x01"), Blob("json", b"[" * depth + b"]" * depth)):
        assert "nested more than 150 levels" in json.dumps(Decoder().value(blob))


def test_a_value_that_is_too_large_is_refused_unread():
    assert Decoder().value(Blob("msgpack", withheld=300 * 2**20))["reason"] == "It takes 300 MB; the limit is 256 MB."
