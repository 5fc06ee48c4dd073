"""Repairs through the API. LangGraph itself reads the result, and the agent's book counts the effects."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from langgraph.types import Command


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
