"""The rows that a runner gets, and the checkpoints that a repair writes, for samples that CrewAI wrote with a lag."""

import json
import shutil

import pytest

from agentdebug.core.addresses import PathAddress
from agentdebug.core.errors import Conflict
from agentdebug.runner.protocol.crewai_progress import Progress
from agentdebug.runner.protocol.crewai_rows import FORKED, THREAD_VARIABLE, reply_in, with_notes
from agentdebug.sdk import crewai_runs
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import StoredCheckpoint, StoredRows
from checkpoints.production.common import crewai_writes
from checkpoints.sources.base.logs import repair_id
from checkpoints.sources.crewai import layout
from checkpoints.sources.crewai.folder import FolderThreads
from checkpoints.sources.crewai.records import without_keys
from checkpoints.sources.crewai.table import TableThreads
from tests.support.stores import FIXTURES

SAMPLES = ["flow-checkpoints", "crew-checkpoints", "incidents/crew-in-flow", "incidents/killed", "checkpoints.db"]


def told(path):
    threads = (FolderThreads if path.is_dir() else TableThreads)(Decoder(), path)
    (thread_id,) = threads.stamps()
    return threads.tell(thread_id)


def by_id(chronicle):
    return {moment.id: (moment.step, dict(moment.values)) for moment in chronicle.moments.values()}


def copied(sample, folder):
    original = FIXTURES / "crewai" / sample
    return (shutil.copytree if original.is_dir() else shutil.copy)(original, folder / original.name)


def repair_of(chronicle, moment):
    """The row of a repair that sets the inputs of a crew, or a key of a flow."""
    id_, events = repair_id(chronicle.head.id), chronicle.log.place(moment.id).events
    edit = {"kind": "added", "path": ["inputs"], "new": {"order": "18"}, "inserted": False}
    event = {"type": FORKED, "event_id": "repair", "timestamp": "2099-01-01T00:00:00Z", "branch": "agentdebug-repair-1"}
    event = with_notes(event, mark={"kind": "update", "moment": id_, "edits": [edit], "due": ["next"]})
    data = json.dumps({"after": events[-1]["event_id"], "events": [event]}).encode()
    return StoredRows([StoredCheckpoint("", id_, moment.id, '{"agentdebug_repair": 1}', "json", data)])


def add(path, chronicle, rows):
    with crewai_writes.writing(PathAddress(path), Decoder()) as writer:
        writer.add(chronicle.thread_id, rows)


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_rows_of_each_moment_tell_that_moment_and_hold_no_key(sample):
    source = told(FIXTURES / "crewai" / sample)
    for moment in (moment for moment in source.moments.values() if moment.source != "input"):
        rows = source.log.branch(moment.id)
        again = layout.tell(source.thread_id, rows)
        assert again.head.id == moment.id and by_id(again).items() <= by_id(source).items()
        values = {key: value for key, value in moment.values.items() if key != "agent_messages"}
        assert Progress(source.log.place(moment.id).events).values == values
        assert b"api_key" not in rows.pack()


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("rewinds", [False, True])
def test_a_repair_adds_one_moment_and_hides_none_however_often_it_is_written(sample, rewinds, tmp_path):
    before = told(path := copied(sample, tmp_path))
    parent = next(m for m in before.moments.values() if m.step == 0) if rewinds else before.head
    rows = repair_of(before, parent)
    for _ in range(2):
        add(path, before, rows)
    after = told(path)
    assert by_id(after) == {
        **by_id(before),
        after.head.id: (parent.step + 1, {**parent.values, "inputs": {"order": "18"}}),
    }
    assert (after.head.id, after.head.metadata["agentdebug_repair"]) == (rows.checkpoints[0].id, 1)
    assert {key: call.state for key, call in after.calls.items()} == {k: call.state for k, call in before.calls.items()}


def test_events_that_do_not_follow_the_last_one_are_not_written(tmp_path):
    before = told(path := copied("crew-checkpoints", tmp_path))
    events = [{"type": "task_started", "event_id": "late", "timestamp": "2099-01-01T00:00:00Z"}]
    row = StoredCheckpoint("", "x", before.head.id, "{}", "json", json.dumps({"after": "?", "events": events}).encode())
    files = sorted(path.rglob("*"))
    with pytest.raises(Conflict, match="Another run wrote to the thread"):
        add(path, before, StoredRows([row]))
    assert sorted(path.rglob("*")) == files


def test_a_source_that_is_only_one_branch_is_not_written_beside(tmp_path):
    before = told(path := copied("crew-checkpoints", tmp_path) / "main")
    with pytest.raises(Conflict, match="would lie outside this source"):
        add(path, before, repair_of(before, before.head))
    assert sorted(folder.name for folder in path.parent.iterdir()) == ["fork-swap", "main"]


@pytest.mark.parametrize(
    "call",
    [
        {"type": "tool_use", "id": "c", "name": "pay", "input": {"order": "17", "lines": ["{'cents': 5}"]}},
        {"function_call": {"name": "pay", "args": {"order": "'17'", "lines": "[{'cents': 5}]"}}},
        {"toolUseId": "c", "name": "pay", "input": {"order": "17", "lines": [{"cents": "5"}]}},
        {"id": "c", "function": {"name": "pay", "arguments": '{"order": "17", "lines": [{"cents": 5}]}'}},
    ],
)
def test_arguments_that_crewai_kept_only_as_a_repr_are_read_in_full(call):
    (found,) = reply_in({"call_type": "tool_call", "response": [call]})["tool_calls"]
    assert found["args"] == {"order": "17", "lines": [{"cents": 5}]}


@pytest.mark.parametrize("secret", ["pässword-of-mine", 'pass"word-of-mine', "pass\\word-of-mine"])
@pytest.mark.parametrize("ensure_ascii", [False, True], ids=["as CrewAI writes", "as a repair writes"])
def test_a_secret_that_json_escapes_is_masked_too(secret, ensure_ascii):
    def document(word):
        call = json.dumps({"word": word}, ensure_ascii=ensure_ascii)
        return {"password": word, "error": f"Wrong: {word}!", "arguments": call}

    stored = json.dumps(document(secret), ensure_ascii=ensure_ascii).encode()
    assert json.loads(without_keys(stored)) == document("[masked]")


def test_a_resume_sets_the_variable_that_the_sdk_reads():
    assert THREAD_VARIABLE == crewai_runs.THREAD
