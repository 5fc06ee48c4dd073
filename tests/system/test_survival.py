"""Real processes, killed, frozen and starved. The benchmark measures how soon the work goes on."""

import signal
import time
from contextlib import ExitStack

import psutil
import psycopg
import pytest
import redis
import requests
from celery import Celery

from checkpoints.history.queries.fingerprints import fingerprint
from tests.support import webhooks
from tests.support.dashboard import Api, Installation
from tests.support.faults import Deployment, around_a_subgraph, filled, repairs_in, small_disk
from tests.support.orders import Orders
from tests.support.servers import execute, wait_for
from tests.support.stores import store_at

pytestmark = pytest.mark.full


def troubles(api):
    return " ".join(run["error"] for run in api.get("health")["troubled_runs"])


def test_only_production_needs_the_secrets(team):
    others = [team.dashboard.process, team.worker("index"), team.worker("sandbox")]
    for process in others:
        assert not team.secrets.keys() & psutil.Process(process.pid).environ().keys()
    unknown = team.orders.start("payroll", cents=13)
    thread, repair = team.proposed_repair()
    assert team.operator.create("forks", thread_id=thread, set={"cents": 7})["state"] == "finished"
    wait_for(
        lambda: (found := team.health()["sources"][0])["unknown_operations"]["count"] and found["storage"]["bytes"]
    )
    team.dashboard.session().get(f"{team.dashboard.url}/sources/default/thread?id={unknown}").raise_for_status()
    team.approve("repairs", repair)
    time.sleep(2)
    assert team.run_of("apply", repair) == ("queued", 0)

    team.worker("production")
    assert team.operator.settled("repairs", repair)["state"] == "applied"
    assert team.approver.approve("resumes", team.operator.create("resumes", thread_id=thread))["state"] == "finished"
    assert team.orders.effects(thread) == ["charge 7"]
    assert [queue["workers"] for queue in team.health()["queues"]] == [1, 1, 1]


def test_a_fork_yields_the_processor_and_a_resume_does_not(team):
    def niceness_under(worker):
        parent = psutil.Process(worker.pid)
        return {process.nice() - parent.nice() for process in parent.children(True)}

    sandbox, production = team.worker("sandbox"), team.worker("production")
    _, _, hang = team.charging()
    team.hanging_fork()
    wait_for(lambda: max(niceness_under(sandbox)) > 0)
    assert niceness_under(production) == {0}
    assert psutil.Process().nice() == psutil.Process(production.pid).nice() < psutil.Process(sandbox.pid).nice()
    hang.unlink()


def test_a_dead_workers_fork_does_not_wait_for_a_free_place(team):
    doomed = team.worker("sandbox", "--concurrency", 1)
    first = team.hanging_fork()
    team.worker("sandbox", "--concurrency", 1)
    second, third = (
        team.hanging_fork(),
        team.operator.post("forks", 201, source="default", thread_id=first["thread_id"]),
    )
    runners = psutil.Process(doomed.pid).children(recursive=True)
    doomed.kill()
    wait_for(lambda: team.run_of("fork", first) == ("running", 2))
    assert team.run_of("fork", third) == ("queued", 0)
    assert [runner for runner in runners if runner.is_running() and runner.status() != "zombie"] == []
    team.gate.unlink()
    assert [team.operator.settled("forks", fork)["state"] for fork in (first, second)] == ["finished"] * 2
    wait_for(lambda: sorted(worker["state"] for worker in team.health()["workers"]) == ["lost", "serving"])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_resume_that_is_not_provably_safe_is_held(fault, team):
    team.worker("sandbox")
    doomed = team.worker("production")
    thread, resume, hang = team.charging()
    team.worker("production")
    doomed.send_signal(fault)
    try:
        assert team.operator.settled("resumes", resume)["state"] == "held"
        hang.unlink()
    finally:
        doomed.send_signal(signal.SIGCONT)
    time.sleep(2)  # a frozen worker wakes, with a result that it may no longer store
    assert team.state("resumes", resume) == "held"
    assert team.orders.state(thread).next == ("charge",)
    assert team.orders.effects(thread) == ["charge 7"]

    team.orders.invoke(thread, None)  # what going on blindly does
    assert team.orders.effects(thread) == ["charge 7"] * 2


