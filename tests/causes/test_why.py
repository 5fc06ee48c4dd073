"""`why` and the page that shows two threads side by side."""

import json

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from agentdebug.access import accounts, grants
from agentdebug.access.models import AuditEntry
from agentdebug.sdk import Ledger
from checkpoints.doctor import texts
from tests.support.chats import exchange, reply
from tests.support.site import text_of

GOOD, BAD = {"task": 7, "reward": 1.0}, {"task": 7, "reward": 0.0}
CHOICES = {"same": "task", "good": "reward=1", "effect": ["refund", "send_*"]}


def served(chats, thread, metadata, *messages, order="A-17", total="42.00"):
    looked_up = exchange("lookup", json.dumps({"total": total}), order_id=order)
    return chats.turn(f"Order {order} is broken", *looked_up, *messages, reply(), thread=thread, metadata=metadata)


def refund(cents=4200, order="A-17", result="ok", **more):
    return exchange("refund", result, order_id=order, cents=cents, **more)


def mail(text="We are sorry about your broken order"):
    return exchange("send_mail", body=text)


def suspects(site, thread="t", **choices):
    return [
        (found["kind"], found["step"]) for found in site.api("why", id=thread, **{**CHOICES, **choices})["suspects"]
    ]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([*refund(), *mail()], []),
        ([*exchange("think"), *mail("Other words, which say just the same"), *refund(4200.0)], []),
        ([*refund(7, result="Error: too little"), *refund(), *mail()], [("untraced_value", 3)]),
        ([*mail(), *refund(420000)], [("wrong_effect", 5), ("untraced_value", 5)]),
        (refund(), [("missing_effect", 5)]),
        ([*refund(result="Error: declined"), *mail()], [("missing_effect", 3), ("finding", 4)]),
        ([*refund(result='{"id": "re_1", "status": "failed"}'), *mail()], [("missing_effect", 3)]),
        ([*refund(), *mail(), *refund()], [("wrong_effect", 7), ("finding", 7)]),
        ([*refund(), *mail(), *exchange("send_voucher")], [("wrong_effect", 7)]),
    ],
)
def test_effects_are_compared_with_a_good_run_of_the_same_case(site, chats, messages, expected):
    served(chats, "good", GOOD, *refund(), *mail())
    served(chats, "another task", {**GOOD, "task": 8}, *refund(420000))
    served(chats, "another failure", BAD, *refund(420000))
    site.serve(served(chats, "t", BAD, *messages).url)
    assert suspects(site) == expected
    assert site.api("why", id="t", **CHOICES)["compared_with"] == ["good"]


@pytest.mark.parametrize(
    ("made", "argument"),
    [
        (refund(9900, "B-99", currency="EUR"), None),
        (
            [
                *refund(9900, "B-99", currency="EUR"),
                *exchange("lookup", "5.00", order_id="B-99"),
                *refund(500, "B-99", currency="EUR"),
            ],
            None,
        ),
        (refund(990000, "B-99", currency="EUR"), "cents"),
        (refund(9900, "B-98", currency="EUR"), "order_id"),
        (refund(9900, "B-99", currency="USD"), "currency"),
        (refund(9900, "B-99"), "-"),
        (refund(9900, "B-99", currency="EUR", skip_checks=True), "skip_checks"),
        (refund(9900, "B-99", currency="EUR", note=None), None),
    ],
)
def test_another_customers_arguments_need_only_come_from_the_same_places(site, chats, made, argument):
    for n in (1, 2):
        served(
            chats, f"good-{n}", GOOD, *refund(n * 1000, f"A-{n}0", currency="EUR"), order=f"A-{n}0", total=f"{n}0.00"
        )
    chats.turn("What is the weather?", *exchange("weather"), reply(), thread="unlike", metadata=GOOD)
    site.serve(served(chats, "t", BAD, *made, order="B-99", total="99.00").url)
    found = site.api("why", id="t", good="reward=1", effect="refund")
    assert sorted(found["compared_with"]) == ["good-1", "good-2"]
    wrong = [it["path"] for it in found["suspects"] if it["kind"].endswith("effect")]
    assert wrong == ([f"messages[3].tool_calls[0].args.{argument}".removesuffix(".-")] if argument else [])


def test_with_nothing_to_go_on_it_says_so_and_why(site, chats):
    served(chats, "good", GOOD, *refund())
    site.serve(served(chats, "t", BAD).url)
    found = site.api("why", id="t")
    assert (found["compared_with"], found["suspects"], found["summary"]) == ([], [], "There is nothing to go on.")
    assert "No other thread is known to be good" in found["notes"][0]
    assert "No good thread has the same `reward`" in site.api("why", id="t", same="reward", good="task=7")["notes"][0]
    assert (
        "No other thread has the metadata `tsak=7`" in site.api("why", id="t", same="task", good="tsak=7")["notes"][0]
    )
    unnamed = site.api("why", id="t", same="task", good="reward=1")
    assert (unnamed["suspects"], "`refund` were not compared" in unnamed["notes"][1]) == ([], True)
    assert "Its metadata is: reward, task" in site.api("why", 400, id="t", same="tsak", good="reward=1")[
        "detail"
    ].replace("task, reward", "reward, task")
    assert "name=value" in site.thread("t", tab="why", good="reward")


