"""The ledger in the dashboard, and crash drills."""

import os
import sqlite3
from contextlib import closing
from unittest.mock import patch

import pytest

from agentdebug.sdk import Held
from ledger import fences
from tests.support.orders import PROJECT, Orders
from tests.support.servers import execute
from tests.support.site import text_of
from tests.support.stores import store_at

LEDGER = "sources/default/operations"


def wires(orders, thread):
    return [effect.partition(" op-")[0] for effect in orders.effects(thread)]


def checks(api, thread):
    return [finding["check"] for finding in api.get("sources/default/thread", id=thread)["findings"]]


def test_a_lookup_confirms_what_the_provider_has_and_never_resends(orders, operator):
    arrived, lost = orders.killed("payroll", cents=5, guarded=True), orders.start("payroll", cents=13)
    for thread, ending, state in ((arrived, "applied", "confirmed"), (lost, "refused", "unknown")):
        (operation,) = operator.get(LEDGER, q=thread)
        assert (
            operator.settled("settlements", operator.post(f"{LEDGER}/{operation['id']}/lookup", 202))["state"] == ending
        )
        assert operator.get(f"{LEDGER}/{operation['id']}")["state"] == state
    assert (wires(orders, arrived), wires(orders, lost)) == (["wire 5"], [])
    assert "unrecorded-effect" in checks(operator, arrived)


@pytest.mark.parametrize(
    ("decision", "wanted"),
    [("same", ["wire 5", "wire 6"]), pytest.param("new", ["wire 5", "wire 6", "wire 6"], marks=pytest.mark.full)],
)
def test_a_held_call_waits_for_a_decision(decision, wanted, shop, orders, operator, approver):
    thread = orders.start("payroll", cents=5)
    repair = operator.create("repairs", thread_id=thread, set={"cents": 6, "guarded": True}, reason="a raise")
    approver.approve("repairs", repair)
    assert approver.approve("resumes", operator.create("resumes", thread_id=thread))["state"] == "held"
    (hold,) = (hold for hold in operator.get("sources/default/holds") if hold["thread_id"] == thread)
    assert "A call is held" in operator.post("resumes", 409, source="default", thread_id=thread)["detail"]
    assert checks(operator, thread)[0] == "held-call"
    session = shop[1].session()
    assert hold["id"] in session.get(f"{shop[1].url}/sources/default/ledger?state=unsettled").text
    assert "Earlier operation 1" in session.get(f"{shop[1].url}/sources/default/ledger/{hold['id']}").text

    decided = operator.post(
        f"sources/default/holds/{hold['id']}/decide", 202, decision=decision, evidence="asked payroll"
    )
    if decision == "new":
        assert "A call is held" in operator.post("resumes", 409, source="default", thread_id=thread)["detail"]
        decided = approver.approve("settlements", decided)
    assert operator.settled("settlements", decided)["state"] == "applied"
    assert approver.approve("resumes", operator.create("resumes", thread_id=thread))["state"] == "finished"
    assert wires(orders, thread) == wanted
    assert checks(operator, thread) == ["unrecorded-effect"] * (decision == "new")  # the first wage was paid too
    late = operator.post(f"sources/default/holds/{hold['id']}/decide", 409, decision="dismissed", evidence="oh")
    assert "has made the call again" in late["detail"]


def test_a_repair_that_stands_in_for_a_payment_does_not_swallow_the_next_one(orders, operator, approver):
    thread = orders.start("payroll", cents=5)
    values = {"receipt": "w_1", "guarded": True}
    approver.approve(
        "repairs", operator.create("repairs", thread_id=thread, set=values, as_node="pay_wage", reason="paid")
    )
    orders.invoke(thread, None)
    assert (wires(orders, thread), checks(operator, thread)) == (["wire 5", "wire 5"], [])


