"""Many threads at once, and schema changes as batches."""

import itertools
import runpy
from datetime import datetime
from decimal import Decimal

import pytest

from tests.support.dashboard import Installation
from tests.support.orders import saver_at
from tests.support.servers import wait_for
from tests.support.stores import FIXTURES
from tests.support.team import approved, reached

ENDED = ("finished", "stopped", "paused", "refused")


def batch(api, action, **asked):
    made = api.post(
        "batches", 201, **{"source": "default", "action": action, "reason": "x", "per_minute": 6000, **asked}
    )
    return reached(api, "batches", made, "proposed", "refused")


def states(record):
    return [thread["state"] for thread in record["threads"]]


def test_a_group_is_frozen_approved_once_repaired_and_resumed(orders, operator, approver):
    threads = [orders.start("checkout", cents=0, guarded=True) for _ in range(3)]
    grouped = lambda: [g for g in operator.get("inbox")["groups"] if g["node"] == "charge" and g["threads"] == 3]  # noqa: E731
    repairs = batch(operator, "repair", group=wait_for(grouped)[0]["id"], set={"cents": 7})
    late = orders.start("checkout", cents=0)
    orders.invoke(threads[0], {"cents": 1})
    member = operator.get(f"repairs/{repairs['threads'][1]['repair']}")
    assert (
        "approved with batch"
        in approver.post(f"repairs/{member['id']}/approve", 409, digest=member["digest"])["detail"]
    )
    operator.post(f"batches/{repairs['id']}/approve", 403, digest=repairs["digest"])

    assert states(approved(approver, "batches", repairs, *ENDED)) == ["stale", "applied", "applied"]
    assert orders.state(threads[1]).metadata["agentdebug_batch"] == repairs["id"]
    resumes = approved(approver, "batches", batch(operator, "resume", repaired_by=repairs["id"]), *ENDED)
    assert (resumes["state"], states(resumes)) == ("finished", ["finished"] * 2)
    assert [orders.effects(thread) for thread in (*threads, late)] == [["charge 1"], ["charge 7"], ["charge 7"], []]


def ready(orders, cents):
    """A thread whose resume charges this much, or fails if that is nothing."""
    thread = orders.start("checkout", cents=0)
    with orders.graph(thread) as (graph, config):
        graph.update_state(config, {"cents": cents}, as_node="quote")
    return thread


@pytest.mark.full
@pytest.mark.parametrize(
    ("amounts", "allowed", "expected"),
    [
        ((0, 1, 2), 5, ["failed", "rejected", "rejected"]),
        ((1, 0, 2), 0, ["finished", "failed", "rejected"]),
        ((1, 0, 2), 1, ["finished", "failed", "finished"]),
    ],
)
def test_it_stops_on_failures(orders, operator, approver, amounts, allowed, expected):
    threads = [ready(orders, cents) for cents in amounts]
    made = batch(operator, "resume", thread_ids=threads, failures_allowed=allowed, include_uncertain=True)
    assert states(approved(approver, "batches", made, *ENDED)) == expected
    assert [len(orders.effects(thread)) for thread in threads] == [int(state == "finished") for state in expected]


@pytest.mark.full
def test_it_leaves_out_what_is_not_safe_and_can_pause_after_the_first(orders, operator, approver):
    threads = [*(ready(orders, 3) for _ in range(3)), orders.start("closure"), "no-such-thread"]
    assert batch(operator, "resume", thread_ids=threads[:1])["state"] == "refused"  # it may still be running
    made = batch(operator, "resume", thread_ids=threads, include_uncertain=True, pause_after_first=True, per_minute=15)
    assert states(approved(approver, "batches", made, *ENDED)) == ["finished", "ready", "ready", "left_out", "left_out"]
    operator.post(f"batches/{made['id']}/continue")
    assert states(reached(operator, "batches", made, "finished"))[:3] == ["finished"] * 3
    starts = [datetime.fromisoformat(e["time"]) for e in operator.get("audit", actor=f"batch {made['id']}")]
    assert [(later - earlier).total_seconds() > 3.5 for later, earlier in itertools.pairwise(starts)] == [True, True]


@pytest.mark.full
def test_a_migration_is_tried_on_copies_and_applied_with_provenance(shop, orders, operator, approver):
    old = [orders.start("checkout", cents=0, customer={"name": name}) for name in ("Ana Lima", "Cher", "Bo Ek")]
    orders.start("checkout", cents=0, customer={"first": "Cy", "last": "Po"})

    def shapes():
        return {shape["keys"].get("customer"): shape for shape in operator.get("sources/default/shapes")["shapes"]}

    wait_for(lambda: "dict(first, last)" in shapes() and shapes().get("dict(name)", {}).get("threads") == 3)
    assert shapes()["dict(name)"]["keys"]["price"] == "orders.Price(amount, currency)"
    assert shapes()["dict(name)"]["id"] in [s["id"] for s in shop[1].installation.json("shapes", "default")["shapes"]]
    asked = {"source": "default", "action": "repair", "reason": "x", "thread_ids": old}
    for outsider in ("os:system", "../stores.py:copy_of", "./nothing.py:x"):
        operator.post("batches", 400, **asked, migration=outsider)

    made = batch(operator, "repair", shape=shapes()["dict(name)"]["id"], migration="./upgrades.py:to_v2")
    assert states(made) == ["ready", "left_out", "ready"]
    assert "The migration raised ValueError" in made["threads"][1]["message"]
    assert orders.state(old[0]).values["customer"] == {"name": "Ana Lima"}
    approved(approver, "batches", made, "finished")
    state = orders.state(old[0])
    assert (state.values["customer"], state.values["price"].amount) == ({"first": "Ana", "last": "Lima"}, Decimal(2))
    assert state.metadata["agentdebug_migration"] == "./upgrades.py:to_v2"
    orders.invoke(old[0], None)
    assert (orders.effects(old[0]), shapes()["dict(name)"]["threads"]) == (["charge 5"], 1)


@pytest.mark.full
def test_a_migration_leaves_out_threads_with_values_that_its_function_does_not_get(tmp_path):
    project, store = FIXTURES / "reshaped", tmp_path / "store.sqlite"
    why = {
        "merged": "its pending result is not migrated",
        "pending": "its pending result for 'euros' is still in the old shape",
        "delta": "'notes' is stored as a DeltaChannel",
        "sent": "its input is not migrated",
        "failing": "no account for Zanzibarita",
    }
    with saver_at(store) as saver:
        for name, graph in runpy.run_path(project / "reshaped.py")["graphs"](new=False).items():
            config = {"configurable": {"thread_id": name}, "metadata": {"graph_id": name}}
            graph.compile(saver).invoke({"schema_version": 1, "name": "Zanzibarita"}, config)
    options = "--project", project, "--allow-writes", "--allow-weak-sandbox"
    with Installation(tmp_path).serving("serve", store, *options) as dashboard:
        made = batch(dashboard.api(), "repair", thread_ids=list(why), migration="./reshaped.py:to_v2")
        assert states(made) == ["left_out"] * len(why)
        for thread in made["threads"]:
            assert why[thread["thread_id"]] in thread["message"]
        assert "Zanzibarita" not in str(dashboard.api().get("audit", limit=200))
