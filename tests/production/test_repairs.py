"""Repairs through the API. LangGraph itself reads the result, and the agent's book counts the effects."""

import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from langgraph.types import Command

from tests.support.servers import wait_for
from tests.support.team import person


def propose(api, thread, values, **more):
    return api.create("repairs", thread_id=thread, set=values, reason="a test", **more)


def test_it_appends_one_checkpoint_that_names_both_people(orders, operator, approver):
    thread = orders.start("checkout", cents=0, customer={"name": "Ana", "api_key": "sk-0123456789abcdef"})
    before = orders.history(thread)
    repair = propose(operator, thread, {"cents": 4900, "customer.name": "Ann", "price.currency": "USD"})
    assert {change["path"] for change in repair["changes"]} == {"cents", "customer.name", "price.currency"}
    assert repair["next"] == ["charge"]
    assert orders.history(thread) == before

    assert approver.approve("repairs", repair)["state"] == "applied"
    head, *rest = orders.history(thread)
    assert rest == before
    assert (head.next, head.values["cents"]) == (("charge",), 4900)
    assert head.values["customer"] == {"name": "Ann", "api_key": "sk-0123456789abcdef"}
    assert vars(head.values["price"]) == {"amount": Decimal("1.10"), "currency": "USD"}
    assert head.metadata["agentdebug_proposer"].startswith("operator")
    assert head.metadata["agentdebug_approver"].startswith("approver")
    assert orders.effects(thread) == []
    actions = [entry["action"] for entry in operator.get("audit", q=thread)]
    assert {"repair.requested", "repair.approved", "repair.applied"} <= set(actions)


def test_only_another_person_with_the_role_and_the_digest_approves_and_only_once(shop, orders, operator, approver):
    thread = orders.start("checkout", cents=0)
    viewer, second = shop[1].api("viewer"), shop[1].api("approver", "second")
    viewer.post("repairs", 403, source="default", thread_id=thread, set={"cents": 1}, reason="no")
    repair = propose(approver, thread, {"cents": 1})
    route = f"repairs/{repair['id']}/approve"
    for api in (approver, operator, viewer):
        api.post(route, 403, digest=repair["digest"])
    second.post(route, 409, digest="0" * 64)

    with ThreadPoolExecutor() as pool:
        tries = pool.map(lambda _: second.request("POST", route, json={"digest": repair["digest"]}), range(4))
    assert sorted(response.status_code for response in tries) == [200, 409, 409, 409]
    assert second.settled("repairs", repair)["state"] == "applied"
    assert [step.metadata["source"] for step in orders.history(thread)].count("update") == 1


def test_a_page_counts_the_proposals_that_its_reader_may_see(shop, orders, operator):
    def counted(reader):
        page = shop[1].session(reader.name).get(f"{shop[1].url}/repairs").text
        return int(re.search(r'id="waiting">(\d*)<', page)[1] or 0)

    mine, other = orders.start("checkout", cents=0), orders.start("checkout", cents=0)
    readers = person(shop[1], "viewer"), person(shop[1], "viewer", source="default", thread_id=mine)
    before = [counted(reader) for reader in readers]
    for thread in (mine, other):
        operator.create("repairs", thread_id=thread, set={"cents": 5}, reason="a test")
    assert [counted(reader) for reader in readers] == [before[0] + 2, 1]


def test_a_thread_that_moved_makes_it_stale(orders, operator, approver):
    thread = orders.start("closure")
    head = operator.get("sources/default/thread", id=thread)["head_checkpoint_id"]
    repair = propose(operator, thread, {"erase": "no"}, head=head)
    orders.invoke(thread, Command(resume="yes"))  # the head stays; only its writes change
    approver.post(f"repairs/{repair['id']}/approve", 409, digest=repair["digest"])
    assert approver.settled("repairs", repair)["state"] == "stale"
    assert "erase" not in orders.state(thread).values

    orders.invoke(thread, Command(resume="no"))
    operator.post("repairs", 409, source="default", thread_id=thread, set={"erase": "x"}, reason="late", head=head)