def test_a_compensation_is_approved_linked_and_made_once(orders, operator, approver):
    thread = orders.start("payroll", cents=5)
    (operation,) = operator.get(LEDGER, q=thread)
    asked = {"source": "default", "operation_id": operation["id"], "reason": "the wrong account"}
    first, second = (operator.post("compensations", 201, **asked) for _ in range(2))
    assert [found["id"] for found in approver.get("compensations", source="default")] == [second["id"], first["id"]]
    operator.post(f"compensations/{first['id']}/approve", 403, digest=first["digest"])
    assert approver.approve("compensations", first)["state"] == "applied"
    approver.post(f"compensations/{second['id']}/approve", 409, digest=second["digest"])
    assert wires(orders, thread) == ["wire 5", "recall 5 of w_1"]
    undo = operator.get(LEDGER, q=thread)[0]
    assert (undo["tool"], undo["state"], undo["compensates"]) == ("undo wire", "confirmed", operation["id"])


def test_a_worker_that_lost_its_lease_sends_nothing(orders):
    orders.start("payroll", cents=1)
    source = store_at(orders.url).config
    with patch.dict(os.environ, AGENTDEBUG_LEASE="resume 1"):
        for thread in ("payroll-kept", "payroll-lost"):
            fences.grant(source, thread, "resume 1")
        fences.revoke(source, "payroll-lost")
        orders.invoke("payroll-kept", {"order": "payroll-kept", "cents": 1})
        with pytest.raises(Held, match="no longer holds"):
            orders.invoke("payroll-lost", {"order": "payroll-lost", "cents": 1})
    assert (wires(orders, "payroll-kept"), wires(orders, "payroll-lost")) == (["wire 1"], [])


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_teams_own_ledger_is_read_through_one_select(backend, site, request, tmp_path):
    orders = Orders(tmp_path, request.getfixturevalue("postgres").create() if backend == "postgres" else None)
    thread = orders.start("checkout", cents=0)
    rows = f"(1, '{thread}', 'sent', 40, '2026-01-02 03:04:05'), (2, 'x', 'paid 100%', 7, '2026-01-03 00:00:00')"
    setup = (
        f"CREATE TABLE pay (id int, thread text, status text, cents int, at timestamp); INSERT INTO pay VALUES {rows}"
    )
    if backend == "postgres":
        execute(orders.url, setup)
    else:
        with closing(sqlite3.connect(orders.url)) as db:
            db.executescript(setup)
    query = (
        "SELECT id, 'pay' AS tool, thread AS thread_id, cents AS arguments, at AS created_at,"
        " CASE WHEN status LIKE 'paid%' THEN 'confirmed' ELSE status END AS state FROM pay; "
    )
    site.serve(orders.url, ledger_query=query, allow_writes=True)
    assert [(o["id"], o["state"], o["arguments"]) for o in site.api("operations")] == [
        ("2", "confirmed", 7),
        ("1", "unknown", 40),
    ]
    assert "pay was sent and no answer was recorded" in site.thread(thread)
    assert site.api("preflight", id=thread)["verdict"] == "blocked"
    assert "is only read here" in text_of(site.get("/sources/default/ledger/1"))
    site.serve(orders.url, ledger_query="SELECT id FROM pay")
    assert "must also give: tool, state" in site.api("operations", 400)["detail"]


def test_a_drill_finds_the_duplicate_without_the_sdk_and_none_with_it(installation):
    def drill(graph, *more, status):
        env = ["--env", "ORDERS_DIR={scratch}", "--env", "ORDERS_LEDGER=unused", "--allow-weak-sandbox"]
        given = ["--graph", graph, "--input", '{"order": "A", "cents": 5, "guarded": true}']
        return [
            result["outcome"]
            for result in installation.json("drill", "--project", PROJECT, *env, *given, *more, status=status)
        ]

    assert drill("tooled", "--effect", "send_money", status=1) == ["ok", "duplicate", "duplicate"]
    assert drill("payroll", "--durability", "exit", status=0) == ["held", "ok", "ok"] * 2
