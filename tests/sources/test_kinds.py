"""Addresses, the kinds that they name, and the packing of JSON."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdebug.core.errors import BadInput
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob
from checkpoints.sources.base import encoder
from tests.support.stores import store_at


@pytest.mark.parametrize(
    ("url", "title", "shown"),
    [
        ("mongodb://u:s3cret@/#@a:1,b:2/shop?replicaSet=r", "LangGraph on MongoDB", "mongodb://a:1,b:2/shop"),
        ("'MongoDB+srv://u:s3cret@db.example/?w=majority'", "LangGraph on MongoDB", "mongodb+srv://db.example"),
        ("rediss://:s3cret@[::1]:6380/2", "LangGraph on Redis", "rediss://[::1]:6380/2"),
        ("redis://cache?password=s3cret", "LangGraph on Redis", "redis://cache"),
        ("https://u:s3cret@agents.example/prefix/", "Agent Server", "https://agents.example/prefix"),
        ("https://agents.example:443/team@prod", "Agent Server", "https://agents.example:443/team@prod"),
        ("postgres://u:s3cret@db/agents", "LangGraph on PostgreSQL", "postgresql://db/agents"),
    ],
)
def test_the_address_tells_the_kind_and_is_shown_without_its_secret(url, title, shown):
    adapter = store_at(url).adapter
    assert (adapter.title, str(adapter.location)) == (title, shown)
    assert "s3cret" not in repr(adapter.location)
    assert store_at(url.replace("s3cret", "other")).identity == store_at(url).identity


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("mysql://u:s3cret@h/d", "one of: postgresql://.*mongodb://"),
        ("mongodb://u:s3cret@", "needs a host"),
        ("mongodb://u:12/s3cret@127.0.0.1", "write / as %2F"),
        ("https://u:s3cret", "needs a host"),
        ("mongodb://u:s3cret@127.0.0.1/?nonsense=1", "cannot be used.*nonsense"),
        ("mongodb://u:s3cret@127.0.0.1:99999", "cannot be used"),
        ("redis://:s3cret@127.0.0.1/first", "number of its database"),
        ("redis://:s3cret@127.0.0.1?prefix=a", "unknown option, prefix"),
        ("http://127.0.0.1?api_key=s3cret", "as api_key"),
    ],
)
def test_a_bad_address_is_explained(url, told):
    with pytest.raises(BadInput, match=told) as problem:
        store_at(url).check()
    assert "s3cret" not in str(problem.value)


def test_a_missing_driver_names_its_install_command_which_keeps_the_other_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymongo", None)
    monkeypatch.setitem(sys.modules, "temporalio", None)
    with pytest.raises(BadInput, match=r"needs pymongo.*uv tool install '\.\[mongodb,s3\]'"):
        store_at("mongodb://127.0.0.1").check()


def test_what_a_kind_lacks_no_setting_gives():
    def allowed(url, **options):
        return {name for name, reason in vars(store_at(url, **options).capabilities).items() if reason is None}

    everything = {"project": ".", "allow_writes": True}
    assert allowed("postgresql://db", **everything) == {"fork", "repair", "lock", "fence", "delete", "exact"}
    assert allowed("postgresql://db", allow_writes=True) == {"lock", "fence", "delete", "exact"}
    assert allowed("mongodb://db", **everything) == {"fork", "repair", "exact"}
    assert allowed("redis://db", **everything) == {"fork", "repair", "lock", "delete"}
    assert allowed("https://db", **everything) == {"fork"}


def documents(keys, leaves):
    return st.recursive(leaves, lambda parts: st.lists(parts, max_size=3) | st.dictionaries(keys, parts, max_size=5))


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)
MARKERS = ["lc", "type", "id", "args", "kwargs", "value", "content", "additional_kwargs", "__bytes__", "__interrupt__"]


def as_redis_has_it(value):
    return Blob("redis", json.dumps(value).encode())


def as_an_agent_server_gave_it(value):
    return Blob("msgpack", encoder.pack(encoder.converted(value, encoder.from_agent_server)))


STORED = st.sampled_from([as_redis_has_it, as_an_agent_server_gave_it])


@given(documents(st.text("a$\ud800", max_size=2), LEAVES), STORED)
def test_packed_json_reads_as_the_json_does(value, stored):
    text = json.dumps(value)
    assert Decoder().value(stored(json.loads(text))) == Decoder().value(Blob("json", text.encode()))


@given(
    documents(st.sampled_from(MARKERS), LEAVES | st.sampled_from([1, True, "constructor", "ai", ["builtins", "set"]])),
    STORED,
)
def test_malformed_markers_still_give_plain_values(value, stored):
    read = Decoder().value(stored(value))
    assert json.loads(json.dumps(read, allow_nan=False)) == read
