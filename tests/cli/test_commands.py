"""The command line, with good input and bad."""

import shlex
import socket
import sqlite3
from contextlib import closing

import pytest

from tests.support import reference
from tests.support.orders import PROJECT, Orders
from tests.support.servers import PASSWORD
from tests.support.stores import FIXTURES, copy_of


@pytest.fixture
def orders(tmp_path):
    return Orders(tmp_path)


def refusal(installation, *arguments, **env):
    done = installation.run(*arguments, status=2, **env)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1), done.stderr
    return done.stderr


def test_each_command_explains_its_options_and_has_examples_that_parse():
    for name, command in reference.commands():
        assert [option.name for option in reference.options_of(command) if not (option.help or "").endswith(".")] == []
        examples = command.epilog.splitlines()[2:]
        assert examples, name
        for example in examples:
            words = shlex.split(example.partition(" > ")[0])
            assert words[: len(name.split())] == name.split()
            command.make_context(name, words[len(name.split()) :])


def test_the_help_names_each_framework(installation):
    shown = installation.run("--help").stdout
    assert [name for name in ("LangGraph", "CrewAI", "Temporal") if name not in shown] == []


def test_threads_history_and_diff(orders, installation):
    done = orders.start("checkout", cents=5, customer={"api_key": "k-123456"})
    failed = orders.start("checkout", cents=0)
    listed = installation.json("threads", orders.url)
    assert [(t["thread_id"], t["status"], t["checkpoint_count"]) for t in listed] == [
        (failed, "failed", 3),
        (done, "done", 5),
    ]
    assert installation.json("threads", f"sqlite:///{orders.url}", "--status", "done", "--limit", 1) == listed[1:]

    steps = installation.json("history", orders.url, done, "--values")
    assert [step["checkpoint_id"] for step in steps] == [
        s.config["configurable"]["checkpoint_id"] for s in orders.history(done)
    ]
    assert steps[0]["values"]["customer"] == {"api_key": {"$masked": True}}
    assert "k-123456" in installation.run("history", orders.url, done, "--values", "--reveal").stdout
    assert installation.json("audit", "verify")["entries"] == 1
    changes = installation.json("diff", orders.url, done, steps[1]["checkpoint_id"], steps[0]["checkpoint_id"])
    assert changes == [{"kind": "added", "path": "shipped", "new": True}]
    assert "no checkpoint 'x'" in refusal(installation, "diff", orders.url, done, "x", "y")


@pytest.mark.full
def test_any_thread_id_works(installation, tmp_path):
    store = copy_of(FIXTURES / "incidents/odd-thread-ids", tmp_path)
    ids = [thread["thread_id"] for thread in installation.json("threads", store)]
    for thread_id in (id_ for id_ in ids if not id_.replace("-", "").isalnum() or not id_.isascii()):
        assert len(installation.json("history", store, thread_id)) == 3


def test_control_sequences_never_reach_the_terminal(orders, installation):
    orders.invoke("trip-\x1b[2J", {"order": "x", "city": "\x1b]0;owned\x07"})
    for arguments, status in ((["threads"], 0), (["doctor"], 1)):
        output = installation.run(*arguments, orders.url, status=status).stdout
        assert r"\x1b[2J" in output
        assert "\x1b" not in output


def test_fork_and_the_projects_invariants(orders, installation):
    thread = orders.start("checkout", cents=-1)
    config = orders.config_file(invariants=["./orders.py:never_negative"])
    findings = installation.json("doctor", "default", thread, status=1, AGENTDEBUG_CONFIG=config)
    broken = orders.history(thread)[1].config["configurable"]["checkpoint_id"]
    assert (findings[0]["check"], findings[0]["checkpoint_id"]) == ("invariant", broken)

    fork = installation.json("fork", "default", thread, "--set", "cents=5", AGENTDEBUG_CONFIG=config)
    assert (fork["outcome"], fork["values"]["shipped"], fork["same_as_source"]) == ("finished", True, False)
    assert "not valid JSON" in refusal(
        installation, "fork", "default", thread, "--set", "cents=five", AGENTDEBUG_CONFIG=config
    )


def test_a_wrong_file_is_named_and_never_created(installation, tmp_path):
    assert "There is no file" in refusal(installation, "serve", "missing.sqlite")
    assert not (installation.folder / "missing.sqlite").exists()
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE users (name)")
    assert "no LangGraph checkpoint tables" in refusal(installation, "serve", tmp_path / "other.db")
    assert "not a SQLite database" in refusal(installation, "threads", PROJECT / "orders.py")
    assert "is a folder" in refusal(installation, "threads", tmp_path)


def test_a_wrong_database_is_named_without_its_password(installation, postgres):
    url = postgres.create()
    messages = [refusal(installation, "serve", url), refusal(installation, "serve", url.replace(PASSWORD, "wr@ng/pw"))]
    assert "no LangGraph checkpoint tables" in messages[0]
    assert "password authentication failed" in messages[1]
    assert not any(secret in message for message in messages for secret in (PASSWORD, "wr@ng", "ng/pw"))


def test_a_taken_port(orders, installation):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(installation, "serve", orders.url, "--port", taken.getsockname()[1])


@pytest.mark.full
def test_a_graph_that_fails_to_import(orders, installation, tmp_path):
    thread = orders.start("checkout", cents=0)
    assert "absent" in refusal(installation, "serve", orders.url, "--project", tmp_path / "absent")
    (tmp_path / "langgraph.json").write_text('{"graphs": {"agent": "./agent.py:graph"}}')
    (tmp_path / "agent.py").write_text("import not_installed")
    for command in ("fork", "doctor"):
        message = refusal(installation, command, orders.url, thread, "--project", tmp_path, "--allow-weak-sandbox")
        assert "failed to import: ModuleNotFoundError: No module named 'not_installed'" in message


def test_a_users_own_modules_do_not_shadow_ours(orders, installation):
    for name in ("ledger", "checkpoints"):
        (installation.folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    with installation.serving("serve", orders.url) as dashboard:
        assert dashboard.indexed().api().get("sources/default/operations") == []