def test_a_confirmed_operation_does_not_vouch_for_the_rest_of_its_node(team):
    team.worker("sandbox")
    doomed = team.worker("production")
    thread, resume, linger = team.lingering()
    team.worker("production")
    doomed.kill()
    wait_for(lambda: team.run_of("resume", resume)[1] == 2)
    linger.unlink()
    assert team.operator.settled("resumes", resume)["state"] == "held"
    assert len(team.orders.effects(thread)) == 1


def test_only_a_worker_of_its_own_queue_gives_a_run_up(team):
    team.worker("index,sandbox")
    doomed = team.worker("production")
    thread, resume, _ = team.charging()
    execute(team.database, "UPDATE runs_run SET lapses = 4 WHERE kind = 'resume'")
    doomed.kill()
    wait_for(lambda: team.run_of("resume", resume) == ("queued", 1))
    time.sleep(2)
    assert team.run_of("resume", resume) == ("queued", 1)
    team.worker("production")
    held = team.operator.settled("resumes", resume)
    assert (held["state"], team.orders.effects(thread)) == ("held", ["charge 7"])
    assert "died 4 times" in held["message"]


def test_a_run_that_keeps_crashing_stops_and_says_so(team):
    worker, fork = team.worker("sandbox"), team.hanging_fork()
    for claims in range(1, 5):
        wait_for(lambda claims=claims: team.run_of("fork", fork) == ("running", claims))
        worker.kill()
        worker = team.worker("sandbox")
    assert team.operator.settled("forks", fork)["message"] == "Its worker died 4 times, so it was stopped."
    assert "died 4 times" in troubles(team.operator)
    team.gate.unlink()
    assert team.operator.create("forks", thread_id=fork["thread_id"], set={"cents": 7})["state"] == "finished"


def test_web_and_index_processes_stand_in_for_each_other(team):
    other = Api(team.web().url, team.operator.token)
    doomed = team.worker("index")
    team.dashboard.indexed()
    thread = team.orders.start("checkout", cents=0)
    fork = team.operator.post("forks", 201, source="default", thread_id=thread, set={"cents": 7})
    team.dashboard.process.kill()
    doomed.kill()
    team.worker("index,sandbox")
    assert other.settled("forks", fork)["state"] == "finished"
    later = team.orders.start("checkout", cents=0)
    wait_for(lambda: other.get("sources/default/threads", q=later)["threads"])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_work_goes_on_without_redis(fault, team):
    team.worker("index,sandbox")
    thread, resume = team.proposed_resume()
    team.approve("resumes", resume)  # its message is lost with Redis
    team.redis.send_signal(fault)
    try:
        team.worker("production")
        assert team.operator.settled("resumes", resume)["state"] == "finished"
        assert team.approver.approve("repairs", team.proposed_repair()[1])["state"] == "applied"
        wait_for(lambda: not any(worker["broker_up"] for worker in team.health()["workers"]))
    finally:
        team.redis.kill()
        team.redis.wait()
    team.start_redis()
    wait_for(lambda: all(worker["broker_up"] for worker in team.health()["workers"]))
    assert team.orders.effects(thread) == ["charge 7"]


def consumes(team):
    """Whether a worker takes a message for its queue. Otherwise they pile up in Redis."""
    with Celery(broker=team.broker, set_as_current=False) as app, redis.Redis.from_url(team.broker) as client:
        app.send_task("agentdebug.sweep", queue="sandbox")
        return wait_for(lambda: not client.llen("sandbox"), 30, "a worker to take the message")


def test_redis_dies_while_a_worker_holds_a_message(team):
    team.worker("sandbox")
    with Celery(broker=team.broker, set_as_current=False) as app:
        app.send_task("agentdebug.sweep", queue="sandbox", countdown=3600)  # it is not acknowledged until then
    assert consumes(team)
    team.redis.kill()
    team.redis.wait()
    team.start_redis()
    assert consumes(team)


