"""What an earlier release stored opens whole, and its API replies keep their keys and values."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.dashboard import Api, Installation
from tests.support.installs import VERSION_1, command_at
from tests.support.orders import Orders
from tests.support.servers import free_port
from tests.support.stores import FIXTURES


@pytest.mark.full
@pytest.mark.parametrize("release", sorted(path.name for path in (FIXTURES / "releases").glob("*.*.*")))
def test_an_earlier_release_s_data_opens(release, tmp_path):
    fixture = FIXTURES / "releases" / release
    expected = json.loads((fixture / "expected.json").read_text())
    (tmp_path / "home").mkdir()
    shutil.copy(fixture / "store.sqlite", tmp_path / "orders.sqlite")
    shutil.copy(fixture / "ours.sqlite", tmp_path / "home/agentdebug.sqlite3")
    with closing(sqlite3.connect(tmp_path / "home/agentdebug.sqlite3")) as ours, ours:
        for table in ("forks_fork", "repairs_repair"):  # as if no time had passed
            ours.execute(f"UPDATE {table} SET expires_at = '2999-01-01 00:00:00'")
    Orders(tmp_path).config_file()

    installation = Installation(tmp_path, AGENTDEBUG_AUDIT_KEY="a fixture's key")
    with installation.serving("serve") as dashboard:
        api, session = Api(dashboard.url, expected["token"]), dashboard.session()
        for path, reply in expected["replies"].items():
            reply.pop("expires_at", None)
            assert {key: value for key, value in api.get(path).items() if key in reply} == reply, path
        assert api.get("repairs/1")["approved_by"] == ["approver"]
        thread = expected["replies"]["repairs/1"]["thread_id"]
        for page in ("repairs", "repairs/1", "repairs/2", "resumes/1", "audit", f"sources/default/report?id={thread}"):
            assert session.get(f"{dashboard.url}/{page}").status_code == 200, page
    installation.run("audit", "verify")


@pytest.fixture
def version_1(tmp_path):
    return command_at(VERSION_1, tmp_path)


@pytest.mark.full
def test_work_that_version_1_left_waiting_is_done(version_1, tmp_path):
    orders = Orders(tmp_path)
    thread, env = orders.start("checkout", cents=0), {"AGENTDEBUG_CONFIG": orders.config_file()}
    with Installation(tmp_path, version_1, **env).serving("serve") as dashboard:
        repair = (operator := dashboard.api()).create("repairs", thread_id=thread, set={"cents": 7}, reason="a typo")
    no_worker = f"redis://127.0.0.1:{free_port()}"
    with Installation(tmp_path, version_1, **env, AGENTDEBUG_BROKER_URL=no_worker).serving("serve") as dashboard:
        fork = dashboard.api().post("forks", 201, source="default", thread_id=thread, set={"cents": 7})
    assert (repair["state"], fork["state"]) == ("proposed", "queued")

    with (installation := Installation(tmp_path, **env)).serving("serve") as dashboard:
        operator, approver = Api(dashboard.url, operator.token), dashboard.api("approver")
        assert operator.get("account")["tokens"][0]["expires_at"]
        assert operator.settled("forks", fork)["state"] == "finished"
        assert approver.approve("repairs", repair)["state"] == "applied"
        assert approver.approve("resumes", operator.create("resumes", thread_id=thread))["state"] == "finished"
    assert orders.effects(thread) == ["charge 7"]
    installation.run("audit", "verify")
