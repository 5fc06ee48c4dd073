"""Resumes through the API, judged by the effects in the agent's own book."""

import time

import pytest
from langgraph.types import Command

from agentdebug.sdk import Ledger, tables
from tests.support.orders import Orders
from tests.support.servers import wait_for
from tests.support.team import reached

ENDED = ("cancelled", "finished", "failed", "held")


def test_a_repaired_thread_runs_to_its_end(orders, operator, approver):
    thread = orders.start("checkout", cents=0, guarded=True)
    approver.approve("repairs", operator.create("repairs", thread_id=thread, set={"cents": 7}, reason="typo"))
    resume = operator.create("resumes", thread_id=thread)
    assert orders.effects(thread) == []
    operator.post(f"resumes/{resume['id']}/approve", 403, digest=resume["digest"])
    assert approver.approve("resumes", resume)["state"] == "finished"
    assert orders.effects(thread) == ["charge 7"]
    assert orders.state(thread).values["shipped"] is True
    assert "Nothing is due" in operator.post("resumes", 409, source="default", thread_id=thread)["detail"]


def test_an_unknown_operation_blocks_it_until_settled_and_is_not_sent_again(orders, operator, approver):
    thread = orders.killed(cents=4900, guarded=True)
    (operation,) = wait_for(lambda: operator.get("sources/default/operations", q=thread))
    wait_for(lambda: operator.get(f"sources/default/operations/{operation['id']}")["state"] == "unknown")
    assert "outcome is unknown" in operator.post("resumes", 409, source="default", thread_id=thread)["detail"]

    route = f"sources/default/operations/{operation['id']}"
    operator.post(f"{route}/settle", 202, outcome="confirmed", result="ch_9", evidence="in the provider's book")
    wait_for(lambda: operator.get(route)["state"] == "confirmed")
    assert approver.approve("resumes", operator.create("resumes", thread_id=thread))["state"] == "finished"
    assert orders.state(thread).values["receipt"] == "ch_9"
    assert orders.effects(thread) == ["charge 4900"]


def test_without_the_ledger_it_warns_and_the_charge_is_repeated(orders, operator, approver):
    thread = orders.killed(cents=4900, guarded=False)
    resume = operator.create("resumes", thread_id=thread)
    assert resume["preflight"]["verdict"] == "cannot_tell"
    approver.approve("resumes", resume)
    assert orders.effects(thread) == ["charge 4900", "charge 4900"]


def test_a_stale_answer_never_reaches_the_next_question(orders, operator, approver):
    ours, plain = orders.start("closure"), orders.start("closure")
    for thread in (ours, plain):
        orders.invoke(thread, Command(resume="yes"))
    orders.invoke(plain, None)
    assert orders.effects(plain) == ["erased"]

    operator.post("resumes", 409, source="default", thread_id=ours)
    operator.post("resumes", 409, source="default", thread_id=ours, answers={"no-such-id": "no"})
    (question,) = operator.get("sources/default/preflight", id=ours)["questions"]
    assert question["value"] == "Erase the account?"
    resume = operator.create("resumes", thread_id=ours, answers={question["id"]: "no"})
    assert approver.approve("resumes", resume)["state"] == "finished"
    assert (orders.state(ours).values["erase"], orders.effects(ours)) == ("no", [])


def test_a_subgraph_goes_on_where_it_stopped(orders, operator, approver):
    thread = orders.start("nested")
    (question,) = operator.get("sources/default/preflight", id=thread)["questions"]
    resume = operator.create("resumes", thread_id=thread, answers={question["id"]: True})
    assert approver.approve("resumes", resume)["state"] == "finished"
    assert (orders.state(thread).values["shipped"], orders.effects(thread)) == (True, ["buy"])


def test_two_resumes_give_one_run_and_one_conflict(orders, operator, approver):
    thread = orders.start("basket", lines=["lamp"])
    answers = {orders.state(thread).interrupts[0].id: True}
    first, second = (operator.create("resumes", thread_id=thread, answers=answers) for _ in range(2))
    (orders.folder / f"hang-{thread}").touch()
    approver.post(f"resumes/{first['id']}/approve", digest=first["digest"])
    wait_for(lambda: orders.effects(thread))
    approver.post(f"resumes/{second['id']}/approve", 409, digest=second["digest"])
    (orders.folder / f"hang-{thread}").unlink()
    assert approver.settled("resumes", first)["state"] == "finished"
    assert approver.settled("resumes", second)["state"] == "stale"
    assert orders.effects(thread) == ["bill lamp"]