def test_a_message_that_crashes_celery(team):
    started = team.installation.started("worker", ready="is ready", may_crash=True, **team.secrets)
    with started as (_, output), redis.Redis.from_url(team.broker) as client:
        thread, resume, hang = team.charging()
        for crashes in (1, 2):
            client.lpush("sandbox", "another program's item")
            wait_for(lambda crashes=crashes: output().count("Unrecoverable error") == crashes)
            failed = team.orders.start("checkout", cents=0)
            assert team.operator.create("forks", thread_id=failed, set={"cents": 7})["state"] == "finished"
            assert consumes(team)
        hang.unlink()
        assert team.operator.settled("resumes", resume)["state"] == "finished"
    assert team.orders.effects(thread) == ["charge 7"]


def test_our_database_restarts(team):
    team.worker("index,sandbox")
    team.worker("production", "--concurrency", 1)
    session = team.dashboard.session()
    repaired, repair = team.proposed_repair()
    thread, resume, hang = team.charging()
    team.approve("repairs", repair)  # it waits behind the resume
    fork = team.hanging_fork()
    for _ in range(5):  # more often than a run may crash
        claims = team.run_of("fork", fork)[1]
        team.ours.stop()
        try:
            assert "own database" in team.operator.get("health", 503)["detail"]
            assert "own database" in session.get(team.dashboard.url).text
            assert requests.get(f"{team.dashboard.url}/healthz").status_code == 503
            time.sleep(4)
        finally:
            team.ours.start()
        wait_for(lambda claims=claims: team.run_of("fork", fork) == ("running", claims + 1))
    hang.unlink()
    team.gate.unlink()
    assert team.operator.settled("forks", fork)["state"] == "finished"
    assert team.operator.settled("repairs", repair)["state"] == "applied"
    assert team.operator.settled("resumes", resume)["state"] == "held"
    assert (team.orders.effects(thread), repairs_in(team.orders, repaired)) == (["charge 7"], 1)


def test_the_source_restarts(team):
    team.worker("index,sandbox")
    (repaired, repair), (thread, resume) = team.proposed_repair(), team.proposed_resume()
    team.approve("repairs", repair)
    team.approve("resumes", resume)
    team.source.stop()
    try:
        team.worker("production")
        wait_for(lambda: min(team.run_of("apply", repair)[1], team.run_of("resume", resume)[1]) > 4)
        assert "cannot be" in troubles(team.operator)
        assert team.health()["sources"][0]["errors"]["source_reads"]
    finally:
        team.source.start()
    assert team.operator.settled("repairs", repair)["state"] == "applied"
    assert team.operator.settled("resumes", resume)["state"] == "finished"
    assert (team.orders.effects(thread), repairs_in(team.orders, repaired)) == (["charge 7"], 1)


def test_a_result_outlasts_a_restart_of_the_source(team):
    team.worker("sandbox,production")
    thread, resume, hang = team.charging()
    team.source.stop()
    hang.unlink()
    time.sleep(2)
    team.source.start()
    assert team.operator.settled("resumes", resume)["state"] == "finished"
    assert (team.orders.effects(thread), team.orders.state(thread).next) == (["charge 7"], ())


def test_a_workers_disk_is_full(team):
    with small_disk(8) as disk:
        team.worker("sandbox")
        team.worker("production", TMPDIR=str(disk))
        assert team.approver.approve("resumes", team.proposed_resume()[1])["state"] == "finished"
        thread, resume = team.proposed_resume()
        with filled(disk):
            team.approve("resumes", resume)
            wait_for(lambda: "disk is full" in troubles(team.operator))
            assert team.orders.effects(thread) == []
        assert team.operator.settled("resumes", resume)["state"] == "finished"
    assert team.orders.effects(thread) == ["charge 7"]


