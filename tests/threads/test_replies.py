"""The schemas of the API's replies let through whatever a source has stored, and change none of it."""

import json
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from agentdebug import config
from checkpoints.history.steps import STATUSES
from checkpoints.threads.models import ThreadStatus
from checkpoints.threads.schemas import InboxTotalsReply, ThreadQuestionReply, ThreadStepReply
from tests.support.orders import saver_at

THREAD = " odd\0id "
VALUE = {"whole": 1, "real": 1.0, "yes": True, "nothing": None, "nul": "a\0b", "large": 2**62}
MASKED = {"$masked": True}


class State(TypedDict):
    value: dict
    answer: str


@pytest.fixture
def url(tmp_path):
    builder = StateGraph(State)
    builder.add_node("ask", lambda state: {"answer": interrupt(VALUE)})
    builder.add_edge(START, "ask")
    with saver_at(url := tmp_path / "odd.sqlite") as saver:
        builder.compile(checkpointer=saver).invoke({"value": VALUE}, {"configurable": {"thread_id": THREAD}})
    return url


def test_values_keep_their_types_and_absent_keys_stay_absent(site, url):
    site.serve(url)
    step = site.api("history", id=THREAD, values=True)["steps"][0]
    (change,) = site.api("diff", id=THREAD)
    (revision,) = site.api("blame", id=THREAD, path="value")
    found = [
        site.api("state", id=THREAD, path="value")["value"],
        site.api("thread", id=THREAD)["questions"][0]["value"],
        step["values"]["value"],
        *step["tasks"][0]["interrupts"],
        change["new"],
        revision["new"],
    ]
    assert list(map(json.dumps, found)) == [json.dumps(VALUE)] * 6
    assert (list(change), list(revision)) == (["kind", "path", "new"], ["checkpoint_id", "step", "nodes", "new"])
    assert {"values", "caveats"} & site.api("history", id=THREAD)["steps"][0].keys() == set()
    assert site.api("threads")["threads"][0]["thread_id"] == THREAD
    assert "failed" not in site.get("/api/v1/inbox").json()["totals"]
    assert '"oldest_seconds": 0,' in site.get("/api/v1/health").content.decode()


def test_a_masking_rule_may_hide_a_field_of_a_step_but_never_renames_it(site, url, monkeypatch):
    site.serve(url)
    monkeypatch.setattr(config.config().masking, "keys", ["name", "step", "next"])
    monkeypatch.setattr(config.config().masking, "patterns", ["[a-z_]{10,}"])
    step = site.api("history", id=THREAD)["steps"][0]
    assert (step["step"], step["next"], step["tasks"][0]["name"]) == (MASKED, MASKED, MASKED)
    assert list(step) == ["checkpoint_id", "parent_id", "created_at", "step", "source", "next", "tasks"]
    assert list(step["tasks"][0]) == ["id", "name", "error", "interrupts"]


@pytest.mark.parametrize("odd", [None, 7, 1.0, "\ud800\0", {"\udc00": [10**30]}])
def test_a_question_and_an_error_may_be_any_value(odd):
    task = {"id": "\ud800", "name": "\0", "error": odd, "interrupts": [odd]}
    unknown = dict.fromkeys(["parent_id", "created_at", "step", "source"])
    step = {"checkpoint_id": "\ud800", **unknown, "next": ["\ud800"], "tasks": [task], "values": odd}
    for schema, given in ((ThreadStepReply, step), (ThreadQuestionReply, {"id": odd, "value": odd})):
        assert json.dumps(schema.model_validate(given).model_dump(exclude_unset=True)) == json.dumps(given)


def test_the_index_and_the_inbox_know_every_status():
    assert tuple(ThreadStatus.values) == STATUSES
    assert set(STATUSES) <= InboxTotalsReply.model_fields.keys()
