"""Unchanged code is the same in spite of fresh ids, random choices and the time. Changed code is not."""

from datetime import datetime, timedelta
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdebug.runner.replay.comparison.nondeterminism import Luck, only_chance
from agentdebug.runner.replay.values import leaves
from tests.support.workshop import all_but

NODES = {
    "choice": ('random.choice(["Hello", "Hi"])', '["Hello", "Hi"]', '["Go away", "No"]'),
    "number": ("random.uniform(0, 1)", "0, 1", "5, 6"),
    "id": ('f"T-{uuid.uuid4().hex[:8]} of queue a"', "queue a", "queue b"),
    "secret": ('__import__("secrets").token_urlsafe(16) + " ok"', " ok", " no"),
    "moment": ('[datetime.now(), time.time(), f"{datetime.now():%H:%M:%S.%f}", 1]', ", 1]", ", 2]"),
    "deadline": ('datetime.now() + __import__("datetime").timedelta(hours=1)', "hours=1", "hours=2"),
    "thread": ('config["configurable"]["thread_id"].upper()', ".upper()", ".title()"),
}


@pytest.mark.parametrize("kind", all_but(NODES, "choice", "secret", "thread"))
def test_chance_is_no_change_and_a_change_is_no_chance(kind, workshop):
    value, old, new = NODES[kind]
    workshop.write(f'def work(state, config):\n    return {{"result": {value}}}\ngraph = chain(work)').commit()
    threads = ["one", "two", "three"]
    for thread in threads:
        workshop.record(thread=thread)
    assert {row["verdict"] for row in workshop.replay_all(*threads)} == {"same"}
    workshop.change('    return {"result"', '    len(state)\n    return {"result"')
    assert [row["detail"] for row in workshop.replay_all(*threads) if row["verdict"] != "same"] == []
    workshop.change(old, new)
    assert {row["verdict"] for row in workshop.replay_all(*threads)} == {"diverged"}


def test_a_fresh_id_may_be_renamed_but_must_still_pair_up(workshop):
    code = """
        inner = chain(lambda state: None).compile()
        def hand_over(state):
            inner.invoke(state)
            key = str(uuid.uuid4())
            call = AIMessage("", tool_calls=[{"id": key, "name": "hand_over", "args": {}}])
            return {"messages": [call, ToolMessage("done", tool_call_id=key)]}
        graph = chain(hand_over)
    """
    workshop.write(code).commit()
    assert workshop.record().verdict() == "same"
    workshop.change("tool_call_id=key", "tool_call_id=str(uuid.uuid4())")
    assert workshop.verdict().startswith("diverged")


def test_an_old_thread_runs_at_its_own_time(workshop):
    then = datetime.now() - timedelta(days=40)
    code = f'def work(state):\n    return {{"result": (datetime.now() - {then!r}).days}}\ngraph = chain(work)'
    workshop.write(code.replace("datetime.datetime", "datetime"))

    class Then(datetime):
        now = classmethod(lambda _, tz=None: then + timedelta(minutes=1))

    workshop.change("def work", "datetime = __import__('builtins').__dict__.get('THEN', datetime)\ndef work")
    with (
        patch("builtins.THEN", Then, create=True),
        patch("time.time_ns", lambda: int((then.timestamp() + 60) * 1e9)),
        patch("langgraph.checkpoint.base.id._last_v6_timestamp", None),
    ):
        workshop.record()
    assert (workshop.verdict(), workshop.fork(set={"text": "edited"})["values"]["result"]) == ("same", 0)


def test_messages_that_came_without_an_id_can_be_removed(workshop):
    code = """
        def answer(state):
            return {"messages": [chat().invoke(state["messages"])]}
        def forget(state):
            if state["text"] == "three":
                effect()
            return {"messages": [RemoveMessage(id=message.id) for message in state["messages"][:-2]]}
        graph = chain(answer, forget)
    """
    assert workshop.write(code).record("one", "two", "three").verdict() == "same: Copied, not run: forget."


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@given(VALUES, VALUES, st.booleans())
def test_without_any_variation_only_the_recorded_value_fits(recorded, other, unchanged):
    def fits(value):
        return only_chance(leaves(recorded), [leaves(value)] * 3, Luck(), unchanged=unchanged, enough=True)

    assert fits(recorded)
    assert not fits(other) or other == recorded or repr(other) == repr(recorded)
