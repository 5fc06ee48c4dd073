"""Resumes through the API, judged by the effects in the agent's own book."""

from langgraph.types import Command

from tests.support.servers import wait_for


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
