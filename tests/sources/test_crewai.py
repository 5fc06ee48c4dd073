"""Files that CrewAI wrote: the committed ones, and with the marker `sources`, fresh ones."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints.sources.crewai.events import NO_END
from checkpoints.threads.debugger.view import TABS
from tests.support.histories import damaged, findings, operations, read_everything, statuses, steps
from tests.support.servers import installed
from tests.support.site import text_of
from tests.support.stores import FIXTURES, store_at

SAMPLES = FIXTURES / "crewai"
KEY = "placeholder-not-a-key"
CREW = "9daf77d2-b9b0-458a-8cb5-45733d261a5a"
INCIDENTS = {
    "approvals.db": (["pending", "pending", "interrupted"], []),
    "crew-in-flow": (["done"], ["confirmed"]),
    "killed": (["pending"], ["unknown"]),
    "lone-agent": (["done"], []),
    "paused": (["interrupted"], []),
    "task-failed": (["failed"], []),
    "tool-reported": (["done"], ["unknown"]),
    "two-runs": (["done", "done"], []),
}


@pytest.fixture
def samples(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "crewai")


def check_incidents(site, folder):
    for name, (expected, calls) in INCIDENTS.items():
        site.serve(folder / name)
        found = statuses(site)
        assert [found[thread_id] for thread_id in sorted(found)] == expected, name
        assert [state for _, state in operations(site)] == calls, name


def test_each_incident_opens_with_its_status_and_its_calls(site, samples):
    check_incidents(site, samples / "incidents")


@pytest.mark.sources
def test_so_do_the_files_that_crewai_writes_today(site, tmp_path):
    quiet = dict.fromkeys(["OTEL_SDK_DISABLED", "CREWAI_DISABLE_TELEMETRY", "CREWAI_DISABLE_VERSION_CHECK"], "true")
    quiet |= {"CREWAI_TESTING": "true", "CREWAI_TRACING_ENABLED": "false", "DO_NOT_TRACK": "1"}
    env = {**quiet, "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    command = [installed("crewai", "python"), SAMPLES / "make_incidents.py"]
    subprocess.run(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, check=True, timeout=300)
    # The call that the process died in did have its effect.
    assert (tmp_path / "effects.log").read_text().splitlines()[-1] == "die 40"
    check_incidents(site, tmp_path)


def test_a_flow_has_the_state_after_each_method_and_its_restores_as_branches(site, samples):
    site.serve(samples / "flow-checkpoints")
    assert statuses(site) == {"order-17": "pending"}  # its end is not among the events that make a checkpoint
    history = steps(site, "order-17")
    # No file holds this state: the checkpoint after `plan` was written once `refund` had finished.
    assert history[2]["values"] == {"id": "order-17", "amount": 40, "log": ["plan 40"]}
    assert history[3]["tasks"][0]["error"] == "mail server down"
    branches = [step for step in history if step["source"] == "fork"]
    assert [step["parent_id"] for step in branches] == [history[3]["checkpoint_id"]] * 2
    edit = site.api("diff", id="order-17", new=branches[1]["checkpoint_id"])
    assert {change["path"]: change["new"] for change in edit}["amount"] == 25
    assert findings(site, "order-17") == [("no-ending", "note")]


def test_the_crash_alone_is_a_failure_even_without_its_earlier_files(site, samples):
    (last,) = samples.glob("flow-checkpoints/main/*27997319_p-*")
    last.write_text(json.dumps(json.loads(last.read_text()), sort_keys=True))  # as a formatter may leave it
    site.serve(last)
    assert statuses(site) == {"order-17": "failed"}
    page = site.thread("order-17")
    assert "notify failed: mail server down" in page
    assert "Fork this step" not in page
    assert len(steps(site, "order-17")) == 4


def test_a_method_that_only_the_state_has_caught_up_with_counts_as_finished(site, samples):
    (first,) = samples.glob("flow-checkpoints/main/*_p-none.json")
    site.serve(first)
    *_, before, last = steps(site, "order-17")
    assert (before["next"], last["next"], last["values"]["log"]) == (["refund"], [NO_END], ["plan 40", "refund 40"])
    assert statuses(site) == {"order-17": "pending"}


def test_a_crew_shows_its_tool_calls_on_each_branch(site, samples):
    site.serve(samples / "crew-checkpoints")
    assert statuses(site) == {CREW: "done"}
    fake, real = site.api("operations")
    assert (real["arguments"], real["result"], fake["result"]) == ({"amount": 40}, "receipt r-17", "fake receipt")
    assert "comes from the source's own history" in text_of(site.get(f"/sources/default/ledger/{real['id']}"))
    shown = "refund(amount=40) confirmed Who else? · With these arguments Tool refund Who else? Inspect fake receipt"
    assert shown in site.thread(CREW, tab="conversation")
    assert site.api("state", id=CREW, path="task_outputs[0]")["value"] == {"decide": "Refund 40."}


def test_a_crew_with_a_task_to_go_is_pending_until_its_next_file_is_whole(site, samples):
    folder = samples / "crew-checkpoints/main"
    (second,) = folder.glob("*4f94a91b*")
    whole = second.read_bytes()
    second.write_bytes(whole[:5000])
    site.serve(folder)
    assert (statuses(site), site.api("thread", id=CREW)["next"]) == ({CREW: "pending"}, ["pay"])
    assert ("unreadable", "note") in findings(site, CREW)
    second.write_bytes(whole)
    assert (site.api("thread", id=CREW)["status"], operations(site)) == ("done", [("refund", "confirmed")])


def test_a_damaged_file_leaves_the_other_threads(site, samples):
    (samples / "flow-checkpoints/main/20261225T050000_0badf00d_p-none.json").write_text("{")
    site.serve(samples / "flow-checkpoints")
    assert statuses(site) == {"order-17": "pending", "20261225T050000_0badf00d_p-none": "unreadable"}
    assert "cut short or damaged" in site.thread("20261225T050000_0badf00d_p-none")


@pytest.mark.parametrize("name", ["incidents/task-failed", pytest.param("crew-checkpoints", marks=pytest.mark.full)])
def test_the_stored_key_shows_nowhere(site, samples, name):
    assert all(KEY in file.read_text() for file in (samples / name).rglob("*.json"))
    site.serve(samples / name)
    (thread_id,) = statuses(site)
    history = steps(site, thread_id, reveal=True)
    shown = [history, site.api("thread", id=thread_id), site.api("operations"), site.get("/api/v1/inbox").json()]
    shown += [text_of(site.get(path)) for path in ("/", "/sources/default/threads", "/sources/default/ledger")]
    shown += [site.thread(thread_id, at=s["checkpoint_id"], tab=tab) for s in history[-2:] for tab in TABS[:-1]]
    assert KEY not in json.dumps(shown)
    assert ("We do not know [masked] here" if "failed" in name else "receipt r-17") in json.dumps(history)
    assert site.api("search", id=thread_id, q=KEY)["hits"] == site.api("threads", q="placeholder")["threads"] == []


def test_persist_rows_are_steps_and_a_second_kickoff_is_pointed_out(site, samples):
    database = samples / "flow_states.db"
    before = database.read_bytes()
    site.serve(database, allow_writes=True, project=str(samples))
    assert list(statuses(site).values()) == ["pending"] * 3
    ran = [name for step in steps(site, "order-17") for name in step["next"]]
    assert ran == ["plan", "refund", "plan", "refund", "notify", "notify", NO_END]
    assert sorted(findings(site, "order-17")) == [("no-ending", "note"), ("repeated-effect", "note")]
    assert b"a run from there would repeat them all" in site.get("/sources/default/thread", id="order-17").content
    assert database.read_bytes() == before


def test_a_flow_that_stops_where_others_went_on_is_a_labelled_guess(site, samples):
    with closing(sqlite3.connect(samples / "flow_states.db")) as connection, connection:
        connection.execute("DELETE FROM flow_states WHERE id IN (3, 4, 5, 9)")
        connection.execute("UPDATE flow_states SET state_json = '{' WHERE id = 1")
    site.serve(samples / "flow_states.db")
    assert statuses(site)["order-17"] == "pending"
    assert "A guess: notify followed refund 1 time" in site.thread("order-17")
    assert steps(site, "order-17")[1]["values"]["state"]["$opaque"] == "damaged"


def test_checkpoints_in_sqlite_read_like_those_in_a_folder(site, samples):
    site.serve(samples / "checkpoints.db")
    assert statuses(site) == {"order-6": "failed"}
    written = {
        "amount": -40,
        "rate": 1.5e-7,
        "note": '"é"\n\\',
        "lines": [True, False, None, [], {}],
        "long": "x" * 300,
    }
    assert site.api("state", id="order-6")["value"] == {"id": "order-6", **written}
    with closing(sqlite3.connect(samples / "checkpoints.db")) as connection, connection:
        connection.execute("UPDATE checkpoints SET data = substr(data, 1, 900)")
    site.api("thread", 404, id="order-6")
    with site.store.catalogue() as (catalogue, reader):
        assert {reader.head(thread_id).status for thread_id in catalogue.thread_ids()} == {"unreadable"}


def test_a_question_for_a_person_is_shown(site, samples):
    for name in ("approvals.db", "paused"):
        site.serve(samples / "incidents" / name)
        (question,) = site.api("thread", id="order-4")["questions"]
        assert question["value"]["question"] == "Refund 40?"


(FLOW,) = (json.loads(file.read_text()) for file in SAMPLES.glob("incidents/killed/main/*"))


@pytest.mark.django_db
@settings(max_examples=25)
@given(st.data())
def test_no_damage_to_an_event_raises(tmp_path_factory, data):
    file = tmp_path_factory.mktemp("damaged") / "20261225T050000_0badf00d_p-none.json"
    nodes = {id_: {"event": node["event"]} for id_, node in FLOW["event_record"]["nodes"].items()}
    file.write_text(json.dumps({**FLOW, "event_record": {"nodes": damaged(nodes, data, depth=3)}}))
    assert read_everything(store_at(file)) == 1
