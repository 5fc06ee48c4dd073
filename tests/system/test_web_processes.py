"""`serve --processes`, with real processes that are killed, frozen and asked to stop."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
import psycopg
import pytest
import requests

from agentdebug.cli.web.one_process import THREADS
from tests.support.dashboard import Api, Installation
from tests.support.faults import BLOCKED
from tests.support.orders import Orders
from tests.support.servers import execute, listening, wait_for


def living(but="Z"):
    """The parent of each process that has a thread in another state than these: Z is ended, T is frozen."""
    parents = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError):
                    state, parent = Path(f"/proc/{pid}/task/{thread}/stat").read_text().rpartition(")")[2].split()[:2]
                    parents |= {} if state in but else {int(pid): int(parent)}
    return parents


def children(dashboard):
    return {pid for pid, parent in living().items() if parent == dashboard.process.pid}


def both_children(dashboard):
    return wait_for(lambda: len(found := children(dashboard)) == 2 and found)


def healthy(dashboard):
    return requests.get(f"{dashboard.url}/healthz", timeout=30).ok


@contextmanager
def frozen(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        wait_for(lambda: not pids & living(but="ZT").keys())
        yield
    finally:
        for pid in pids & living().keys():
            os.kill(pid, signal.SIGCONT)


def answers_alone(pid, dashboard):
    with frozen(children(dashboard) - {pid}):
        return all(healthy(dashboard) for _ in range(5))


def test_several_processes_need_a_broker(tmp_path):
    (orders := Orders(tmp_path)).start("checkout", cents=0)
    refused = Installation(tmp_path).run("serve", orders.url, "--port", 0, "--processes", 2, status=2)
    assert "needs AGENTDEBUG_BROKER_URL" in refused.stderr


@pytest.mark.full
def test_each_process_answers_a_dead_one_is_replaced_and_none_outlives_the_command(tmp_path, postgres, redis):
    thread = (orders := Orders(tmp_path)).start("checkout", cents=0)
    installation = Installation(tmp_path, AGENTDEBUG_DATABASE_URL=postgres.create(), AGENTDEBUG_BROKER_URL=redis)
    installation.run("migrate")
    with installation.serving("serve", orders.url, "--processes", 2) as dashboard:
        reply = dashboard.api().request("GET", "sources/default/history", params={"id": thread})
        assert reply.json()["steps"]
        assert reply.headers["Connection"] == "close"
        in_chunks = iter([b'{"name": "chunked", ', b'"role": "viewer"}'])
        assert dashboard.api("admin").request("POST", "users", data=in_chunks).json()["name"] == "chunked"
        doomed, spared = both_children(dashboard)
        assert answers_alone(doomed, dashboard)
        os.kill(doomed, signal.SIGKILL)
        assert healthy(dashboard)
        (replacement,) = wait_for(lambda: children(dashboard) - {doomed, spared})
        assert answers_alone(replacement, dashboard)
        assert f"(pid:{doomed}) was sent SIGKILL" in dashboard.output()
        dashboard.process.kill()
        wait_for(lambda: not living().keys() & {spared, replacement})
        assert not listening(dashboard.port)


@pytest.mark.full
def test_replacements_keep_the_config_that_the_command_started_with(team):
    dashboard, file = team.web("--processes", 2), team.folder / "agentdebug.toml"
    first, sound = both_children(dashboard), file.read_text()
    file.write_text("[broken")
    for pid in first:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: len(children(dashboard) - first) == 2)
    assert all(answers_alone(pid, dashboard) for pid in children(dashboard))
    assert [source["name"] for source in Api(dashboard.url, team.operator.token).get("sources")] == ["default"]
    file.write_text(sound)


@pytest.mark.full
def test_the_processes_share_no_connection_to_a_database(tmp_path, postgres, redis):
    thread = (orders := Orders(tmp_path, postgres.create())).start("checkout", cents=0)
    installation = Installation(tmp_path, AGENTDEBUG_DATABASE_URL=postgres.create(), AGENTDEBUG_BROKER_URL=redis)
    installation.run("migrate")
    refused = installation.run("serve", postgres.url("absent"), "--port", 0, "--processes", 2, status=2)
    assert "does not exist" in refused.stderr
    with installation.serving("serve", orders.url, "--processes", 2) as dashboard:
        processes = [dashboard.process.pid, *both_children(dashboard)]
        assert dashboard.api().get("sources/default/history", id=thread)["steps"]
        found = [each for pid in processes for each in psutil.Process(pid).net_connections() if each.raddr]
        ends = [each.laddr for each in found if each.raddr.port == postgres.port]
        assert len(ends) == len(set(ends)) > 0


@pytest.mark.full
def test_replacements_answer_while_the_database_is_down(team):
    dashboard = team.web("--processes", 2)
    team.ours.stop()
    for pid in both_children(dashboard):
        os.kill(pid, signal.SIGKILL)
    assert requests.get(f"{dashboard.url}/healthz", timeout=30).status_code == 503
    team.ours.start()
    wait_for(lambda: healthy(dashboard))


@pytest.mark.full
def test_a_process_with_no_free_thread_takes_no_request_and_none_that_was_sent_is_lost_at_the_stop(team):
    dashboard, token = team.web("--processes", 2), team.operator.token
    _, other = both_children(dashboard)

    def send():
        connection = HTTPConnection("127.0.0.1", dashboard.port, timeout=60)
        connection.request("GET", "/api/v1/forks", headers={"Authorization": f"Bearer {token}"})
        return connection

    with psycopg.connect(team.database) as holder:
        holder.execute("LOCK TABLE forks_fork")
        with frozen({other}):
            sent = [send() for _ in range(THREADS)]
            wait_for(lambda: len(execute(team.database, BLOCKED)) == THREADS)
        assert all(healthy(dashboard) for _ in range(20))
        sent += [send() for _ in range(3 * THREADS)]
        wait_for(lambda: len(execute(team.database, BLOCKED)) == 2 * THREADS)  # the rest wait on the port
        dashboard.process.terminate()
        wait_for(lambda: not listening(dashboard.port))
    assert [connection.getresponse().status for connection in sent] == [200] * len(sent)
    assert dashboard.process.wait(60) == 0


@pytest.mark.full
def test_a_frozen_process_ends_with_the_command(team):
    dashboard = team.web("--processes", 2, "--drain-seconds", 1)
    with frozen(serving := both_children(dashboard)):
        dashboard.process.terminate()
        assert dashboard.process.wait(60) == 0
        wait_for(lambda: not living().keys() & serving)


@pytest.mark.full
@pytest.mark.parametrize(
    ("signalled", "number"),
    [("the command", signal.SIGTERM), ("every process", signal.SIGTERM), ("every process", signal.SIGINT)],
)
def test_requests_that_wait_hold_up_no_other_and_are_answered_before_it_stops(signalled, number, team):
    dashboard, threads = team.web("--processes", 2), [team.orders.start("checkout", cents=0) for _ in range(5)]
    serving = both_children(dashboard)

    def fork(thread):
        return Api(dashboard.url, team.operator.token).post("forks", 201, source="default", thread_id=thread)

    with ThreadPoolExecutor(len(threads)) as pool:
        with psycopg.connect(team.database) as holder:
            holder.execute("LOCK TABLE runs_run")
            forks = pool.map(fork, threads)
            wait_for(lambda: len(execute(team.database, BLOCKED)) == len(threads))
            assert healthy(dashboard)
            for pid in [dashboard.process.pid, *(serving if signalled == "every process" else [])]:
                os.kill(pid, number)
            wait_for(lambda: not listening(dashboard.port))
        assert [team.run_of("fork", fork) for fork in forks] == [("queued", 0)] * len(threads)
    assert dashboard.process.wait(60) == 0
    assert not living().keys() & serving
