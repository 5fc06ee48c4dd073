"""The commands of docs/backup.md."""

import pytest

from tests.support.dashboard import Api, Installation
from tests.support.installs import run
from tests.support.orders import Orders
from tests.support.servers import program


@pytest.mark.full
def test_a_restored_dump_has_the_users_forks_and_an_audit_log_that_verifies(tmp_path, postgres):
    orders, dump = Orders(tmp_path), tmp_path / "agentdebug.dump"
    shared = {"AGENTDEBUG_CONFIG": orders.config_file(), "AGENTDEBUG_AUDIT_KEY": "kept apart from the dump"}
    old, new = (Installation(tmp_path / name, AGENTDEBUG_DATABASE_URL=postgres.create(), **shared) for name in "ab")
    old.run("migrate")
    token = old.run("user", "add", "ana", "--role", "viewer", "--token").stdout.split()[-1]
    fork = old.json("fork", "default", orders.start("checkout", cents=0), "--set", "cents=5")
    head = old.json("audit", "verify")["head"]

    run(program("pg_dump", "postgresql"), "--format", "custom", "--file", dump, old.env["AGENTDEBUG_DATABASE_URL"])
    run(program("pg_restore", "postgresql"), "--no-owner", "--dbname", new.env["AGENTDEBUG_DATABASE_URL"], dump)
    new.run("migrate")
    new.run("audit", "verify", "--anchor", head)
    new.run("audit", "verify", status=1, AGENTDEBUG_AUDIT_KEY="lost")
    with new.serving("serve") as served:
        assert Api(served.url, token).get("sources/sandbox/state", id=fork["fork_id"])["value"]["shipped"] is True
