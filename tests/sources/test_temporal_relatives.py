"""Tests what a reset, a replay and a fork make of children, of messages to other workflows, and of later runs."""

import base64
import io
import json
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import msgspec
import pytest

from agentdebug.access.accounts import shell_user
from checkpoints.forks.exports import archives, exported_tests
from checkpoints.forks.models import Fork
from checkpoints.history.storage.rows import StoredRows
from tests.support import temporal
from tests.support.dashboard import Installation
from tests.support.servers import wait_for
from tests.support.workshop import Workshop

pytestmark = pytest.mark.sources
FILE = "relatives.py"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    (project := (folder := tmp_path_factory.mktemp("relatives")) / "project").mkdir()
    shutil.copy2(temporal.SAMPLES / FILE, project)
    with temporal.empty_server() as server:
        command = [sys.executable, "-B", FILE, server.grpc]
        with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as worker:
            try:
                assert b"ready\n" in worker.stdout
                url = f"temporal://{server.grpc}"
                with Installation(folder).serving("serve", url, "--project", project, "--allow-writes") as dashboard:
                    yield SimpleNamespace(
                        server=server,
                        url=url,
                        dashboard=dashboard,
                        api=dashboard.indexed().api(),
                        paid=lambda order: (project / "payments.log").read_text().split().count(order),
                    )
            finally:
                worker.kill()


@pytest.fixture
def shop(world, db, tmp_path):
    made = Workshop(tmp_path, SimpleNamespace(effects=0))
    made.store, made.options = world.url, {}
    shutil.copy2(temporal.SAMPLES / FILE, made.folder)
    return made


def refusal(world, thread_id):
    return world.api.post("repairs", 409, source="default", thread_id=thread_id, at="1", reason="A test")["detail"]


def reset(world, thread_id, at="1"):
    repair = world.api.create("repairs", thread_id=thread_id, at=at, reason="A test")
    assert repair["state"] == "proposed", repair["message"]
    return repair, [(each["tool"], each["state"]) for each in repair["rehearsal"]["runs_again"]]


def test_a_childs_payment_in_doubt_blocks_the_parents_reset(world):
    assert "`pay` would run again, and it may have gone through" in refusal(world, "doubtful")
    assert world.paid("doubtful") == 1
    world.server.run("workflow", "reset", "-w", "doubtful", "--event-id", "10", "--reason", "unguarded")
    wait_for(lambda: world.paid("doubtful") == 2)


def test_the_approver_is_told_of_a_childs_payment_and_of_a_signal_to_another_workflow(world):
    repair, again = reset(world, "paid")
    assert again == [("child Payment", "started"), ("pay", "confirmed")]
    assert "`pay` has happened already" in repair["warnings"][0]
    page = world.dashboard.session().get(f"{world.dashboard.url}/repairs/{repair['id']}")
    assert (page.status_code, "child Payment" in page.text) == (200, True)
    assert reset(world, "paid", at="2")[1] == []
    repair, again = reset(world, "credited")
    assert again == [("signal credit to account", "confirmed")]
    assert "has happened already" in repair["warnings"][0]


def test_a_child_that_outlives_its_parent_blocks_a_reset(world):
    assert "`child Payment` is still running" in refusal(world, "abandoned")


def test_a_reset_stays_within_the_latest_run_and_can_follow_another(world):
    assert "belongs to an earlier run" in refusal(world, "continued")
    for count in (2, 3):
        repair, again = reset(world, "cheap", at="0")
        assert again == [("price", "confirmed")] * (count - 1)
        assert world.dashboard.api("approver").approve("repairs", repair)["state"] == "applied"
        wait_for(lambda: world.api.get("sources/default/thread", id="cheap")["status"] == "done")


def test_a_batch_cannot_send_signals(world):
    asked = {"source": "default", "action": "repair", "thread_ids": ["account"], "set": {"signals[0]": {"credit": 1}}}
    assert "cannot be edited" in world.api.post("batches", 409, **asked, reason="A test")["detail"]


def test_a_replay_sees_another_signal_and_another_error(shop):
    assert [found["verdict"] for found in shop.replay_all("broken", "credited")] == ["same", "same"]
    shop.change('raise ValueError("An old bug")', "undefined", FILE)
    shop.change('"credit", 100', '"credit", 10000', FILE)
    assert shop.replay("broken")["verdict"] == "cannot_resume"
    assert "`signal credit` is given another input" in shop.verdict("credited")


def test_a_replay_sees_another_input_for_the_next_run(world, shop, tmp_path):
    runs = json.loads(world.server.run("workflow", "list", "-o", "json").stdout)
    (first,) = (run["execution"]["runId"] for run in runs if run["status"].endswith("CONTINUED_AS_NEW"))
    shop.store = tmp_path / "continued.json"
    shop.store.write_text(world.server.run("workflow", "show", "-w", "continued", "-r", first, "-o", "json").stdout)
    assert shop.replay("continued")["verdict"] == "same"
    shop.change('continue_as_new("second")', 'continue_as_new("other")', FILE)
    assert "`continue as new` is given another input" in shop.verdict("continued")


def test_a_fork_asks_before_a_new_time_limit_passes_and_its_export_has_no_secret_of_the_memo(shop):
    fork = shop.fork(None, "credited", set={"results[0].price": 500})
    assert fork["state"] == "interrupted"
    fork = shop.answer(fork, "timer")
    assert fork["values"]["output"] == "nobody approved"
    found = Fork.find(fork["id"])
    archive = zipfile.ZipFile(io.BytesIO(archives.archive(found, **archives.suggested(found), by=shell_user())))
    case = exported_tests.read_case(archive.read(archive.namelist()[0]).decode(), "case")
    start = json.loads(msgspec.convert(case["copied"]["record"], StoredRows).checkpoints[0].data)
    memo = start["workflowExecutionStartedEventAttributes"]["memo"]["fields"]["password"]["data"]
    assert base64.b64decode(memo) == b'"[masked]"'