def test_a_late_writer_shows_as_superseding_it(orders, operator, approver):
    thread = orders.start("checkout", cents=0)
    old = orders.state(thread).config
    repair = approver.approve("repairs", propose(operator, thread, {"cents": 5}))
    with orders.graph(thread) as (graph, _):
        graph.update_state(old, {"cents": 6})
    assert operator.get(f"repairs/{repair['id']}")["state"] == "superseded"


def test_a_finished_sibling_does_not_run_again(orders, operator, approver):
    ours, plain = (orders.start("trip", city="Lisbn") for _ in range(2))
    approver.approve("repairs", propose(operator, ours, {"city": "Lisbon"}))
    with orders.graph(plain) as (graph, config):
        graph.update_state(config, {"city": "Lisbon"})
    for thread in (ours, plain):
        orders.invoke(thread, None)
    assert orders.state(ours).values["itinerary"] == "FL-208 + H-31"
    assert orders.effects(ours) == ["flight", "hotel"]
    assert orders.effects(plain) == ["flight", "flight", "hotel"]


def test_standing_in_for_a_node_keeps_its_siblings_result(orders, operator, approver):
    thread = orders.start("trip", city="Lisbn")
    repair = propose(operator, thread, {"hotel": "H-9"}, as_node="book_hotel")
    assert (repair["next"], repair["lost_work"]) == (["confirm"], [])
    approver.approve("repairs", repair)
    orders.invoke(thread, None)
    assert orders.state(thread).values["itinerary"] == "FL-208 + H-9"
    assert orders.effects(thread) == ["flight"]


def test_a_list_is_replaced_and_its_question_stays_open(orders, operator, approver):
    thread = orders.start("basket", lines=["lamp", "sofa"])
    approver.approve("repairs", propose(operator, thread, {"lines": ["lamp", "desk"]}))
    state = orders.state(thread)
    assert (state.values["lines"], len(state.interrupts)) == (["lamp", "desk"], 1)
    orders.invoke(thread, Command(resume={state.interrupts[0].id: True}))
    assert orders.effects(thread) == ["bill lamp+desk"]


def test_a_delta_channel_can_be_set(orders, operator, approver):
    thread = orders.start("notes", notes=["opened"])
    approver.approve("repairs", propose(operator, thread, {"notes[1]": "final"}))
    orders.invoke(thread, Command(resume="Ana"))
    assert orders.state(thread).values["notes"] == ["opened", "final", "Ana"]
    assert operator.get("sources/default/state", id=thread, path="notes")["value"] == ["opened", "final", "Ana"]


def test_what_cannot_be_done_soundly_is_refused_with_the_reason(orders, operator):
    thread = orders.start("checkout", cents=0, customer={"password": "hunter2"})
    for values, status, reason in [
        ({"cents": 0}, 400, "changes nothing"),
        ({"cents..": 1}, 400, "not a path"),
        ({"basket.total": 1}, 400, "has no basket"),
        ({"receipt": {"$masked": True}}, 400, "masked secret"),
    ]:
        refusal = operator.post("repairs", status, source="default", thread_id=thread, set=values, reason="x")
        assert reason in refusal["detail"]
    unknown = propose(operator, thread, {"colour": "red"})
    assert (unknown["state"], unknown["message"]) == ("refused", "The graph's state has no key 'colour'.")

    inside = orders.start("nested")
    refusal = operator.post("repairs", 409, source="default", thread_id=inside, set={"cents": 1}, reason="x")
    assert "part-way through the subgraph 'fulfil'" in refusal["detail"]


def test_standing_in_for_one_sibling_leaves_the_others_their_work_routes_and_questions(orders, operator, approver):
    thread = orders.start("checks")
    first = approver.approve("repairs", propose(operator, thread, {}, as_node="credit"))
    assert (first["lost_questions"], first["lost_work"], first["dropped_tasks"]) == (["“credit?”"], [], [])
    assert [question.value for question in orders.state(thread).interrupts] == ["stock?"]

    second = approver.approve("repairs", propose(operator, thread, {}, as_node="stock"))
    assert sorted(second["next"]) == ["pack", "report"]  # the join, and where fraud's Command went
    orders.invoke(thread, None)
    assert sorted(orders.effects(thread)) == sorted(orders.state(thread).values["log"]) == ["fraud", "pack", "report"]


