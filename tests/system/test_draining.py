"""Real processes that are asked to stop."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.dashboard import Installation
from tests.support.faults import BLOCKED, around_a_subgraph
from tests.support.orders import Orders
from tests.support.servers import execute, listening, wait_for

pytestmark = pytest.mark.full


def test_a_worker_drains(team):
    team.worker("sandbox")
    leaving = team.worker("production")
    _, repair = team.proposed_repair()
    thread, resume, hang = team.charging()
    leaving.terminate()
    wait_for(lambda: "draining" in [worker["state"] for worker in team.health()["workers"]])
    team.approve("repairs", repair)
    hang.unlink()
    assert leaving.wait(60) == 0
    assert team.run_of("apply", repair) == ("queued", 0)
    assert len(team.health()["workers"]) == 1
    team.worker("production")
    assert team.operator.settled("resumes", resume)["state"] == "finished"
    assert team.orders.effects(thread) == ["charge 7"]


def test_a_drain_does_not_stop_inside_a_subgraph(team):
    team.worker("sandbox")
    leaving = team.worker("production")
    resume, hang = around_a_subgraph(team, "")
    leaving.terminate()
    wait_for(lambda: "draining" in [worker["state"] for worker in team.health()["workers"]])
    hang.unlink()
    assert leaving.wait(60) == 0
    team.worker("production")
    assert team.operator.settled("resumes", resume)["state"] == "finished"
    assert team.orders.effects("wrapped-1-before") == ["bill"]


def test_what_outlasts_the_drain_is_handed_back_and_is_no_crash(team):
    leaving, fork = team.worker("sandbox", "--drain-seconds", 1), team.hanging_fork()
    leaving.terminate()
    assert leaving.wait(60) == 0
    assert execute(team.database, "SELECT state, lapses FROM runs_run") == [("queued", 0)]
    team.gate.unlink()
    team.worker("sandbox")
    assert team.operator.settled("forks", fork)["state"] == "finished"


def test_the_dashboard_answers_what_it_has_accepted_before_it_stops(team):
    thread, port = team.orders.start("checkout", cents=0), team.dashboard.port
    with socket.create_connection(("127.0.0.1", port)) as idle, ThreadPoolExecutor(1) as pool:
        with psycopg.connect(team.database) as holder:
            holder.execute("LOCK TABLE runs_run")
            asking = pool.submit(team.operator.post, "forks", 201, source="default", thread_id=thread)
            wait_for(lambda: execute(team.database, BLOCKED))
            team.dashboard.process.terminate()
            wait_for(lambda: not listening(port))
            time.sleep(1)  # long enough for a dashboard that did not wait to be gone
        assert team.run_of("fork", asking.result()) == ("queued", 0)
        assert idle.recv(1) == b""
    assert team.dashboard.process.wait(60) == 0


def test_one_command_drains_its_worker_and_carries_on_when_started_again(tmp_path):
    orders = Orders(tmp_path)
    thread = orders.start("checkout", cents=0)
    with orders.graph(thread) as (graph, config):
        graph.update_state(config, {"cents": 7}, as_node="quote")
    installation = Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file())
    (hang := tmp_path / f"hang-{thread}").touch()
    with installation.serving("serve") as dashboard:
        resume = dashboard.api().create("resumes", thread_id=thread)
        dashboard.api("approver").post(f"resumes/{resume['id']}/approve", digest=resume["digest"])
        wait_for(lambda: orders.effects(thread))
        dashboard.process.terminate()
        time.sleep(2)
        hang.unlink()
        assert dashboard.process.wait(60) == 0
    assert orders.state(thread).next == ("ship",)
    with installation.serving("serve") as dashboard:
        assert dashboard.api().settled("resumes", resume)["state"] == "finished"
    assert orders.effects(thread) == ["charge 7"]
