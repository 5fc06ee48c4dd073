"""What we do not read is named, and what we can read is not said to be missing."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from agentdebug.core.errors import BadInput
from tests.support.buckets import record
from tests.support.dashboard import Installation
from tests.support.histories import statuses
from tests.support.orders import Orders
from tests.support.servers import execute
from tests.support.site import text_of
from tests.support.stores import FIXTURES, store_at

OLD_TABLE = "CREATE TABLE checkpoints (thread_id text, thread_ts text, parent_ts text, checkpoint bytea)"


def change(file, *statements):
    with closing(sqlite3.connect(file)) as connection, connection:
        for statement in statements:
            connection.execute(statement)
    return file


def test_every_file_of_a_folder_is_read_or_named(site, tmp_path):
    folder = shutil.copytree(FIXTURES / "temporal/refunds", tmp_path / "histories")
    site.serve(folder)
    before = statuses(site)
    for file in list(folder.glob("*.json")):
        file.rename(file.with_name(file.name.upper()))
    (folder / "notes.txt").write_text("Exported on Monday.")
    ours = Installation(tmp_path)
    assert "Not read: notes.txt." in (listed := ours.run("threads", folder)).stderr
    assert all(thread_id in listed.stdout for thread_id in before)

    shutil.copy(FIXTURES / "crewai/flow_states.db", folder)
    (folder / "a/b/c/d").mkdir(parents=True)
    shutil.copy(next((FIXTURES / "crewai/flow-checkpoints").rglob("*.json")), folder / "crew.json")
    site.serve(folder.rename(tmp_path / "mixed"))
    for page in ("/", "/sources/default/threads"):
        shown = text_of(site.get(page))
        for named in ("flow_states.db. That is a SQLite", "a/b/c/d. A folder"):
            assert f"Not read: {named}" in shown
        assert "That is a Temporal history" in shown  # the folder now counts as CrewAI's


def test_the_doctor_does_not_pass_threads_that_it_skipped(tmp_path):
    ours, file = Installation(tmp_path), record(tmp_path / "store.sqlite", {"t": {"n": 1}, "lost": {"n": 1}})
    assert ours.run("doctor", file).stderr == ""
    change(file, "UPDATE checkpoints SET checkpoint_ns = 'inner' WHERE thread_id = 'lost'")
    assert "Not read: lost." in ours.run("doctor", file, status=1).stderr


def test_the_layout_before_0_2_is_called_that(tmp_path, postgres):
    execute(url := postgres.create(), OLD_TABLE)
    for address in (change(tmp_path / "old.sqlite", OLD_TABLE), url):
        with pytest.raises(BadInput, match=r"layout of LangGraph before 0\.2"):
            store_at(address).check()


def test_a_sql_ascii_database_is_read_and_keeps_a_ledger(site, tmp_path, postgres):
    execute(postgres.url(), "CREATE DATABASE ascii ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    orders = Orders(tmp_path, postgres.url("ascii") + "?client_encoding=utf8")
    thread = orders.start("payroll", cents=5, customer={"name": "Zoë"})
    site.serve(postgres.url("ascii"))
    assert statuses(site) == {thread: "failed"}
    assert site.api("state", id=thread, path="customer.name")["value"] == "Zoë"
    assert [operation["state"] for operation in site.api("operations")] == ["confirmed"]


def test_errors_and_questions_at_index_0_are_loaded(site, tmp_path):
    """As LangGraph.js stored them before its savers gave them indexes of their own."""
    orders = Orders(tmp_path)
    failed, asking = orders.start("checkout", cents=0), orders.start("nested")
    site.serve(change(orders.url, "UPDATE writes SET idx = 0 WHERE channel IN ('__error__', '__interrupt__')"))
    assert statuses(site) == {failed: "failed", asking: "interrupted"}
    shown = [Installation(tmp_path).run("history", orders.url, thread).stdout for thread in (failed, asking)]
    assert ("nothing to charge" in shown[0], " asked " in shown[1], "It takes" in str(shown)) == (True, True, False)
