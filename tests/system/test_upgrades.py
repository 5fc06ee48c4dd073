"""What an earlier release stored opens whole, and its API replies keep their keys and values."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.dashboard import Api, Installation
from tests.support.orders import Orders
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
