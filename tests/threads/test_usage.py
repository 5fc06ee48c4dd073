"""Tokens and money add up alike in the command, the API and the pages."""

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from tests.support.chats import Chats, reply, scripted
from tests.support.site import text_of

# gpt-4o's list price is $2.50 for a million input tokens, $1.25 for cached ones, and $10 for output.
LEAD, HELPER = (600 * 2.5 + 400 * 1.25 + 100 * 10) / 10**6, (2000 * 2.5 + 50 * 10) / 10**6


@pytest.fixture
def spent(request, tmp_path):
    on_postgres = getattr(request, "param", "") == "postgres"
    chats = Chats(tmp_path, request.getfixturevalue("postgres").create() if on_postgres else None)
    helper = scripted([reply(tokens=(2000, 50))]).compile()

    def lead(state):
        helper.invoke({"messages": ["Look it up"]})
        return {"messages": [reply(model="gpt-4ogpt-4o", tokens=(1000, 100), cached=400)]}

    chats.run(StateGraph(MessagesState).add_node(lead).add_edge(START, "lead"), {"messages": ["Hi"]}, thread="team")
    return chats.turn("Hi", reply(model="house-7b", tokens=(300, 30)), thread="own")


def costs(rows):
    return {row["key"]: (row["input_tokens"], row["cost_usd"]) for row in rows}


@pytest.mark.parametrize("spent", ["sqlite", "postgres"], indirect=True)
def test_subagents_and_cached_tokens_count_once_and_an_unknown_model_has_no_cost(spent, site, installation):
    site.serve(spent.url)
    by_thread = {"team": (3000, pytest.approx(LEAD + HELPER)), "own": (300, None)}
    assert costs(installation.json("usage", spent.url)) == costs(site.api("usage")) == by_thread
    assert costs(site.api("usage", by="model")) == {"gpt-4o": by_thread["team"], "house-7b": (300, None)}
    assert costs(site.api("thread/usage", id="team", by="node")) == {
        "lead": (1000, pytest.approx(LEAD)),
        "lead > model": (2000, pytest.approx(HELPER)),
    }
    (day,) = site.api("usage", by="day")
    assert (day["cost_usd"], day["known_cost_usd"], day["unpriced_calls"]) == (None, pytest.approx(LEAD + HELPER), 1)
    assert "Cost at least $0.0085" in text_of(site.get("/sources/default/usage"))
    assert "Cost no price" in text_of(site.get("/sources/default/thread/usage", id="own"))


def test_a_step_has_the_tokens_of_the_subagents_that_ran_in_it(spent, installation):
    steps = installation.json("history", spent.url, "team")
    assert {step["step"]: step["usage"]["input_tokens"] for step in steps if "usage" in step} == {1: 3000}


def test_a_price_in_the_config_comes_before_the_list(spent, installation):
    prices = '[prices."house-*"]\ninput = 1\noutput = 2\n[prices."gpt-4o"]\ninput = 1\noutput = 0\ncache_read = 0\n'
    (installation.folder / "agentdebug.toml").write_text(prices)
    assert costs(installation.json("usage", spent.url)) == {"team": (3000, 0.0026), "own": (300, 0.00036)}


def test_a_wrong_grouping_is_refused(spent, site):
    site.serve(spent.url)
    assert "name a thread" in site.api("usage", 400, by="step")["detail"]
    assert "must be one of" in site.api("thread/usage", 400, id="own", by="colour")["detail"]
