"""A fleet that is large enough for several processes. They must find what one process finds."""

import os
import signal
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.dashboard import Installation
from tests.support.fleets import make_fleet
from tests.support.servers import execute, wait_for

THREADS = 2300
pytestmark = pytest.mark.skipif(os.cpu_count() == 1, reason="one core has no pool")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """An installation with one store under two names, of which `alone` is read by one process."""
    folder = tmp_path_factory.mktemp("fleet")
    url = make_fleet(folder / "fleet.sqlite", THREADS)
    (folder / "both.toml").write_text(
        f'[sources.shared]\nurl = "{url}"\n[sources.alone]\nurl = "{url}"\nmax_readers = 1'
    )
    return Installation(folder, AGENTDEBUG_CONFIG=str(folder / "both.toml")), url


def pool_of(process):
    found = subprocess.run(["pgrep", "-P", str(process.pid), "-f", "spawn_main"], capture_output=True, text=True)
    return [int(pid) for pid in found.stdout.split()]


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def indexed_threads(api):
    found, page = [], {"next": None}
    while not found or page["next"]:
        page = api.get("sources/default/threads", limit=200, after=page["next"])
        found += page["threads"]
    return found


def comparable(threads):
    return {t["thread_id"]: [t[key] for key in ("status", "findings", "tools", "usage", "request")] for t in threads}


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["doctor"], 1),
        pytest.param(["threads", "--tool", "lookup"], 0, marks=pytest.mark.full),
        pytest.param(["usage"], 0, marks=pytest.mark.full),
        pytest.param(["prune", "--older-than", "1d"], 0, marks=pytest.mark.full),
    ],
)
def test_a_command_gives_the_same_on_every_core_as_on_one(command, status, fleet):
    shared, alone = (fleet[0].json(command[0], name, *command[1:], status=status) for name in ("shared", "alone"))
    assert len(str(shared)) > 50_000
    assert shared == alone


def test_a_command_whose_reader_leaves_ends_quietly_and_one_whose_process_is_killed_says_so(fleet):
    def started():
        command = [fleet[0].command, "threads", "shared", "--details", "--json"]
        process = subprocess.Popen(command, env=fleet[0].env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        process.stdout.read(100)
        return process, pool_of(process)

    process, pool = started()
    process.stdout.close()
    assert [line for line in process.stderr if not line.startswith(b"Reading threads")] == []
    assert len(pool) > 1
    assert not any(map(is_running, pool))
    process, pool = started()
    os.kill(pool[0], signal.SIGKILL)
    assert (b"was killed" in process.communicate()[1], process.returncode) == (True, 2)


def test_serve_indexes_on_every_core_and_goes_on_after_it_was_killed(fleet, tmp_path):
    installation = Installation(tmp_path)
    with installation.serving("serve", fleet[1]) as dashboard:
        pool = wait_for(lambda: len(found := pool_of(dashboard.process)) > 1 and found, 60, "the pool")
        with closing(sqlite3.connect(tmp_path / "home/agentdebug.sqlite3")) as ours:
            in_hand = "SELECT 1 FROM threads_indexedthread WHERE examine_at < 0"
            wait_for(lambda: ours.execute(in_hand).fetchall(), 60, "a range")
        dashboard.process.kill()
        wait_for(lambda: not any(map(is_running, pool)), 10, "the pool to end")
    with installation.serving("serve", fleet[1]) as dashboard:
        found = indexed_threads(dashboard.indexed(120).api())
    assert comparable(found) == comparable(fleet[0].json("threads", "shared", "--details"))
    assert len(found) == THREADS


@pytest.mark.full
def test_workers_share_the_index_and_a_plan_and_a_killed_one_loses_only_its_range(postgres, redis, tmp_path):
    def held(table):
        return len(execute(ours, f"SELECT 1 FROM {table} AND due_at > now()")) > 1

    url, ours = make_fleet(postgres.create(), 3 * THREADS), postgres.create()
    (tmp_path / "team.toml").write_text(f'[sources.default]\nurl = "{url}"\nallow_writes = true')
    env = {"AGENTDEBUG_DATABASE_URL": ours, "AGENTDEBUG_BROKER_URL": redis}
    installation = Installation(tmp_path, AGENTDEBUG_CONFIG=str(tmp_path / "team.toml"), **env)
    installation.run("migrate")
    with ExitStack() as stack:
        dashboard = stack.enter_context(installation.serving("serve"))
        api, workers = dashboard.api(), [stack.enter_context(installation.worker("--queues", "index")) for _ in "abc"]
        wait_for(lambda: held("threads_range WHERE unlisted = 0"), 60, "two workers to examine")
        workers[0][0].kill()
        dashboard.indexed(240)
        assert comparable(indexed_threads(api)) == comparable(installation.json("threads", "default", "--details"))
        miscounted = "count <> (SELECT count(*) FROM threads_sighting WHERE group_id = g.id)"
        wait_for(lambda: not execute(ours, f"SELECT 1 FROM threads_group g WHERE {miscounted}"), 30, "the groups")

        prune = api.post("prunes", 201, source="default", older_than="1d", reason="old")
        wait_for(lambda: held("repairs_planpart WHERE NOT done"), 60, "two workers to plan")
        workers[1][0].kill()
        wait_for(lambda: api.get(f"prunes/{prune['id']}")["state"] == "proposed", 120, "the plan")
        expected = installation.json("prune", "default", "--older-than", "1d")
        assert api.get(f"prunes/{prune['id']}")["plan"] == expected["plan"]
        doomed = servers.execute(ours, "SELECT thread_id FROM repairs_doomed ORDER BY id")
        assert [row[0] for row in doomed] == [thread["thread_id"] for thread in expected["threads"]]
        assert not execute(ours, "SELECT 1 FROM repairs_planpart")
        assert not any("deadlock" in output() for _, output in workers)
