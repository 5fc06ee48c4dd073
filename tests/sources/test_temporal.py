"""Tests reading Temporal's exported histories."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger.models import Settlement
from tests.support.histories import damaged, findings, operations, read_everything, statuses, steps
from tests.support.site import text_of
from tests.support.stores import store_at
from tests.support.temporal import INCIDENTS, REFUNDS, SAMPLES, check, statuses_in


def events_of(name):
    return json.loads((SAMPLES / f"refunds/{name}.json").read_text())["events"]


@pytest.mark.parametrize(("folder", "expected"), [("refunds", REFUNDS), ("incidents", INCIDENTS)])
def test_each_sample_opens_with_its_status_and_its_operations(site, folder, expected):
    site.serve(SAMPLES / folder)
    check(site, expected)


def test_the_unknowns_reach_the_ledger_and_the_inbox(site):
    site.serve(SAMPLES / "refunds", allow_writes=True)
    timeout, stuck = site.api("operations", state="unsettled")
    assert (timeout["business_key"], stuck["arguments"]) == ("refund-timeout", {"amount": 40, "order": "stuck"})
    assert findings(site, "order-timeout") == [("unknown-operation", "problem"), ("failed", "problem")]
    assert "refund may have gone through" in text_of(site.get("/"))
    # Only Describe knows of this attempt.
    assert "Attempt 1 ended with ConnectionError" in text_of(site.get(f"/sources/default/ledger/{stuck['id']}"))
    body = {"outcome": "failed", "evidence": "asked"}
    refused = site.client.post(f"/api/v1/sources/default/operations/{stuck['id']}/settle", body, "application/json")
    assert (refused.status_code, "may still be attempted" in refused.json()["detail"]) == (409, True)


def test_an_activity_that_nobody_took_is_not_said_to_be_refused(site):
    site.serve(SAMPLES / "incidents")
    untaken = next(op for op in site.api("operations") if op["caveat"] == "No worker ever took it.")
    page = text_of(site.get(f"/sources/default/ledger/{untaken['id']}"))
    assert "It counts as not having happened. No worker ever took it. This operation comes from the source's" in page


def test_an_activity_that_a_person_confirmed_shows_no_result(site):
    site.serve(SAMPLES / "refunds", allow_writes=True)
    timeout, _ = site.api("operations", state="unsettled")
    path = f"/sources/default/ledger/{timeout['id']}"
    site.client.post(path, {"action": "settle", "outcome": "confirmed", "evidence": "asked"})
    Settlement.objects.update(state="applied")  # as a worker would, which has nothing to write to such a source
    page = text_of(site.get(path))
    assert ("It happened, as a person has found." in page, "Result null" in page) == (True, False)


def test_an_activity_that_is_only_scheduled_is_unknown(site):
    site.serve(SAMPLES / "refunds/stuck.json")
    assert (statuses(site), operations(site)[-1]) == ({"order-stuck": "pending"}, ("refund", "unknown"))


def test_a_success_on_a_retry_warns_of_a_duplicate(site):
    site.serve(SAMPLES / "refunds/completed.json")
    (refund,) = site.api("operations", q="refund")
    attempts = site.api(f"operations/{refund['id']}")["attempts"]
    assert [attempt["state"] for attempt in attempts] == ["errored", "succeeded"]
    assert "may have had its effect too" in refund["caveat"]
    assert findings(site, "order-completed") == [("repeated-effect", "note")]


def test_a_reset_is_a_branch_and_no_error(site):
    site.serve(SAMPLES / "refunds")
    history = steps(site, "order-completed")
    (reset,) = (step for step in history if step["source"] == "fork")
    first, second = (step for step in history if step["parent_id"] == reset["parent_id"])
    assert (first["values"]["signals"], second) == ([{"approve": "operator-1"}], reset)
    assert reset["values"].keys() == {"input", "results"}
    assert not any(task["error"] for step in history for task in step["tasks"])
    page = site.thread("order-completed")
    assert all(text in page for text in ("reset from step 1 sample reset", "abandoned branch", "A reset ran refund"))
    site.serve(SAMPLES / "refunds/reset.json")
    assert [step["checkpoint_id"] for step in steps(site, "order-completed")][3] == reset["checkpoint_id"]
    assert "abandoned branch" not in site.thread("order-completed")


def test_an_operation_of_an_oddly_named_workflow_has_a_page(site):
    site.serve(SAMPLES / "incidents")
    (found,) = site.api("operations", q="family/child 100%")
    assert site.api(f"operations/{found['id']}")["thread_id"] == "family/child 100%"
    assert site.api("state", id="encrypted", path="output")["value"]["$opaque"] == "binary/encrypted"


def test_other_spellings_of_an_export_read_the_same(site, tmp_path):
    text = (SAMPLES / "refunds/reset.json").read_text()
    older = text.replace("WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW", "ResetWorkflow")
    older = older.replace('"workflowId"', '"unnamed"')
    spellings = [text.encode("utf-16"), older.encode(), json.dumps({"history": json.loads(text)}).encode()]
    found = []
    for number, data in enumerate([text.encode(), json.dumps(events_of("reset")).encode(), *spellings]):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/order-completed.json").write_bytes(data)
        site.serve(tmp_path / str(number))
        found.append(steps(site, "order-completed"))
    assert found == [found[0]] * 5


def test_a_damaged_export_leaves_the_others(site, tmp_path):
    folder = shutil.copytree(SAMPLES / "refunds", tmp_path / "exports")
    (folder / "cut.json").write_text((folder / "failed.json").read_text()[:3000])
    (folder / "holed.json").write_text(json.dumps({"events": events_of("failed")[::2]}))
    (folder / "package.json").write_text("{}")
    site.serve(folder)
    assert statuses(site) == statuses_in(REFUNDS) | dict.fromkeys(("cut", "holed"), "unreadable")
    assert "cut.json cannot be read" in site.thread("cut")


@pytest.mark.parametrize("name", ["reset", "failed", "timeout"])
def test_as_a_history_grows_its_steps_keep_their_ids_and_nothing_open_counts_as_settled(tmp_path, name):
    events, known = events_of(name), []
    for length in range(1, len(events) + 1):
        if length < len(events) and "workflowTaskCompletedEventId" in json.dumps(events[length]):
            continue  # a task's commands are written together with its completion
        file = tmp_path / f"{length}.json"
        file.write_text(json.dumps({"events": events[:length]}))
        store = store_at(file)
        with store.catalogue() as (catalogue, reader):
            (thread_id,) = catalogue.thread_ids()
            ids = sorted(catalogue.links(thread_id, ""))
            assert (reader.head(thread_id).status == "done") == (name == "reset" and length == len(events))
        assert ids[: len(known)] == known
        known, kinds = ids, [event["eventType"] for event in events[:length]]
        states = [operation.state for operation in store.adapter.operations(None)]
        assert len(states) == kinds.count("EVENT_TYPE_ACTIVITY_TASK_SCHEDULED")
        assert states.count("confirmed") == kinds.count("EVENT_TYPE_ACTIVITY_TASK_COMPLETED")


@pytest.mark.django_db
@settings(max_examples=60)
@given(st.sampled_from(["reset", "failed", "timeout"]), st.data())
def test_no_damage_to_an_event_raises(tmp_path_factory, name, data):
    file = tmp_path_factory.mktemp("damaged") / "history.json"
    first, *rest = events_of(name)
    file.write_text(json.dumps({"events": [first, *damaged(rest, data, depth=data.draw(st.integers(2, 5)))]}))
    assert read_everything(store_at(file)) == 1