def test_the_sources_disk_is_full(tmp_path):
    with small_disk(8) as disk:
        orders = Orders(tmp_path, disk / "orders.sqlite")
        thread = orders.start("checkout", cents=0)
        with Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file()).serving("serve") as dashboard:
            operator, approver = map(dashboard.api, ("operator", "approver"))
            repair = operator.create("repairs", thread_id=thread, set={"cents": 7}, reason="typo")
            with orders.graph(thread) as (graph, config), filled(disk):  # the agent has the store open
                approver.post(f"repairs/{repair['id']}/approve", digest=repair["digest"])
                wait_for(lambda: "full" in troubles(operator))
                assert graph.get_state(config).values["cents"] == 0
            assert operator.settled("repairs", repair)["state"] == "applied"
        assert repairs_in(orders, thread) == 1


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_the_disk_of_our_database_is_full(backend, tmp_path, request):
    orders = Orders(tmp_path)
    thread = orders.start("checkout", cents=0)
    with small_disk(48) as disk, ExitStack() as stack:
        env = {"AGENTDEBUG_HOME": str(disk)}
        if backend == "postgres":
            server = request.getfixturevalue("postgres")
            execute(server.url(), f"CREATE TABLESPACE small LOCATION '{disk}'")
            execute(server.url(), "CREATE DATABASE cramped TABLESPACE small")
            stack.callback(execute, server.url(), "DROP TABLESPACE small")
            stack.callback(execute, server.url(), "DROP DATABASE cramped WITH (FORCE)")
            env = {"AGENTDEBUG_DATABASE_URL": server.url("cramped")}
        installation = Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(), **env)
        installation.run("migrate")
        operator, accepted = stack.enter_context(installation.serving("serve")).api(), []
        with filled(disk):
            asked = {"source": "default", "thread_id": thread, "set": {"cents": 7}}
            while (answer := operator.request("POST", "forks", json=asked)).status_code == 201:
                accepted.append(answer.json())
            assert answer.status_code == 503
            assert "is full" in answer.json()["detail"]
            time.sleep(2)
        accepted.append(operator.post("forks", 201, **asked))
        assert {operator.settled("forks", fork)["state"] for fork in accepted} == {"finished"}
        assert len(operator.get("forks", limit=1000)) == len(accepted)
        installation.run("audit", "verify")


@pytest.mark.parametrize("marked_as_paused", [False, True])
def test_a_node_that_is_killed_after_its_subgraph_is_held(marked_as_paused, team):
    team.worker("sandbox")
    doomed = team.worker("production")
    resume, hang = around_a_subgraph(team, "-after")
    doomed.kill()
    if marked_as_paused:  # the drain of version 0.1 could stop there
        with store_at(team.orders.url).read() as reader:
            execute(team.database, "UPDATE repairs_resume SET paused_at = %s", [fingerprint(reader, "wrapped-1")])
    team.worker("production")
    hang.unlink()
    assert team.operator.settled("resumes", resume)["state"] == "held"
    assert team.orders.effects("wrapped-1-after") == ["mail"]
    team.orders.invoke("wrapped-1", None)  # what going on blindly does
    assert team.orders.effects("wrapped-1-after") == ["mail"] * 2


def test_our_database_only_reads_for_a_moment(team):
    def set_read_only(value):
        with psycopg.connect(team.database, autocommit=True) as server:
            server.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            server.execute("SELECT pg_reload_conf()")

    team.worker("sandbox")
    thread = team.orders.start("checkout", cents=0)
    asked = {"source": "default", "thread_id": thread, "set": {"cents": 7}}
    fork = team.hanging_fork()
    set_read_only("on")
    wait_for(lambda: team.operator.request("POST", "forks", json=asked).status_code == 503)
    time.sleep(1)  # two heartbeats
    set_read_only("off")
    team.gate.unlink()
    assert team.operator.settled("forks", fork)["state"] == "finished"


def test_an_alert_outlives_its_sender(tmp_path):
    with webhooks.webhook() as receiver, Deployment(tmp_path, receiver.table()) as team:
        receiver.answering.clear()
        doomed = team.worker("index")
        team.orders.start("checkout", cents=0)
        wait_for(lambda: receiver.attempts)
        doomed.kill()
        doomed.wait()
        receiver.answering.set()
        for _ in range(2):
            team.worker("index,sandbox")
        wait_for(lambda: receiver.taken)
        _, repair = team.proposed_repair()
        wait_for(lambda: receiver.of("awaiting_review"))
        time.sleep(4)
        group, review = receiver.taken
        assert receiver.attempts == [group["id"], group["id"], review["id"]]
        assert review["url"] == f"{team.dashboard.url}/repairs/{repair['id']}"