@pytest.mark.full
def test_a_rewind_runs_steps_again_and_only_the_ledger_keeps_their_effects_single(orders, operator, approver):
    for guarded, charges in ((True, 1), (False, 2)):
        thread = orders.start("checkout", cents=7, guarded=guarded)
        (before,) = (step for step in orders.history(thread) if step.next == ("charge",))
        repair = propose(operator, thread, {}, at=before.config["configurable"]["checkpoint_id"])
        assert (repair["next"], repair["lost_work"]) == (["charge"], ["charge", "ship"])
        approver.approve("repairs", repair)
        orders.invoke(thread, None)
        assert (orders.state(thread).values["shipped"], len(orders.effects(thread))) == (True, charges)


@pytest.mark.full
def test_a_rewind_adopts_operations_that_have_no_key(orders, operator, approver):
    thread = orders.start("instalments", cents=1)
    (before,) = (step for step in orders.history(thread) if step.next == ("part_1",))
    approver.approve("repairs", propose(operator, thread, {}, at=before.config["configurable"]["checkpoint_id"]))
    assert approver.approve("resumes", operator.create("resumes", thread_id=thread))["state"] == "finished"
    assert len(orders.effects(thread)) == 4


def test_undo_is_another_repair(orders, operator, approver):
    thread = orders.start("trip", city="Lisbn")
    repair = approver.approve("repairs", propose(operator, thread, {"hotel": "H-9"}, as_node="book_hotel"))
    undo = operator.settled("repairs", operator.post(f"repairs/{repair['id']}/undo", 201))
    assert (undo["undoes"], undo["lost_work"], orders.state(thread).next) == (repair["id"], [], ("confirm",))
    approver.approve("repairs", undo)
    state = orders.state(thread)
    assert (state.next, state.values["flight"], "hotel" in state.values) == (("book_hotel",), "FL-208", False)
    assert operator.get(f"repairs/{repair['id']}")["message"] == f"Repair {undo['id']} undid it."


@pytest.mark.full
def test_undo_after_the_thread_has_run_sets_only_the_values_back(orders, operator, approver):
    thread = orders.start("checkout", cents=0, customer={"name": "Ana"})
    repair = approver.approve("repairs", propose(operator, thread, {"cents": 3, "customer.tier": "gold"}))
    orders.invoke(thread, None)
    approver.approve("repairs", operator.settled("repairs", operator.post(f"repairs/{repair['id']}/undo", 201)))
    state = orders.state(thread)
    assert (state.values["cents"], state.values["customer"], state.values["shipped"], state.next) == (
        0,
        {"name": "Ana"},
        True,
        (),
    )


@pytest.mark.full
def test_a_pending_result_does_not_overrule_the_value_that_was_set(orders, operator, approver):
    thread = orders.start("trip", city="Lisbn")
    repair = approver.approve("repairs", propose(operator, thread, {"city": "Lisbon", "flight": "FL-9"}))
    assert repair["overruled"] == [{"node": "book_flight", "key": "flight"}]
    orders.invoke(thread, None)
    assert (orders.state(thread).values["itinerary"], orders.effects(thread)) == ("FL-9 + H-31", ["flight", "hotel"])


@pytest.mark.full
def test_a_confirmed_receipt_is_written_into_state(orders, operator, approver):
    thread = orders.start("payroll", cents=5)  # it wires the money, and then raises
    receipt = lambda: [f for f in operator.get("sources/default/fixes", id=thread) if "to `receipt`" in f["title"]]  # noqa: E731
    repair = approver.approve("repairs", propose(operator, thread, {"guarded": True}, fix=wait_for(receipt)[0]["id"]))
    assert (orders.state(thread).values["receipt"], repair["next"], len(orders.effects(thread))) == (
        "w_1",
        ["bonus"],
        1,
    )
    orders.invoke(thread, None)
    assert len(orders.effects(thread)) == 2  # the bonus is a new payment, and is not taken for the wage


