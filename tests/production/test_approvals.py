"""What must still be true between an approval and the act. A worker is started only once things have changed."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.dashboard import Installation
from tests.support.incidents import Incident
from tests.support.orders import Orders
from tests.support.team import approved, person

pytestmark = pytest.mark.full

POLICY = """
[policy]
forbid_paths = ["customer.id", "lines[*].sku", "flight"]
rules = [{ paths = ["price"], approvals = 2 }]
"""


@pytest.fixture
def orders(tmp_path):
    return Orders(tmp_path)


@pytest.fixture
def dashboard(tmp_path, orders, redis):
    file = tmp_path / "agentdebug.toml"
    orders.config_file(invariants=["./orders.py:never_negative"])
    file.write_text(file.read_text() + POLICY)
    installation = Installation(tmp_path, AGENTDEBUG_BROKER_URL=redis)
    with installation.serving("serve") as dashboard, installation.worker("--queues", "index,sandbox"):
        yield dashboard


def repair(api, thread, values, **more):
    return api.create("repairs", thread_id=thread, set=values, reason="a test", **more)


def updates(orders, thread):
    return [step.metadata["source"] for step in orders.history(thread)].count("update")


def test_a_forbidden_path_is_refused_however_it_is_reached(orders, dashboard):
    operator, thread = person(dashboard, "operator"), orders.start("checkout", cents=0, customer={"id": 7, "name": "A"})
    for values in ({"customer.id": 8}, {"customer": {"name": "A"}}):
        refusal = operator.post("repairs", 403, source="default", thread_id=thread, set=values, reason="x")
        assert "does not let a repair change customer.id" in refusal["detail"]
    first = orders.history(thread)[-1].config["configurable"]["checkpoint_id"]
    for record in (repair(operator, thread, {"customer": None}), repair(operator, thread, {}, at=first)):
        assert (record["state"], "does not let a repair change customer" in record["message"]) == ("refused", True)
    beside = repair(operator, thread, {"customer.name": "B", "cents": -1})
    assert beside["rehearsal"]["invariants"] == [
        {"name": "never_negative", "before": None, "after": "it returned False"}
    ]
    assert len(operator.get("audit", action="denied", thread_id=thread)) == 2
    # The state has that value already, so all that changes is that a pending result is dropped.
    pending = repair(operator, orders.start("trip", city="Lisbn", flight="none"), {"flight": "none"})
    assert (pending["state"], "change flight" in pending["message"]) == ("refused", True)


def test_some_paths_take_two_different_approvers(orders, dashboard):
    operator, first, second = (person(dashboard, role) for role in ("operator", "approver", "approver"))
    thread = orders.start("checkout", cents=0)
    record = repair(operator, thread, {"price.currency": "USD"})
    route = f"repairs/{record['id']}/approve"
    assert first.post(route, digest=record["digest"])["state"] == "proposed"
    first.post(route, 409, digest=record["digest"])
    with dashboard.installation.worker("--queues", "production"):
        assert approved(second, "repairs", record, "applied")["approved_by"] == [first.name, second.name]
    stamped = orders.state(thread).metadata
    assert (stamped["agentdebug_approver"], stamped["agentdebug_digest"]) == (
        f"{first.name},{second.name}",
        record["digest"],
    )
    dashboard.installation.run("audit", "verify", "--anchor", stamped["agentdebug_audit"])


def test_nothing_is_done_on_an_approval_that_no_longer_holds(orders, dashboard):
    admin, records = dashboard.api("admin"), {}
    for change in ("none", "grant revoked", "approver demoted", "expired", "cancelled"):
        for kind in ("repairs", "resumes")[change == "cancelled" :]:
            thread = orders.start("basket", lines=["lamp"])
            operator, approver = (
                person(dashboard, "operator", source="default", thread_id=thread),
                person(dashboard, "approver"),
            )
            asked = (
                {"set": {"lines": []}}
                if kind == "repairs"
                else {"answers": {orders.state(thread).interrupts[0].id: True}}
            )
            record = records[change, kind] = operator.create(kind, thread_id=thread, reason="x", **asked)
            assert approver.post(f"{kind}/{record['id']}/approve", digest=record["digest"])["state"] == "approved"
            if change == "grant revoked":
                admin.post(f"grants/{operator.grant['id']}/revoke")
            elif change == "approver demoted":
                admin.post(f"users/{approver.name}", role="viewer")
            elif change == "cancelled":
                operator.post(f"resumes/{record['id']}/cancel")
            elif change == "expired":
                with closing(sqlite3.connect(orders.folder / "home/agentdebug.sqlite3", 20)) as ours, ours:
                    past = "expires_at = '2020-01-01 01:00:00', decided_at = '2020-01-01 00:00:00'"
                    ours.execute(f"UPDATE repairs_{kind[:-1]} SET {past} WHERE id = ?", [record["id"]])

    with dashboard.installation.worker("--queues", "production"):
        ended = {key: admin.settled(key[1], record) for key, record in records.items()}
    for (change, kind), record in ended.items():
        done = updates(orders, record["thread_id"]) + len(orders.effects(record["thread_id"]))
        expected = {"none": "applied" if kind == "repairs" else "finished", "expired": change, "cancelled": change}
        assert (record["state"], done) == (expected.get(change, "refused"), int(change == "none")), (change, record)


def test_a_resume_does_not_run_other_code_than_was_checked(tmp_path):
    incident = Incident("edit-doubles-list", tmp_path)
    (tmp_path / "agentdebug.toml").write_text(incident.table())
    with Installation(tmp_path).serving("serve") as dashboard:
        operator, approver = person(dashboard, "operator"), person(dashboard, "approver")
        resume = operator.create("resumes", source=incident.slug, thread_id="basket-64")
        (incident.project / "graph.py").write_text((incident.project / "graph.py").read_text() + "\n# deployed\n")
        assert "code has changed" in approved(approver, "resumes", resume, "refused", "finished")["message"]
