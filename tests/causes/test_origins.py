"""`trace`, `blame` and the Origin tab, on threads that real LangGraph wrote."""

import json
import operator
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from checkpoints.history.paths import lookup, parse_path
from tests.support.chats import exchange, reply, scripted
from tests.support.orders import saver_at


def origins(site, thread="t", **query):
    found = site.api("trace", id=thread, **query)
    return {f"{e['tool']}.{e['path']}": [(o["step"], o["kind"], o["path"]) for o in e["origins"]] for e in found}


@pytest.fixture
def refund(site, chats):
    messages = [
        *exchange("lookup", json.dumps({"total": "1,042.00", "card": "card_9911"}), order_id="A-17"),
        *exchange("refund", cents=104200, to={"cards": ["card_9911"]}, day="2026-03-02", desk="EU-7", coupon="ZZ-404"),
        reply("I refunded 1042 euros."),
    ]
    given = [("system", "You work at desk EU-7."), ("user", "Refund a-17 of March 2nd")]
    site.serve(chats.run(scripted(messages), {"messages": given}).url)
    return site


def test_each_leaf_of_each_call_has_its_origin(refund):
    assert origins(refund) == {
        "lookup.order_id": [(0, "user", "messages[1].content")],
        "refund.cents": [(2, "tool", "messages[3].content")],
        "refund.to.cards[0]": [(2, "tool", "messages[3].content")],
        "refund.day": [(0, "user", "messages[1].content")],
        "refund.desk": [(0, "system", "messages[0].content")],
        "refund.coupon": [],
    }
    assert list(origins(refund, at=1)) == ["lookup.order_id"]


def test_a_value_is_followed_back_link_by_link_and_forward(refund):
    (cents,) = refund.api("trace", id="t", path="messages[4].tool_calls[0].args.cents")
    assert [(use["step"], use["excerpt"][1]) for use in cents["uses"]] == [(5, "1042")]
    (result,) = refund.api("trace", id="t", at=cents["origins"][0]["step"], path=cents["origins"][0]["path"])
    assert [use["path"].rpartition("args.")[2] for use in result["uses"]] == ["cents", "to.cards[0]"]
    (order,) = refund.api("trace", id="t", at=result["origins"][0]["step"], path=result["origins"][0]["path"])
    assert (order["value"], order["comes_from"]) == ("A-17", "the user's words at step 0")
    assert "comes from the result of lookup at step 2" in refund.thread("t", tab="origin", path=cents["state_path"])
    assert "from nowhere" in refund.thread("t", tab="origin", path="messages[4].tool_calls[0].args.coupon")
    refund.api("trace", 404, id="t", path="messages[99]")


def test_a_tool_that_quotes_a_made_up_id_back_is_not_its_origin(site, chats):
    chats.turn("Hi", *exchange("get", "There is no order Z-999.", order_id="Z-999"), *exchange("pay", order_id="Z-999"))
    site.serve(chats.url)
    assert origins(site) == {"get.order_id": [], "pay.order_id": []}
    assert site.api("trace", id="t", at=3)[0]["comes_from"].endswith("first stands in a call of `get` at step 1")


def test_a_sum_or_a_query_is_traced_by_its_parts_unless_one_is_from_nowhere(site, chats):
    asked = {"sum": "152 + 103", "wrong": "152 + 130", "sql": "SELECT * WHERE id = 'A-17'", "url": "/A-17/B-999"}
    site.serve(chats.turn("A-17 cost 152", *exchange("price", "103"), *exchange("run", **asked)).url)
    assert {path: [kind for _, kind, _ in found] for path, found in origins(site).items()} == {
        "run.sum": ["user", "tool"],
        "run.wrong": [],
        "run.sql": ["user"],
        "run.url": [],
    }


class Desk(MessagesState, total=False):
    notes: Annotated[list, operator.add]
    customer: dict[str, Any]


def test_writes_answers_and_trimmed_messages_have_the_path_of_their_step(site, chats):
    def trim(state):
        return {"messages": [RemoveMessage(state["messages"][0].id), *exchange("find", "It is K-300.")]}

    def note(_):
        return {"notes": [f"ticket T-55, {len(interrupt('Which account?'))}"]}

    def act(_):
        return {"messages": exchange("close", ticket="T-55", key="K-300", account="ACC-8", who="cus_1")}

    builder = StateGraph(Desk).add_sequence([trim, note, act]).add_edge(START, "trim")
    chats.run(builder, {"messages": ["one", "two"], "notes": ["old"], "customer": {"id": "cus_1"}})
    site.serve(chats.run(builder, Command(resume="Take ACC-8")).url)
    assert origins(site) == {
        "close.ticket": [(2, "state", "notes[1]")],
        "close.key": [(1, "tool", "messages[2].content")],
        "close.account": [(1, "user", "")],
        "close.who": [(0, "state", "customer.id")],
    }
    assert "K-300" in lookup(site.api("state", id="t", at=1)["value"], parse_path("messages[2].content"))