@pytest.mark.full
def test_a_fork_is_repeated_exactly_and_the_rehearsal_says_how_it_goes_on(orders, operator, approver):
    thread = orders.start("basket", lines=["lamp", "sofa", "desk"])
    fork = operator.create("forks", thread_id=thread, set={"lines": ["rug", "lamp", "desk"]})
    repair = approver.approve("repairs", propose(operator, thread, {}, fork=fork["id"]))
    assert (orders.state(thread).values["lines"], repair["origin"]) == (["rug", "lamp", "desk"], fork["id"])
    assert (repair["rehearsal"]["run"]["outcome"], orders.effects(thread)) == ("interrupted", [])

    approver.approve(
        "repairs", propose(operator, thread, {}, insert={"lines[1]": "bulb"}, remove=["lines[0]", "lines[3]"])
    )
    assert orders.state(thread).values["lines"] == ["bulb", "lamp"]
    still_broken = propose(operator, orders.start("checkout", cents=0), {"cents": -1, "shipped": "soon"})["rehearsal"]
    assert (still_broken["run"]["outcome"], "nothing to charge" in still_broken["run"]["error"]) == ("failed", True)
    assert [(error["path"], error["new"]) for error in still_broken["schema_errors"]] == [("shipped", True)]


@pytest.mark.full
def test_no_repair_restarts_a_subgraph_beside_the_one_that_it_stands_in_for(orders, operator):
    thread = orders.start("twins")
    for node, other in (("left", "right"), ("right", "left")):
        refusal = operator.post("repairs", 409, source="default", thread_id=thread, as_node=node, reason="x")
        assert f"through the subgraph '{other}'" in refusal["detail"]


@pytest.mark.full
def test_one_sent_task_is_stood_in_for_and_a_late_undo_takes_back_only_that(orders, operator, approver):
    thread = orders.start("fan", log=[])
    both = propose(operator, thread, {"log[0]": "by hand"}, as_node="parcel")
    assert (both["stands_in_for"], both["overruled"]) == (["parcel[1]", "parcel[2]"], [])
    assert any("none of them will run" in warning for warning in both["warnings"])
    repair = approver.approve("repairs", propose(operator, thread, {"log[0]": "by hand"}, as_node="parcel[1]"))
    (orders.folder / f"up-{thread}").touch()
    orders.invoke(thread, None)
    assert (orders.effects(thread), orders.state(thread).values["log"]) == (
        ["first", "third"],
        ["by hand", "first", "third"],
    )
    approver.approve("repairs", operator.settled("repairs", operator.post(f"repairs/{repair['id']}/undo", 201)))
    assert orders.state(thread).values["log"] == ["first", "third"]


@pytest.mark.full
def test_a_migration_does_not_drop_a_pending_result(orders, operator):
    refused = propose(operator, orders.start("trip", city="Lisbn"), {}, migration="./upgrades.py:with_airline")
    assert (refused["state"], "still in the old shape" in refused["message"]) == ("refused", True)


@pytest.mark.full
def test_a_pydantic_state_a_breakpoint_and_a_typed_question(orders, operator, approver):
    thread = orders.start("gated", cents=0, password="correct-horse-battery")
    refused = propose(operator, thread, {}, remove=["cents"])
    assert (refused["state"], "cents: Field required" in refused["message"]) == ("refused", True)
    assert "battery" not in str([refused, operator.get("audit", thread_id=thread)])
    operator.post("repairs", 400, source="default", thread_id=thread, set={"password": {"$map": 5}}, reason="x")

    repair = approver.approve("repairs", propose(operator, thread, {"cents": 5}, as_node="vet"))
    assert "pauses before `transfer`" in repair["warnings"][0]
    resume = operator.create("resumes", thread_id=thread)
    assert ("It passes a breakpoint", "cannot_tell") in [
        (r["title"], r["verdict"]) for r in resume["preflight"]["reasons"]
    ]
    assert approver.approve("resumes", resume)["state"] == "interrupted"

    question = orders.state(thread).interrupts[0].id
    assert (
        "integer"
        in operator.post("resumes", 409, source="default", thread_id=thread, answers={question: "lots"})["detail"]
    )
    approver.approve("resumes", operator.create("resumes", thread_id=thread, answers={question: 5}))
    assert orders.effects(thread) == ["transfer 5 on gated"]