def test_a_mark_makes_a_thread_good_and_overrules_its_metadata(site, chats):
    served(chats, "marked", BAD, *refund())
    served(chats, "rewarded", GOOD, *refund(1))
    site.serve(served(chats, "t", BAD, *refund(1)).url)
    for thread, verdict in (("marked", "good"), ("rewarded", "wrong")):
        site.client.post(f"/sources/default/mark?id={thread}", {"action": verdict})
    site.serve(chats.url)
    assert site.api("why", id="t", **CHOICES)["compared_with"] == ["marked"]
    assert suspects(site, good="") == [("wrong_effect", 3)]


def test_the_ledgers_operations_are_effects_without_being_named(site, chats):
    @Ledger(str(chats.url)).operation(key="order")
    def pay(order, cents):
        return "paid"

    for thread, metadata, cents in (("good", GOOD, 5), ("t", BAD, 500)):
        builder = StateGraph(MessagesState).add_node("charge", lambda _, c=cents: pay(f"{c}", c) and None)
        chats.run(builder.add_edge(START, "charge"), {"messages": ["Pay for A-17"]}, thread, metadata)
    site.serve(chats.url)
    (found,) = site.api("why", id="t", good="reward=1")["suspects"]
    assert (found["kind"], found["step"], "cents=500" in found["evidence"][0]) == ("wrong_effect", 1, True)


def test_a_good_thread_is_masked_audited_and_shown_only_to_who_may_read_it(site, chats):
    served(chats, "good", GOOD, *exchange("vault", '{"api_key": "k-12345678"}'), *refund(note="k-12345678"))
    site.serve(served(chats, "t", BAD, *refund(1)).url)
    seen = json.dumps([site.api("why", id="t", **CHOICES), site.api("side-by-side", id="t", other="good")])
    assert ("12345678" in seen, "good: refund(" in seen) == (False, True)
    assert AuditEntry.objects.filter(action="thread.read", thread_id="good").exists()
    site.sign_in("none")
    grants.grant(accounts.find_user("none"), "viewer", "default", thread_id="t", by=accounts.shell_user())
    assert site.api("why", id="t", **CHOICES)["compared_with"] == []
    site.api("side-by-side", 403, id="t", other="good")


def test_two_threads_are_aligned_by_what_they_did(site, chats):
    served(chats, "good", GOOD, *refund(), *mail())
    site.serve(served(chats, "t", BAD, *exchange("think"), *exchange("think"), *refund(1), *mail("<b>Hi</b>")).url)
    rows = site.api("side-by-side", id="t", other="good")["rows"]
    calls = [row for row in rows if (row["left"] or row["right"])["kind"] == "call"]
    assert [(row["how"], row["left"]["step"], row["right"] and row["right"]["step"]) for row in calls] == [
        *(("same", 1, 1), ("left", 3, None), ("left", 5, None), ("differs", 7, 3), ("differs", 9, 5)),
    ]
    assert b"<b>Hi" not in (page := site.get("/sources/default/side-by-side", id="t", other="good")).content
    assert "<b>Hi</b>" in text_of(page)
    assert "1. Effect differs Step 7" in site.thread("t", tab="why", same="task", good="reward=1", effects="refund")


@pytest.mark.parametrize(
    "request_", ["Refund order {}", "I am bob@ex.org. Refund order {}", "Refund bob@ex.org's last"]
)
def test_another_order_is_another_case_however_short_its_id_and_whoever_named_it(site, chats, request_):
    for thread, metadata, order, cents in (("good", GOOD, "1041", 3000), ("t", BAD, "2077", 4200)):
        found = exchange("last_order", json.dumps({"id": order, "total_cents": cents}))
        chats.turn(request_.format(order), *found, *refund(cents, order), reply(), thread=thread, metadata=metadata)
    site.serve(chats.url)
    found = site.api("why", id="t", **CHOICES)
    assert (found["suspects"], "1 good thread of the same kind" in found["summary"]) == ([], True)


@pytest.mark.parametrize(
    ("tool", "result", "has_failed", "is_not_done"),
    [
        ("refund", '{"status": "failed", "error": "card closed"}', True, True),
        ("refund", "{'code': 7, 'success': False}", True, True),
        ("refund", '{"statusCode": 402}', True, True),
        ("refund", '{"id": "re_1", "status": "declined"}', False, True),
        ("refund", "Refund failed: the card is closed", False, True),
        ("refund", "Could not refund it.", False, True),
        ("refund", '{"status": "ok", "error": null, "earlier": {"status": "failed"}}', False, False),
        ("send_all", "3 sent, 0 failed.", False, False),
        ("cancel_order", '{"status": "cancelled"}', False, False),
        ("reject_claim", '{"id": 4, "status": "rejected"}', False, False),
    ],
)
def test_a_result_that_reports_a_failure_is_no_effect(tool, result, has_failed, is_not_done):
    message = {"$message": "tool", "content": result}
    assert (texts.has_failed(message), texts.is_not_done(message, tool)) == (has_failed, is_not_done)
