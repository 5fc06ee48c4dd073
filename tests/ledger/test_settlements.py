"""A settlement that allows a resend takes a second person, and any can be corrected until it is used."""

from contextlib import suppress

import pytest

from agentdebug.sdk import Held, tables
from agentdebug.sdk.storage import Storage
from tests.support.servers import wait_for

LEDGER = "sources/default/operations"


class Paid:
    """A charge that went through, and whose process died before it could say so."""

    def __init__(self, orders, operator):
        self.orders, self.operator = orders, operator
        self.thread = orders.killed(cents=4900, guarded=True)
        (self.found,) = operator.get(LEDGER, q=self.thread)
        self.route = f"{LEDGER}/{self.found['id']}"
        wait_for(lambda: self.state() == "unknown")

    def state(self):
        return self.operator.get(self.route)["state"]

    def settle(self, outcome, **more):
        made = self.operator.post(f"{self.route}/settle", 202, outcome=outcome, evidence="the provider's book", **more)
        return self.operator.settled("settlements", made)

    def charges_after_a_retry(self):
        with suppress(Held):
            self.orders.invoke(self.thread, None)
        return len(self.orders.effects(self.thread))


@pytest.fixture
def paid(orders, operator):
    return Paid(orders, operator)


def test_a_wrong_did_not_happen_waits_for_approval_and_can_be_put_right(paid, operator, approver):
    asked = paid.settle("failed")
    assert (asked["state"], paid.state(), paid.charges_after_a_retry()) == ("proposed", "unknown", 1)
    operator.post(f"settlements/{asked['id']}/approve", 403, digest=asked["digest"])
    assert (approver.approve("settlements", asked)["state"], paid.state()) == ("applied", "failed")

    assert (paid.settle("unknown")["state"], paid.state(), paid.charges_after_a_retry()) == ("applied", "unknown", 1)
    for given in ({}, {"result": None}):
        paid.orders.start("checkout", cents=1, guarded=True)  # so it is known to return something
        refused = operator.post(f"{paid.route}/settle", 400, outcome="confirmed", evidence="x", **given)
        assert "Give the result" in refused["detail"]
    assert [paid.settle("confirmed", result=result)["state"] for result in ("ch_8", "ch_9")] == ["applied"] * 2
    assert (paid.charges_after_a_retry(), paid.orders.state(paid.thread).values["receipt"]) == (1, "ch_9")
    late = operator.post(f"{paid.route}/settle", 409, outcome="failed", evidence="x")
    assert "has been given its result" in late["detail"]


@pytest.mark.full
def test_left_uncorrected_it_charges_again_and_is_then_final(paid, operator, approver):
    approver.approve("settlements", paid.settle("failed"))
    assert paid.charges_after_a_retry() == 2
    late = operator.post(f"{paid.route}/settle", 409, outcome="confirmed", result="x", evidence="x")
    assert "by the agent's own record" in late["detail"]


@pytest.mark.full
def test_a_proposal_falls_when_the_operation_is_settled_otherwise(shop, paid, operator, approver):
    asked = paid.settle("failed")
    session = shop[1].session()
    assert f"Settlement {asked['id']}" in session.get(f"{shop[1].url}/repairs").text
    assert "waits for approval" in session.get(f"{shop[1].url}/settlements/{asked['id']}").text
    paid.settle("confirmed", result="ch_9")
    approver.post(f"settlements/{asked['id']}/approve", 409, digest=asked["digest"])
    correction = paid.settle("failed")
    assert (correction["state"], paid.charges_after_a_retry()) == ("proposed", 1)
    approver.post(f"settlements/{correction['id']}/approve", 409, digest=correction["digest"])
    assert paid.state() == "confirmed"


@pytest.mark.full
def test_a_late_receipt_takes_the_place_of_what_a_person_supposed(paid, operator):
    paid.settle("confirmed", result="a guess")
    (attempt,) = operator.get(paid.route)["attempts"]
    with Storage(paid.orders.url).transaction("late") as session:
        tables.succeed(session, paid.found["id"], attempt["id"], '"ch_real"', None)
    assert [operator.get(paid.route)[key] for key in ("result", "settled_by")] == ["ch_real", None]
    operator.post(f"{paid.route}/settle", 409, outcome="failed", evidence="x")


@pytest.mark.full
def test_a_decision_about_a_held_call_can_be_corrected_until_it_is_used(orders, operator, approver):
    thread = orders.start("payroll", cents=5)
    approver.approve("repairs", operator.create("repairs", thread_id=thread, set={"cents": 6}, reason="a raise"))
    with pytest.raises(Held):
        orders.invoke(thread, None)
    (hold,) = (hold for hold in operator.get("sources/default/holds") if hold["thread_id"] == thread)
    route = f"sources/default/holds/{hold['id']}/decide"
    approver.approve("settlements", operator.post(route, 202, decision="new", evidence="a mistake"))
    assert (
        operator.settled("settlements", operator.post(route, 202, decision="same", evidence="x"))["state"] == "applied"
    )
    orders.invoke(thread, None)
    assert len(orders.effects(thread)) == 1