def test_a_thread_that_saved_only_its_end_is_traced_too(site, chats):
    site.serve(chats.turn("Refund A-17", *exchange("pay", order_id="A-17", x="B-1"), durability="exit").url)
    assert {path: [kind for _, kind, _ in found] for path, found in origins(site).items()} == {
        "pay.order_id": ["user"],
        "pay.x": [],
    }


def test_a_subagents_call_leads_back_through_its_task_to_the_user(site, chats):
    inner = scripted(exchange("refund", order_id="A-17")).compile()

    def delegate(_):
        inner.invoke({"messages": [("user", "Please see to A-17")]})
        return {"messages": [reply()]}

    site.serve(
        chats.run(StateGraph(MessagesState).add_node(delegate).add_edge(START, "delegate"), {"messages": ["A-17!"]}).url
    )
    (entry,) = site.api("trace", id="t", at=1)
    assert [(o["kind"], bool(o["namespace"])) for o in entry["origins"]] == [("user", False), ("state", True)]


def test_no_match_gives_a_secret_away(site, chats):
    messages = [
        *exchange("vault", '{"password": "hunter2-xyz", "pin_code": 4821}'),
        *exchange("login", word="hunter2-xyz"),
    ]
    site.serve(chats.turn("Log in", *messages).url)
    (entry,) = site.api("trace", id="t")
    assert (entry["value"], entry["origins"], entry["from_nowhere"]) == ("[masked]", [], False)
    assert "hunter2" not in json.dumps([site.api("trace", id="t", path="messages[2]"), site.api("story", id="t")])


class Shared(TypedDict):
    facts: Annotated[dict, operator.or_]
    rows: Annotated[list, operator.add]


def test_only_the_node_that_wrote_a_path_is_blamed(site, chats):
    builder = StateGraph(Shared)
    writes = {"price": {"cents": 5}, "stock": {"left": 2, "kept": 1}, "tax": {"rate": {"vat": 19}}}
    for name, facts in writes.items():
        builder.add_node(name, lambda _, name=name, facts=facts: {"facts": facts, "rows": [{"by": name}]})
        builder.add_edge(START, name)
    site.serve(chats.run(builder, {"facts": {"kept": 1}, "rows": [{"by": "hand"}]}).url)
    paths = ("facts.cents", "facts.left", "facts.rate.vat", "rows[2]", "rows[3].by", "facts", "facts.kept")
    assert [site.api("blame", id="t", path=path)[0]["nodes"] for path in paths] == [
        *(["price"], ["stock"], ["tax"], ["stock"], ["tax"]),
        *(["price", "stock", "tax"], ["__start__"]),
    ]


def test_subagents_that_run_side_by_side_take_nothing_from_each_other(site, chats):
    def delegate(_):
        for messages in (exchange("find", "It is K-300."), [*exchange("think"), *exchange("open", key="K-300")]):
            scripted(messages).compile().invoke({"messages": ["Go"]})

    builder = StateGraph(MessagesState).add_node(delegate).add_edge(START, "delegate")
    site.serve(chats.run(builder, {"messages": ["Hi"]}).url)
    assert origins(site) == {"open.key": []}


def test_the_input_of_an_entrypoint_is_an_origin(site, chats):
    with saver_at(chats.url) as saver:
        agent = entrypoint(checkpointer=saver)(lambda given: {"messages": exchange("pay", order="A-17", who="cus_1")})
        agent.invoke(
            {"messages": [HumanMessage("Pay A-17")], "customer": "cus_1"}, {"configurable": {"thread_id": "t"}}
        )
    site.serve(chats.url)
    assert origins(site) == {"pay.order": [(-1, "user", "")], "pay.who": [(-1, "state", "")]}


@pytest.mark.parametrize(("asked", "result"), [("Z-999", '{"query": "Z-999"}'), ("Atlantis", "No hotel in Atlantis")])
def test_an_echo_is_no_origin_whatever_the_argument_is_called(site, chats, asked, result):
    site.serve(chats.turn("Hi", *exchange("search", result, q=asked), *exchange("book", what=asked)).url)
    assert origins(site) == {"search.q": [], "book.what": []}


def test_of_equal_items_in_a_list_each_is_blamed_on_its_own_node(site, chats):
    builder = StateGraph(Shared)
    for name, rows in {"c": ["x"], "a": ["x"], "b": ["y", "x"]}.items():
        builder.add_node(name, lambda _, rows=rows: {"rows": rows}).add_edge(START, name)
    site.serve(chats.run(builder, {"rows": ["first"]}).url)
    assert [site.api("blame", id="t", path=f"rows[{n}]")[0]["nodes"] for n in (1, 3, 4)] == [["a"], ["b"], ["c"]]
