import json
import subprocess
import sys

import pytest

from tests.support.dashboard import Installation
from tests.support.orders import Orders
from tests.support.stores import FIXTURES

WHOLE = [["Lisbon", 1]]  # one checkpoint, with the new value and with the sibling's result


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_kill_at_any_line_of_an_apply_and_two_racing_workers_leave_exactly_one_repair(backend, request, tmp_path):
    postgres = request.getfixturevalue("postgres") if backend == "postgres" else None
    orders = Orders(tmp_path, postgres and postgres.create())
    ours = {"AGENTDEBUG_DATABASE_URL": postgres.create()} if postgres else {}
    installation = Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(), **ours)
    installation.run("migrate")
    thread = orders.start("trip", city="Lisbn")

    command = [sys.executable, "-P", FIXTURES.parent / "support/crashing.py", thread]
    done = subprocess.run(command, env=installation.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kills = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(kills) > 50
    assert {json.dumps(after_kill) for after_kill, *_ in kills} == {"[]", json.dumps(WHOLE)}
    assert [rest for _, *rest in kills] == [[WHOLE, "applied", 1]] * len(kills)

    orders.invoke(thread, None)
    assert orders.effects(thread) == ["flight", "hotel"]
    installation.run("audit", "verify")
