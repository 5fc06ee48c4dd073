"""Threads can be told apart, and found by what happened in them."""

import html
import re

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from tests.support.chats import exchange, reply, scripted
from tests.support.site import text_of


@pytest.fixture
def shop(chats, site):
    def refund(thread, order, result, tier):
        calls = exchange("refund", result, order_id=order, card={"last": "4242"})
        chats.turn(f"Refund {order} please", *calls, reply(), thread=thread, metadata={"tier": tier})

    refund("a", "A-17", "Error: the card was declined (ref 881)", "gold")
    refund("b", "A-18", "Error: the card was declined (ref 17)", "basic")
    refund("c", "A-17", "Refunded. No card declined, and it was quick.", "gold")
    inner = scripted([*exchange("track", order_id="A-18"), reply()]).compile()
    outer = StateGraph(MessagesState).add_node("parcels", inner).add_edge(START, "parcels")
    chats.run(outer, {"messages": ["Where is A-18?"]}, thread="d").turn("Yes, please proceed", reply(), thread="d")
    site.serve(chats.url)
    return site


FILTERS = [
    ({"tool": "refund"}, "abc"),
    ({"tool": "track"}, "d"),
    ({"argument": "order_id=A-18"}, "bd"),
    ({"tool": "refund", "argument": "order_id=A-18"}, "b"),
    ({"argument": "order_id=A-1"}, ""),
    ({"check": "tool-error"}, "ab"),
    ({"ran": "parcels > tools"}, "d"),
    ({"ran": "tools"}, "abcd"),
    ({"metadata": "tier=gold"}, "ac"),
    ({"q": "card was declined"}, "abc"),
    ({"q": '"card was declined"'}, "ab"),
    ({"q": "“Card was declined” A-17"}, "a"),
]


def test_the_filters(shop):
    for query, expected in FILTERS:
        assert "".join(sorted(row["thread_id"] for row in shop.api("threads", **query)["threads"])) == expected, query
    assert "no check named 'nope'" in shop.api("threads", 400, check="nope")["detail"]


@pytest.mark.full
def test_the_command_filters_alike(shop, chats, installation):
    for query, expected in FILTERS:
        flags = [f"--{ {'q': 'text', 'ran': 'node'}.get(name, name) }={value}" for name, value in query.items()]
        assert "".join(sorted(row["thread_id"] for row in installation.json("threads", chats.url, *flags))) == expected


def test_who_else_is_one_click_from_a_finding_a_call_a_result_and_metadata(shop):
    page = shop.get("/sources/default/thread", id="a", tab="conversation").content.decode()
    reached = {}
    for link in map(html.unescape, re.findall(r'href="(/sources/default/threads\?[^"]+)"', page)):
        listed = re.findall(r'<a class="strong" href="[^"]+">(\w)</a>', shop.client.get(link).content.decode())
        reached[" ".join(sorted(set(re.findall(r"[?&](\w+)=", link))))] = "".join(sorted(listed))
    assert reached == {"group": "ab", "tool": "abc", "argument tool": "ac", "q tool": "ab", "metadata": "ac"}


def test_the_list_shows_what_tells_threads_apart_and_offers_the_values_that_exist(shop):
    response = shop.get("/sources/default/threads", show="tier")
    assert "Tool error Refund A-18 please refund tier basic 5 220 $0.0007" in text_of(response)
    assert "Where is A-18?" in text_of(response) and "Yes, please proceed" not in text_of(response)
    assert "All 4" in text_of(response) and "All 4" not in text_of(shop.get("/sources/default/threads", tool="track"))
    offered = set(re.findall(r'<option value="([^"]+)"', html.unescape(response.content.decode())))
    assert offered >= {"refund", "track", "parcels > tools", "tool-error", "tier=gold"}


def test_the_inbox_groups_notes_apart_with_a_real_example(shop):
    inbox = shop.get("/api/v1/inbox").json()
    (note,) = inbox["notes"]
    assert (inbox["groups"], inbox["totals"]["troubled"], note["threads"]) == ([], 0, 2)
    assert note["message"].endswith("the card was declined (ref 17)")
    assert note["began"] < note["latest"]
