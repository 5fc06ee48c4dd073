"""PostgreSQL, Redis and separate workers that are killed at the worst moment."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.dashboard import Installation
from tests.support.orders import Orders
from tests.support.servers import execute, wait_for


@pytest.fixture
def orders(tmp_path, postgres):
    return Orders(tmp_path, postgres.create())


@pytest.fixture
def dashboard(tmp_path, orders, postgres, redis):
    env = {"AGENTDEBUG_DATABASE_URL": postgres.create(), "AGENTDEBUG_BROKER_URL": redis}
    installation = Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(), **env)
    assert "agentdebug migrate" in installation.run("worker", status=2).stderr
    installation.run("migrate")
    with installation.serving("serve") as dashboard:
        yield dashboard


def test_a_killed_worker_loses_no_work_and_repeats_no_effect(orders, dashboard):
    operator, approver, worker = dashboard.api("operator"), dashboard.api("approver"), dashboard.installation.worker
    thread = orders.start("checkout", cents=0)
    repair = operator.post("repairs", 201, source="default", thread_id=thread, set={"cents": 7}, reason="typo")
    with worker("--queues", "sandbox") as (process, _):
        fork = operator.post("forks", 201, source="default", thread_id=thread, set={"cents": 7})
        wait_for(lambda: operator.get(f"forks/{fork['id']}")["state"] == "running")
        process.kill()

    with worker() as (process, _):
        assert operator.settled("forks", fork)["state"] == "finished"
        assert approver.approve("repairs", operator.settled("repairs", repair))["state"] == "applied"
        resume = operator.create("resumes", thread_id=thread)
        (orders.folder / f"hang-{thread}").touch()
        approver.post(f"resumes/{resume['id']}/approve", digest=resume["digest"])
        wait_for(lambda: orders.effects(thread))
        process.kill()

    with worker():
        held = operator.settled("resumes", resume)
        (orders.folder / f"hang-{thread}").unlink()
        assert held["state"] == "held"
        assert "not started again by itself" in held["message"]
        wait_for(lambda: operator.get("sources/default/threads", q=thread, status="pending")["threads"])
    assert orders.effects(thread) == ["charge 7"]
    dashboard.installation.run("audit", "verify")


@pytest.mark.full
def test_celery_shows_a_fork_as_an_active_task_and_beat_keeps_house(team):
    team.worker("index,sandbox")
    fork = team.hanging_fork()
    celery = [Path(sys.executable).with_name("celery"), "-A", "agentdebug", "inspect", "active", "--json", "-t", "5"]
    done = subprocess.run(
        celery, env=team.installation.env, cwd=team.folder, capture_output=True, text=True, check=True
    )
    (tasks,) = json.loads(done.stdout).values()
    ((run_id,),) = execute(team.database, "SELECT id FROM runs_run WHERE subject = %s", [fork["id"]])
    assert ("agentdebug.run", [run_id]) in [(task["name"], task["args"]) for task in tasks]
    team.gate.unlink()
    team.proposed_repair()
    execute(team.database, "UPDATE repairs_repair SET expires_at = now()")
    wait_for(lambda: execute(team.database, "SELECT state FROM repairs_repair") == [("expired",)])
