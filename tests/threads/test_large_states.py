"""A large state is masked once and sent in parts, and is masked exactly as a small one is."""

import json
import re
import sqlite3
from contextlib import closing
from typing import Any, TypedDict
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.graph import START, StateGraph

from agentdebug.cli import threads as commands
from agentdebug.masking import mask
from checkpoints.history.queries.summaries import line
from checkpoints.history.values import mapping
from checkpoints.threads import masked_states
from checkpoints.threads.debugger import tree
from checkpoints.threads.masked_states import MaskedStates
from tests.support.chats import Chats
from tests.support.orders import saver_at
from tests.support.servers import execute, wait_for
from tests.support.stores import store_at

KEY, CARD = "9f8e7d6c5b4a39281706f5e4d3c2b1a0", "4111 1111 1111 1111"


class State(TypedDict):
    api_key: str
    value: Any
    count: int


def record(site, chats, value, steps=1):
    builder = StateGraph(State).add_node("add", lambda state: {"count": state["count"] + 1}).add_edge(START, "add")
    builder.add_conditional_edges("add", lambda state: "add" if state["count"] < steps else "__end__")
    site.serve(chats.run(builder, {"api_key": KEY, "value": value, "count": 0}).url)


@pytest.mark.parametrize("secret", [KEY, CARD, "password: correct-horse-9"])
def test_a_secret_that_straddles_two_parts_of_a_text_is_masked(secret, site, chats):
    record(site, chats, f"{'x' * (tree.CHARACTERS_SHOWN - 15)} {secret} and so on")
    at = site.api("thread", id="t")["head_checkpoint_id"]
    parts = [site.thread("t", part="branch", path="value", at=at, offset=n) for n in (0, tree.CHARACTERS_SHOWN)]
    shown = "".join(re.sub(r" Load \d+ more characters", "", part) for part in parts)
    assert shown.lstrip("x").replace(" ", "") == mask(secret.replace(KEY, "[masked]")).replace(" ", "") + "andsoon"


def test_the_apis_parts_add_up_to_the_masked_whole(site, chats):
    text, items = f"Use {KEY} or {CARD}, é", ["x-api-key", "k-1", KEY, ["password", "k-2"], {"name": "pin", "value": 7}]
    record(site, chats, {"text": text, "items": items, "pair": ["x-api-key", "k-3"], "secrets": [1, 2, 3]})
    whole = site.api("state", id="t", path="value")
    assert whole.keys() == {"checkpoint_id", "value", "caveats"}
    assert whole["value"]["text"] == "Use [masked] or [masked], é"
    for key, limit in (("text", 7), ("items", 2), ("pair", 1)):
        joined, offset = [], 0
        while offset is not None:
            part = site.api("state", id="t", path=f"value.{key}", offset=offset, limit=limit)
            assert 0 < len(part["value"]) <= limit
            joined, offset = [*joined, *part["value"]], part["next"]
        assert joined == list(whole["value"][key])
    assert site.api("state", id="t", path="value.secrets", limit=1)["value"] == {"$masked": True}
    assert site.api("state", id="t", path="value.text", offset=4, limit=4, reveal=True)["value"] == KEY[:4]
    assert site.api("state", 400, id="t", offset=1) == {"detail": "An offset needs a limit."}


NAMES = st.sampled_from(["name", "value", "key", "password", "PASSWORD", "status", "a", "$secret", "pin: 1234"])
LEAVES = NAMES | st.sampled_from([1, True, 1.0, None, "k-1", CARD, 4111111111111111])
DICTS = lambda parts: st.dictionaries(NAMES, parts, max_size=3).map(lambda found: mapping([*found.items()]))  # noqa: E731
VALUES = st.recursive(LEAVES, lambda parts: st.lists(parts, max_size=4) | DICTS(parts), max_leaves=8)


@settings(max_examples=60)
@given(st.lists(DICTS(VALUES) | VALUES, max_size=3))
def test_states_in_a_row_are_masked_as_each_would_be_alone(states):
    masker = MaskedStates()
    for state in [*states, *reversed(states)]:
        assert json.dumps(masker.masked(state, ("values",))) == json.dumps(mask(state, ("values",)))


@pytest.fixture
def history(site, chats, monkeypatch):
    """Runs the command in this process. Each step is a portion of its own."""
    record(site, chats, [f"Document {n} for {KEY}" for n in range(3)], steps=3)
    monkeypatch.setattr(commands, "open_source", lambda _: site.store)
    monkeypatch.setattr(commands, "_PORTION_BYTES", 0)
    return lambda *more: CliRunner().invoke(commands.history, [str(chats.url), "t", "--values", *more])


def test_history_masks_what_stays_the_same_once_and_prints_what_the_api_gives(history, site):
    with patch.object(masked_states, "mask", wraps=mask) as spy:
        printed = json.loads(history("--json").stdout)
    assert sum("Document 1" in str(call.args[0]) for call in spy.call_args_list) == 1
    assert printed == site.api("history", id="t", values=True)["steps"]
    lines = history().stdout.splitlines()[1:]
    assert all(text.endswith(line(step["values"])) for text, step in zip(lines, printed, strict=True))


def meanwhile(change):
    """Makes the change once the first step has been printed."""

    def document(items):
        print(next(items))
        change()
        print(*items)

    return patch.object(commands.output, "document", document)


def test_history_holds_no_lock_while_it_prints_and_says_if_steps_vanish(history, chats):
    def delete():
        with closing(sqlite3.connect(chats.url, timeout=0, isolation_level=None)) as connection:
            connection.execute("DELETE FROM checkpoints")
            assert connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0  # no reader is in its way

    with meanwhile(delete):
        assert "deleted while it was printed" in str(history("--json").exception)


def test_history_masks_a_secret_that_arrives_while_it_prints(history, chats):
    def add_secret():
        with saver_at(chats.url) as saver:
            head = saver.get_tuple({"configurable": {"thread_id": "t"}}).config
            saver.put_writes(head, [("password", "Document 1")], "task")

    with meanwhile(add_secret):
        assert history("--json").stdout.count("Document 1") == 1


@pytest.mark.parametrize(("megabytes", "pooled"), [(1, 1), (9, 0)])
def test_a_connection_that_carried_a_huge_value_is_not_kept(postgres, tmp_path, megabytes, pooled):
    builder = StateGraph(State).add_node("add", lambda _: {"count": 1}).add_edge(START, "add")
    url = Chats(tmp_path, postgres.create()).run(builder, {"value": ["x" * megabytes * 2**20]}).url
    with store_at(url).read() as reader:
        assert reader.states.at(reader.head("t").header.ref).values["value"]
    ours = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'agentdebug' AND datname = current_database()"
    wait_for(lambda: len(execute(url, ours)) == pooled, 10)
