"""Retention, judged by what LangGraph can still read."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from django.utils import timezone
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph

from agentdebug.access import accounts
from agentdebug.runs.models import Run
from checkpoints.production.models import Prune
from checkpoints.production.retention import lifecycle as prunes
from tests.support.dashboard import Installation
from tests.support.orders import Orders, saver_at, served
from tests.support.servers import PASSWORD, execute, wait_for
from tests.support.stores import FIXTURES, copy_of
from tests.support.team import approved, reached


@pytest.fixture(params=[pytest.param("sqlite", marks=pytest.mark.full), "postgres"])
def shop(request, tmp_path):
    with served(request.param, request, tmp_path) as pair:
        yield pair


def planned(api, path="prunes", **asked):
    made = api.post(path, 201, **{"source": "default", "reason": "tidying", **asked})
    return reached(api, "prunes", made, "proposed", "refused", "finished")


def rows_of(url, thread):
    if str(url).startswith("postgres"):
        tables = ("checkpoints", "checkpoint_writes", "checkpoint_blobs")
        return [execute(url, f"SELECT count(*) FROM {table} WHERE thread_id = %s", [thread])[0][0] for table in tables]
    with closing(sqlite3.connect(url)) as store:
        return [
            store.execute(f"SELECT count(*) FROM {t} WHERE thread_id = ?", [thread]).fetchone()[0]
            for t in ("checkpoints", "writes")
        ]


def in_ours(orders, sql):
    with closing(sqlite3.connect(orders.folder / "home/agentdebug.sqlite3", 20)) as ours, ours:
        return ours.execute(sql).fetchall()


def tables_with(word, orders):
    tables = [name for (name,) in in_ours(orders, "SELECT name FROM sqlite_master WHERE type = 'table'")]
    return [name for name in tables if word in repr(in_ours(orders, f"SELECT * FROM {name}"))]


def test_it_plans_first_and_deletes_only_what_nothing_protects(shop, orders, operator, approver):
    plain, moved, later_held, held, quarantined, repaired = (orders.start("checkout", cents=1) for _ in range(6))
    unsettled, failed, waiting = (
        orders.start("payroll", cents=13),
        orders.start("checkout", cents=0),
        orders.start("closure"),
    )
    with orders.graph(unsettled) as (graph, config):
        graph.update_state(config, {"receipt": "by hand"}, as_node="bonus")
        graph.invoke({"cents": 0}, config, interrupt_before=["quote"])
        graph.update_state(config, None, as_node="bonus")
    place = {"source": "default", "reason": "a dispute"}
    operator.post("retention-holds", 201, **place, thread_id=held)
    operator.post("quarantines", 201, **place, thread_id=quarantined)
    operator.post("repairs", 201, **place, thread_id=repaired, set={"cents": 2})

    assert planned(operator, older_than="30d")["plan"]["kept"]["recent"] == 7
    prune = planned(operator, older_than="0m")
    kept = {"unfinished": 2, "hold": 1, "quarantined": 1, "open_repair": 1, "unsettled": 1}
    assert (prune["plan"]["threads"], prune["plan"]["kept"]) == (3, kept)
    assert shop[1].installation.json("prune", "default", "--older-than", "0m")["plan"] == prune["plan"]
    assert all(rows_of(orders.url, plain))

    orders.invoke(moved, {"cents": 2})
    operator.post("retention-holds", 201, **place, thread_id=later_held)
    operator.post(f"prunes/{prune['id']}/approve", 403, digest=prune["digest"])
    done = approved(approver, "prunes", prune, "finished")
    assert (done["deleted"]["threads"], done["spared"]) == (1, {"moved": 1, "hold": 1})
    assert not any(rows_of(orders.url, plain))
    assert all(orders.history(t) for t in (moved, later_held, held, quarantined, repaired, unsettled, failed, waiting))


@pytest.mark.full
def test_erasing_a_thread_erases_its_forks_and_index_text(shop, orders, operator, approver):
    thread = orders.start("checkout", cents=0, customer={"name": "Zanzibarita"})
    assert "has not finished" in planned(operator, "erasures", thread_id=thread)["message"]
    fork = operator.create("forks", thread_id=thread, set={"cents": 5})
    repair = operator.create(
        "repairs", thread_id=thread, set={"cents": 5, "customer.name": "Zanzibarita B"}, reason="x"
    )
    approver.approve("repairs", repair)
    approver.approve("resumes", operator.create("resumes", thread_id=thread))
    wait_for(lambda: operator.get("sources/default/threads", q="zanzibarita", status="done")["threads"])
    assert len(tables_with("anzibarita", orders)) >= 4
    approved(approver, "prunes", planned(operator, "erasures", thread_id=thread), "finished")
    assert (any(rows_of(orders.url, thread)), tables_with("anzibarita", orders)) == (False, [])
    operator.get(f"forks/{fork['id']}", 404)
    assert operator.get(f"repairs/{repair['id']}")["approved_by"]
    session = shop[1].session()
    assert {session.get(f"{shop[1].url}/{page}/1").status_code for page in ("repairs", "resumes", "prunes")} == {200}
    shop[1].installation.run("audit", "verify")


@pytest.mark.full
def test_a_standing_policy_runs_on_its_schedule_until_its_approver_loses_the_role(shop, orders, operator, approver):
    policy = approved(approver, "prunes", planned(operator, older_than="0m", every="1d"), "finished")

    def a_day_passes():
        in_ours(orders, "UPDATE repairs_prune SET next_at = '2020-01-01 00:00:00' WHERE next_at IS NOT NULL")

    first = orders.start("checkout", cents=1)
    a_day_passes()
    wait_for(
        lambda: operator.get("prunes")[0]["policy"] == policy["id"] and operator.get("prunes")[0]["state"] == "finished"
    )
    second = orders.start("checkout", cents=1)
    shop[1].api("admin").post(f"users/{policy['approved_by'][0]}", role="viewer")
    a_day_passes()
    wait_for(lambda: "no longer has the approver role" in operator.get(f"prunes/{policy['id']}")["message"])
    assert (orders.history(first), bool(orders.history(second))) == ([], True)


@pytest.mark.full
@pytest.mark.parametrize("state", ["approved", "expired"])
def test_a_policy_whose_approval_lapsed_before_it_began_does_not_stand(state, tmp_path):
    thread = (orders := Orders(tmp_path)).start("checkout", cents=1)
    installation = Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file())
    idle = Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(), AGENTDEBUG_BROKER_URL="redis://127.0.0.1:1")
    policy = installation.json("prune", "default", "--older-than", "0m", "--every", "1d", "--propose", "tidying")
    with idle.serving("serve") as without_workers:
        without_workers.api("approver").post(f"prunes/{policy['id']}/approve", digest=policy["digest"])
        assert without_workers.api().get(f"prunes/{policy['id']}")["next_run"]
    past = ", ".join(f"{column} = '2020-01-01 00:00:00'" for column in ("expires_at", "decided_at", "next_at"))
    in_ours(orders, f"UPDATE repairs_prune SET {past}, state = '{state}'")
    in_ours(orders, "UPDATE runs_run SET due_at = '2020-01-01 00:00:00'")
    with installation.serving("serve") as dashboard:
        wait_for(lambda: dashboard.api().get(f"prunes/{policy['id']}")["next_run"] is None)
        assert [prune["state"] for prune in dashboard.api().get("prunes")] == ["expired"]
    assert orders.history(thread)


def test_a_policy_starts_no_run_before_its_own_first(site, tmp_path):
    site.serve(Orders(tmp_path).url, allow_writes=True)
    policy, _ = prunes.propose("default", "0m", "tidying", every="1d", by=accounts.shell_user())
    approval = {"decided_by": policy.created_by, "approver_ids": [policy.created_by_id], "next_at": timezone.now()}
    for state, runs in [("approved", 0), ("finished", 1)]:
        Prune.objects.filter(pk=policy.pk).update(state=state, **approval)
        Run.objects.all().delete()
        prunes.run_standing_policies()
        assert policy.runs.count() == runs


@pytest.mark.full
@pytest.mark.parametrize("known_by", ["config", "hold"])
def test_deleting_from_a_copy_of_the_database_leaves_the_forks_of_the_original(known_by, tmp_path):
    thread = (orders := Orders(tmp_path)).start("checkout", cents=1)
    with Installation(tmp_path, AGENTDEBUG_CONFIG=(file := orders.config_file())).serving("serve") as dashboard:
        fork = dashboard.api().create("forks", thread_id=thread, set={"cents": 5})
        if known_by == "hold":
            dashboard.api().post("retention-holds", 201, source="default", thread_id=thread, reason="a dispute")
    if known_by == "hold":
        Path(file).unlink()
    with closing(sqlite3.connect(orders.url)) as store:
        store.execute("VACUUM INTO ?", [str(copy := tmp_path / "staging.sqlite")])
    Installation(tmp_path).run("prune", copy, "--thread", thread, "--allow-writes", "--propose", "x", "--self-approve")
    assert not any(rows_of(copy, thread))
    assert in_ours(orders, "SELECT id FROM forks_fork") == [(fork["id"],)]


@pytest.mark.full
def test_a_late_hold_keeps_our_copies_and_the_totals_follow_a_deletion(orders, operator, approver):
    held, plain = (orders.start("checkout", cents=1) for _ in range(2))
    fork = operator.create("forks", thread_id=held, set={"cents": 5})
    prune = planned(operator, older_than="0m")
    with saver_at(orders.url) as saver:
        saver.delete_thread(held)
    wait_for(lambda: operator.get("sources")[0]["threads"] == {"done": 1})
    operator.post("retention-holds", 201, source="default", thread_id=held, reason="a dispute")
    assert approved(approver, "prunes", prune, "finished")["spared"] == {"hold": 1}
    assert (orders.history(plain), operator.get(f"forks/{fork['id']}")["state"]) == ([], "finished")
    logged = {entry["action"]: entry.get("threads") for entry in operator.get("audit")}
    assert (logged["prune.deleted"], logged["prune.found_deleted"]) == ([plain], [held])
    wait_for(lambda: not operator.get("sources")[0]["threads"], 10)


@pytest.mark.full
def test_a_database_given_by_its_path_keeps_its_quarantines_and_loses_its_forks(tmp_path):
    orders = Orders(tmp_path)
    file = Path(orders.config_file())
    file.write_text(file.read_text().replace("sources.default", "sources.shop"))
    quarantined, forked = (orders.start("checkout", cents=1) for _ in range(2))
    with Installation(tmp_path, AGENTDEBUG_CONFIG=str(file)).serving("serve") as dashboard:
        dashboard.api().post("quarantines", 201, source="shop", thread_id=quarantined, reason="evidence")
        fork = dashboard.api().create("forks", source="shop", thread_id=forked, set={"cents": 5})
    terms = "--older-than", "0m", "--allow-writes", "--propose", "tidying", "--self-approve"
    assert dashboard.installation.json("prune", orders.url, *terms)["plan"]["kept"] == {"quarantined": 1}
    assert (bool(orders.history(quarantined)), orders.history(forked)) == (True, [])
    assert (fork["id"],) not in in_ours(orders, "SELECT id FROM forks_fork")


@pytest.mark.full
def test_our_copies_of_a_thread_that_its_application_deleted_can_be_erased(orders, operator, approver):
    thread = orders.start("checkout", cents=0, customer={"name": "Zanzibarita"})
    operator.create("forks", thread_id=thread, set={"cents": 5})
    hold = operator.post("retention-holds", 201, source="default", thread_id=thread, reason="a dispute")
    with saver_at(orders.url) as saver:
        saver.delete_thread(thread)
    assert "is on hold" in planned(operator, "erasures", thread_id=thread)["message"]
    operator.post(f"retention-holds/{hold['id']}/release")
    assert tables_with("Zanzibarita", orders)
    approved(approver, "prunes", planned(operator, "erasures", thread_id=thread), "finished")
    assert not tables_with("anzibarita", orders)
    operator.post("erasures", 404, source="default", thread_id="never-there", reason="x")


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_an_erasure_takes_the_rows_that_an_application_left_behind(backend, request, tmp_path):
    orders = Orders(tmp_path, request.getfixturevalue("postgres").create() if backend == "postgres" else None)
    gone, other = (orders.start("checkout", cents=1) for _ in range(2))
    sql = f"DELETE FROM checkpoints WHERE thread_id = '{gone}'"
    if backend == "postgres":
        execute(orders.url, sql)
    else:
        with closing(sqlite3.connect(orders.url)) as store, store:
            store.execute(sql)
    before, config = rows_of(orders.url, other), orders.config_file()
    assert any(rows_of(orders.url, gone))
    with Installation(tmp_path, AGENTDEBUG_CONFIG=config).serving("serve") as dashboard:
        erasure = planned(dashboard.api(), "erasures", thread_id=gone)
        assert approved(dashboard.api("approver"), "prunes", erasure, "finished", "stopped")["state"] == "finished"
    assert (any(rows_of(orders.url, gone)), rows_of(orders.url, other)) == (False, before)


@pytest.mark.full
def test_nothing_is_deleted_if_the_ledger_can_only_be_read(tmp_path, postgres):
    thread = (orders := Orders(tmp_path, postgres.create())).start("checkout", cents=1, guarded=True)
    execute(orders.url, f"CREATE ROLE pruner LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
    execute(orders.url, "GRANT ALL ON checkpoints, checkpoint_writes, checkpoint_blobs TO pruner")
    file = orders.config_file(url=postgres.url(orders.url.rpartition("/")[2], "pruner"))
    with Installation(tmp_path, AGENTDEBUG_CONFIG=file).serving("serve") as dashboard:
        erasure = planned(dashboard.api(), "erasures", thread_id=thread)
        assert "permission denied" in approved(dashboard.api("approver"), "prunes", erasure, "stopped")["message"]
    assert all(rows_of(orders.url, thread))


@pytest.mark.full
@pytest.mark.parametrize("keep_last", [0, 1])
def test_a_later_call_is_not_taken_for_one_whose_step_was_deleted(orders, operator, approver, keep_last):
    thread = orders.start("instalments", cents=1)
    approved(approver, "prunes", planned(operator, older_than="0m", keep_last=keep_last), "finished")
    orders.invoke(thread, {"order": thread, "cents": 1})
    assert len(orders.effects(thread)) == len(operator.get("sources/default/operations", q=thread)) == 8


def extended(notes, writes):
    return [*notes, *(note for write in writes for note in write)]


def chat(channel):
    state = TypedDict("State", {"notes": channel, "topic": dict, "count": int}, total=False)  # noqa: UP013
    inner = StateGraph(state).add_node("count", lambda s: {"count": len(s["notes"])}).add_edge(START, "count")
    outer = StateGraph(state).add_node("tally", lambda s, inner=inner.compile(): {"count": inner.invoke(s)["count"]})  # noqa: B008
    return outer.add_edge(START, "tally")


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_keeping_the_last_checkpoints_keeps_what_a_delta_channel_needs(backend, request, tmp_path):
    url = request.getfixturevalue("postgres").create() if backend == "postgres" else tmp_path / "store.sqlite"
    graphs = {
        "plain": chat(Annotated[list, lambda old, new: old + new]),
        "delta": chat(Annotated[list, DeltaChannel(extended)]),
        "snapshots": chat(Annotated[list, DeltaChannel(extended, snapshot_frequency=4)]),
    }

    def turn(name, **values):
        with saver_at(url) as saver:
            return graphs[name].compile(saver).invoke(values, {"configurable": {"thread_id": name}})

    for name in graphs:
        for number in range(10):
            turn(name, notes=[number], **({} if number else {"topic": {"set": "once"}}))
    before = {name: rows_of(url, name) for name in graphs}
    arguments = ["prune", url, "--older-than", "0m", "--keep-last", 1, "--allow-writes"]
    plan = Installation(tmp_path).json(*arguments, "--propose", "tidying", "--self-approve")
    assert (plan["state"], plan["deleted"]["bytes"]) == ("finished", plan["plan"]["bytes"])

    after = {name: rows_of(url, name) for name in graphs}
    assert after["plain"][0] == 1 and after["plain"][-1] < before["plain"][-1] / 4
    assert 1 < after["snapshots"][0] < before["snapshots"][0] / 2 < after["delta"][0]
    for name in graphs:
        assert turn(name, notes=[10]) == {"notes": list(range(11)), "topic": {"set": "once"}, "count": 11}, name


def test_a_thread_that_only_looks_finished_stays(installation, tmp_path):
    store = copy_of(FIXTURES / "incidents/edit-drops-goto", tmp_path)
    assert "as each only looks finished" in installation.run("prune", store, "--thread", "claim-19").stdout
    assert "such as 30m" in installation.run("prune", store, "--older-than", "30", status=2).stderr