def started(orders, operator, approver, graph):
    """A resume that hangs in its first effect."""
    thread = orders.start(graph, cents=0)
    with orders.graph(thread) as (plain, config):
        plain.update_state(config, {"cents": 1}, as_node="opened")
    resume = operator.create("resumes", thread_id=thread)
    (hang := orders.folder / f"hang-{thread}").touch()
    approver.post(f"resumes/{resume['id']}/approve", digest=resume["digest"])
    wait_for(lambda: orders.effects(thread))
    return thread, resume, hang


def states_in_ledger(api, thread):
    return [operation["state"] for operation in api.get("sources/default/operations", q=thread)]


def is_fenced(orders, thread):
    with Ledger(orders.url)._storage.transaction(None) as session:
        return tables.fence(session, thread)[1] == "revoked"


def test_cancelled_in_mid_call_it_records_that_call_and_sends_no_other(orders, operator, approver):
    thread, resume, hang = started(orders, operator, approver, "instalments")
    assert operator.post(f"resumes/{resume['id']}/cancel")["state"] == "cancelling"
    wait_for(lambda: is_fenced(orders, thread))
    hang.unlink()
    assert reached(operator, "resumes", resume, *ENDED)["state"] == "cancelled"
    assert (len(orders.effects(thread)), states_in_ledger(operator, thread)) == (1, ["confirmed"])

    again = approver.approve("resumes", operator.create("resumes", thread_id=thread))
    assert (again["state"], [step["nodes"] for step in again["steps"]]) == ("finished", [["part_1"], ["part_2"]])
    assert [effect.split()[1] for effect in orders.effects(thread)] == ["101", "102", "201", "202"]
    stamped = orders.state(thread).metadata
    assert (stamped["agentdebug_actor"], stamped["agentdebug_operator"]) == ("agentdebug", again["proposed_by"])
    assert stamped["agentdebug_revision"] == again["revision"]
    assert again["runs_as"] in [entry["actor"] for entry in operator.get("audit", thread_id=thread, action="resume.")]


@pytest.mark.full
def test_cancelled_in_a_call_that_never_returns_it_is_killed_and_the_call_is_unknown(orders, operator, approver):
    thread, resume, hang = started(orders, operator, approver, "instalments")
    operator.post(f"resumes/{resume['id']}/cancel")
    ended = reached(operator, "resumes", resume, *ENDED)
    hang.unlink()
    assert (ended["state"], "killed" in ended["message"]) == ("cancelled", True)
    assert (len(orders.effects(thread)), states_in_ledger(operator, thread)) == (1, ["unknown"])
    assert operator.get("sources/default/preflight", id=thread)["verdict"] == "blocked"


@pytest.mark.full
@pytest.mark.parametrize("ends_in_time", [True, False])
def test_cancelled_in_mid_stream_it_keeps_a_whole_reply_or_none(orders, operator, approver, ends_in_time):
    thread, resume, hang = started(orders, operator, approver, "streaming")
    orders.start("instalments", cents=1)  # so that the source has a ledger, in which the stop shows
    operator.post(f"resumes/{resume['id']}/cancel")
    wait_for(lambda: is_fenced(orders, thread))
    if ends_in_time:
        time.sleep(0.3)  # the signal follows the fence at once
        hang.unlink()
    assert reached(operator, "resumes", resume, *ENDED)["state"] == "cancelled"
    state = orders.state(thread)
    expected = ("one two three", ("send",), 3) if ends_in_time else (None, ("narrate",), 1)
    assert (state.values.get("receipt"), state.next, len(orders.effects(thread))) == expected
    assert (operator.get("sources/default/thread", id=thread)["status"], states_in_ledger(operator, thread)) == (
        "pending",
        [],
    )


@pytest.mark.full
def test_a_quarantine_stops_a_resume_that_is_running(orders, operator, approver):
    thread, resume, hang = started(orders, operator, approver, "instalments")
    operator.post("quarantines", 201, source="default", thread_id=thread, reason="it pays the wrong account")
    wait_for(lambda: is_fenced(orders, thread))
    hang.unlink()
    assert "quarantined" in reached(operator, "resumes", resume, "cancelled")["message"]
    assert len(orders.effects(thread)) == 1


def test_without_a_ledger_the_history_says_what_runs_again(site, tmp_path):
    orders = Orders(tmp_path)
    failed, waiting = orders.start("checkout", cents=0), orders.start("basket", lines=[])
    site.serve(orders.url)
    for thread, warning in ((failed, "`charge` ran until it raised"), (waiting, "`bill` ran up to its question")):
        plan = site.api("preflight", id=thread)
        assert plan["verdict"] == "cannot_tell"
        assert any(warning in reason["text"] for reason in plan["reasons"])
