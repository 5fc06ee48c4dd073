"""Before a deploy: the fleet under changed code, and a fork exported as a test."""

import base64
import io
import json
import re
import shutil
import subprocess
import sys
import zipfile
from datetime import timedelta

import pytest
from django.utils import timezone
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from agentdebug.access.accounts import shell_user
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.models import Fork, Origin
from tests.support.dashboard import COMMAND, Installation
from tests.support.orders import PROJECT, Orders


@pytest.fixture
def orders(tmp_path):
    return Orders(tmp_path)


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(PROJECT, tmp_path / "project")


def change(project, old, new):
    code = (project / "orders.py").read_text()
    assert old in code
    (project / "orders.py").write_text(code.replace(old, new))


def test_replay_says_which_threads_a_change_breaks(orders, project, installation):
    threads = {
        "paid": orders.start("checkout", cents=5, guarded=True),
        "failed": orders.start("checkout", cents=0),
        "asking": orders.start("closure"),
        "basket": orders.start("basket", lines=["lamp"]),
        "inside": orders.start("nested"),
        "signed": orders.start("notes", notes=["opened"]),
        "edited": orders.start("trip", city="Lisbn"),
    }
    orders.invoke(threads["signed"], Command(resume="Ana"))
    with orders.graph(threads["edited"]) as (graph, config):
        graph.update_state(config, {"city": "Lisbon"})
    orders.invoke(threads["edited"], None)
    effects = (orders.folder / "effects").read_text()
    installation.env["AGENTDEBUG_CONFIG"] = orders.config_file(project=str(project))

    def verdicts(status):
        results = {result["thread_id"]: result for result in installation.json("replay", "default", status=status)}
        return {name: (results[thread]["verdict"], results[thread]["detail"]) for name, thread in threads.items()}

    assert {verdict for verdict, _ in verdicts(0).values()} == {"same"}
    change(project, 'Decimal("1.10")', 'Decimal("1.20")')
    change(
        project, 'add_node(ask_twice).add_edge(START, "ask_twice")', "add_node('ask', ask_twice).add_edge(START, 'ask')"
    )
    change(project, '("review",', '("check",')
    change(project, "Bill these?", "Really?")
    after = verdicts(1)
    assert after["paid"] == after["failed"] == ("diverged", "Step 1: `quote` left another value in `price.amount`.")
    assert (after["asking"][0], after["inside"][0]) == ("cannot_resume", "cannot_resume")
    assert "`fulfil > review`" in after["inside"][1]
    assert after["basket"] == ("diverged", "Step 1: `bill` no longer asks the question that the thread waits on.")
    assert (after["signed"][0], after["edited"][0]) == ("same", "same")
    assert (orders.folder / "effects").read_text() == effects


def test_a_replay_is_spread_over_runs_that_each_import_the_project_once(orders, project, installation):
    for _ in range(30):
        orders.start("closure")
    # From its second thread on, a process asks another question.
    change(
        project,
        '    interrupt("Export the data first?")',
        '    SEEN.add(state["order"])\n    interrupt("Export the data first?" * (len(SEEN) == 1))',
    )
    change(project, "def ask_twice(", "SEEN = set()\ndef ask_twice(")
    installation.env["AGENTDEBUG_CONFIG"] = orders.config_file(project=str(project))
    with installation.serving("serve") as dashboard:
        replay = dashboard.indexed().api().create("replays", status="interrupted")
        assert (replay["state"], replay["verdicts"]["same"], replay["verdicts"]["diverged"]) == ("finished", 2, 28)
        assert "no longer asks" in dashboard.session().get(f"{dashboard.url}/replays/{replay['id']}").text


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
@pytest.mark.full
def test_an_exported_test_fails_on_the_bug_and_passes_on_the_fix(backend, request, project, tmp_path, installation):
    orders = Orders(tmp_path, request.getfixturevalue("postgres").create() if backend == "postgres" else None)
    customer = {"name": "Ana", "password": "hunter2-secret", "note": "key sk-0123456789abcdef"}
    thread = orders.start("checkout", cents=0, customer=customer)
    installation.env["AGENTDEBUG_CONFIG"] = orders.config_file(project=str(project))
    with installation.serving("serve") as dashboard:
        api = dashboard.api()
        start = orders.history(thread)[-1].config["configurable"]["checkpoint_id"]
        fork = api.create("forks", thread_id=thread, at=start)
        assert fork["state"] == "failed"
        exported = api.request("POST", f"forks/{fork['id']}/export", json={"values": {"shipped": True}})
    zipfile.ZipFile(io.BytesIO(exported.content)).extractall(project / "tests")
    (case,) = (project / "tests").glob("*.json")
    stored = [base64.b64decode(data) for data in re.findall(r'"data": "(.*?)"', case.read_text())]
    contents = b"".join([case.read_bytes(), *stored])
    assert (b"Ana" in contents, b"hunter2" in contents, b"sk-0123" in contents) == (True, False, False)

    def run_it():
        env = {
            **Installation(tmp_path / "ci").env,
            "AGENTDEBUG": str(COMMAND),
            "AGENTDEBUG_OPTIONS": "--allow-weak-sandbox",
        }
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "tests"], cwd=project, env=env, capture_output=True, text=True
        )

    assert "ValueError: nothing to charge" in (failing := run_it()).stdout
    change(project, 'state["cents"] <= 0', 'state["cents"] < 0')
    assert (failing.returncode, run_it().returncode) == (1, 0)
    change(project, '{"shipped": True})])', '{"shipped": False})])')
    options = ["--project", project, "--allow-weak-sandbox"]
    assert installation.run("test", case, *options, status=1).stdout == "shipped is false, not true.\n"
    case.write_text(json.dumps({**json.loads(case.read_text()), "format": 99}))
    assert "newer agentdebug" in installation.run("test", case, *options, status=2).stderr


def test_forks_expire(site, orders):
    thread = orders.start("closure")
    site.serve(orders.url, project=str(PROJECT))
    old, new = (forks.create("default", thread, forks.Experiment(), by=shell_user())[0] for _ in range(2))
    Fork.objects.filter(pk=old.pk).update(expires_at=timezone.now() - timedelta(seconds=1))
    forks.delete_expired()
    assert [origin.fork_id for origin in Origin.objects.all()] == [new.pk]


def test_what_comes_of_an_encrypted_thread_stays_encrypted(orders, installation, tmp_path):
    key = "k" * 32
    serde = EncryptedSerializer.from_pycryptodome_aes(key=key.encode())
    with orders.graph("basket-1") as (graph, config):
        graph.checkpointer.serde = serde
        graph.invoke({"order": "op-" + "a" * 32, "lines": ["zanzibar"]}, config)
    env = {"AGENTDEBUG_CONFIG": orders.config_file(), "LANGGRAPH_AES_KEY": key}
    fork = installation.json("fork", "default", "basket-1", **env)
    assert (fork["asks"][0]["request"]["lines"], fork["same_as_source"]) == (["zanzibar"], True)
    assert fork["values"]["order"].startswith("fork-")
    stored = b"".join(file.read_bytes() for file in (installation.folder / "home").glob("agentdebug.sqlite3*"))
    assert not any(text in stored for text in (b"zanzibar", base64.b64encode(b"zanzibar")[:8]))
