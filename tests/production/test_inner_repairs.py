"""Repairs inside subgraphs, subagents and steps with `@task` calls. The agent's book counts the effects."""

import pytest
from langgraph.types import Command

from tests.production.test_batches import ENDED, batch, states
from tests.production.test_repairs import propose
from tests.support.orders import saver_at
from tests.support.team import approved

pytestmark = pytest.mark.full

AS_IF_KILLED = "DELETE FROM writes WHERE channel = '__error__' AND thread_id = ?"


def alter(orders, statement, thread):
    if orders.url.startswith("postgres"):
        statement = statement.replace(" writes ", " checkpoint_writes ").replace("?", "%s")
    with saver_at(orders.url) as saver:
        saver.conn.execute(statement, [thread])
        saver.conn.commit()


def inner_head(orders, thread):
    with saver_at(orders.url) as saver:
        places = [saved.config["configurable"] for saved in saver.list({"configurable": {"thread_id": thread}})]
    return max(place["checkpoint_id"] for place in places if place["checkpoint_ns"])


def resumed(operator, approver, thread, **more):
    resume = approver.approve("resumes", operator.create("resumes", thread_id=thread, **more))
    return resume["state"], resume["message"]


def test_a_batch_repairs_inside_the_subgraph_which_then_runs_on(orders, operator, approver):
    threads = [orders.start("vetted", cents=5, customer={"name": name}) for name in ("Ana", "Bo")]
    made = batch(operator, "repair", thread_ids=threads, set={"customer.currency": "EUR"})
    assert [(t["namespace"].partition(":")[0], t["skipped"]) for t in made["threads"]] == [("vetting", [])] * 2
    assert states(approved(approver, "batches", made, *ENDED)) == ["applied"] * 2
    resumes = batch(operator, "resume", repaired_by=made["id"], include_uncertain=True)  # there is no ledger yet
    assert states(approved(approver, "batches", resumes, *ENDED)) == ["finished"] * 2
    assert list(map(orders.effects, threads)) == [["buy", "vetted in EUR", "charge 5"]] * 2
    assert orders.state(threads[1]).values["customer"] == {"name": "Bo", "currency": "EUR"}


def test_a_skipped_subgraph_is_named(orders, operator):
    thread = orders.start("vetted", cents=5, customer={})
    (member,) = batch(operator, "repair", thread_ids=[thread], as_node="vetting")["threads"]
    assert (member["state"], member["namespace"], member["skipped"]) == ("ready", "", ["vetting"])
    assert "The subgraph of `vetting` is skipped" in operator.get(f"repairs/{member['repair']}")["warnings"][0]
    called = propose(operator, orders.start("delegating", cents=0), {}, as_node="hand_over")
    assert called["rehearsal"]["skipped"] == ["hand_over"]
    plain = propose(operator, orders.start("checkout", cents=0), {}, as_node="charge")
    assert (plain["rehearsal"]["skipped"], plain["warnings"]) == ([], [])


def test_a_batch_does_not_choose_between_two_subgraphs(orders, operator):
    made = batch(operator, "repair", thread_ids=[orders.start("twins")], set={"cents": 1})
    assert "2 subgraphs at once" in made["threads"][0]["message"]


def test_a_subagent_that_a_tool_called_runs_on_from_its_repair(orders, operator, approver):
    thread = orders.start("delegating", cents=0)
    routed = propose(operator, thread, {}, at=inner_head(orders, thread), as_node="charge")
    assert (routed["state"], "Several graphs" in routed["message"]) == ("refused", True)
    approver.approve("repairs", propose(operator, thread, {"cents": 8}, at=inner_head(orders, thread)))
    assert resumed(operator, approver, thread) == ("finished", "")
    assert (orders.effects(thread), orders.state(thread).values["receipt"]) == (["buy", "charge 8"], "ch_1")


def test_a_subagents_tool_call_is_corrected_and_routed_again(orders, operator, approver):
    orders.invoke(thread := "supervised-1", {"messages": [thread]})
    values, at = {"messages[3].tool_calls[0].args.cents": 9}, inner_head(orders, thread)
    repair = approver.approve("repairs", propose(operator, thread, values, at=at, as_node="model"))
    assert (repair["state"], repair["message"]) == ("applied", "")
    assert resumed(operator, approver, thread) == ("finished", "")
    assert orders.effects(thread) == ["reserve", "charge 9"]
    assert orders.state(thread).values["messages"][-1].content == "ch_1"


def test_finished_task_calls_keep_their_results_through_two_repairs(orders, operator, approver):
    thread = orders.start("tasked", cents=0)
    for cents in (3, 4):
        repair = approver.approve("repairs", propose(operator, thread, {"cents": cents}))
        assert (repair["lost_work"], repair["dropped_tasks"]) == ([], [])
        assert [warning.rpartition(". ")[2] for warning in repair["warnings"]] == ["This step has 2."]
    assert resumed(operator, approver, thread) == ("finished", "")
    assert orders.effects(thread) == ["deposit", "label", "charge 4", "deposit"]
    assert orders.state(thread).values["receipt"] == "L-1 ch_1"


def test_a_question_inside_a_task_call_can_still_be_answered(orders, operator, approver):
    thread = orders.start("tasked", cents=1, guarded=True)
    assert approver.approve("repairs", propose(operator, thread, {"cents": 2}))["lost_questions"] == []
    (question,) = orders.state(thread).interrupts
    orders.invoke(thread, Command(resume={question.id: True}))
    assert orders.effects(thread) == ["deposit", "label", "charge 2", "deposit"]


def test_an_entrypoint_is_repaired_between_its_task_calls(orders, operator, approver):
    thread = orders.start("functional", opening=True, cents=0)
    orders.invoke(thread, {"order": thread})
    approver.approve("repairs", propose(operator, thread, {"__previous__.cents": 6}))
    assert resumed(operator, approver, thread) == ("finished", "")
    assert orders.effects(thread) == ["deposit", "label", "charge 6", "deposit"]


@pytest.mark.parametrize(
    ("damage", "outcome"),
    [
        ("UPDATE writes SET task_path = '' WHERE thread_id = ?", "applied"),  # as an older saver stores them
        (AS_IF_KILLED, "applied"),
        (
            "UPDATE writes SET task_id = task_id || 'a' WHERE channel = '__return__' AND thread_id = ?",
            "refused",
        ),
    ],
)
def test_task_calls_are_found_from_what_is_stored_or_the_repair_is_refused(orders, operator, approver, damage, outcome):
    alter(orders, damage, thread := orders.start("tasked", cents=0))
    repair = propose(operator, thread, {"cents": 4})
    if outcome == "refused":
        assert (repair["state"], "would lose it" in repair["message"]) == ("refused", True)
        return
    approver.approve("repairs", repair)
    orders.invoke(thread, None)
    assert orders.effects(thread) == ["deposit", "label", "charge 4", "deposit"]


@pytest.mark.parametrize("killed", [False, True])
def test_a_subgraph_that_a_task_call_is_inside_is_never_started_again(orders, operator, approver, killed):
    thread, values = orders.start("outsourced", customer={}), {"customer.currency": "EUR"}
    if killed:
        alter(orders, AS_IF_KILLED, thread)
    refusal = operator.post("repairs", 409, source="default", thread_id=thread, set=values, reason="x")
    assert "repeat its effects" in refusal["detail"]
    approver.approve("repairs", propose(operator, thread, values, at=inner_head(orders, thread)))
    assert resumed(operator, approver, thread) == ("finished", "")
    assert orders.effects(thread) == ["buy", "vetted in EUR"]
