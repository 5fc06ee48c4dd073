"""What the timeline and its tabs say of steps that failed, waited or were left behind."""

import re

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from tests.doctor.test_incidents import INCIDENTS
from tests.support.orders import saver_at
from tests.support.stores import copy_of


@pytest.fixture
def incident(site, tmp_path):
    return lambda name: site.serve(copy_of(INCIDENTS / name, tmp_path))


def rows(site, thread_id, **query):
    return site.get("/sources/default/thread", id=thread_id, **query).context["stretch"].rows


def test_a_waiting_row_has_no_changes_and_its_number_names_the_state_that_it_runs_from(site, incident):
    incident("second-question")
    number = rows(site, "closure-88")[-1].number
    page = site.thread("closure-88", tab="changes")
    assert (f"Step {number} · confirm" in page, "This step has not completed" in page) == (True, True)
    assert "The two states are equal" in site.thread("closure-88", tab="changes", against=number)
    assert f"has no step {int(number) + 1}" in site.thread("closure-88", tab="changes", against=int(number) + 1)


def test_an_open_question_has_its_id_and_not_an_earlier_answer(site, incident):
    incident("second-question")
    page = site.thread("closure-88", tab="tasks")
    assert re.search(r"Answer to an earlier question .* Asks now .*for good.* Interrupt id [0-9a-f]{32} Task id", page)


def test_the_real_tip_of_a_skewed_thread_is_not_abandoned(site, incident):
    incident("clock-skew")
    assert [row.abandoned for row in rows(site, "deploy-41")] == [False] * 3


def test_the_run_of_a_subgraph_that_a_replay_left_behind_is_abandoned(site, incident):
    incident("subgraph-time-travel")
    runs = [row for row in rows(site, "article-17") if row.subgraphs]
    assert [row.abandoned for row in runs] == [True, False]
    inside = [{row.abandoned for row in rows(site, "article-17", ns=run.subgraphs[0][0])} for run in runs]
    assert inside == [{True}, {False}]


def run(site, tmp_path, nodes, *inputs):
    with saver_at(tmp_path / "threads.db") as saver:
        graph = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, nodes[0][0]).compile(saver)
        for given in inputs:
            graph.invoke(given, {"configurable": {"thread_id": "t"}})
    site.serve(tmp_path / "threads.db")


def test_a_step_that_waited_for_a_person_shows_no_duration(site, tmp_path):
    nodes = [("ask", lambda _: {"messages": [interrupt("Sure?")]}), ("end", lambda _: {"messages": ["done"]})]
    run(site, tmp_path, nodes, {"messages": ["hi"]}, Command(resume="yes"))
    assert {row.title: row.seconds is not None for row in rows(site, "t")[1:]} == {"ask": False, "end": True}


def test_no_page_of_a_conversation_parts_a_call_from_its_results(site, tmp_path):
    messages = [HumanMessage("go")]
    for turn in range(20):
        ids = [f"{turn}-{n}" for n in range(6)]
        messages.append(AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": id_} for id_ in ids]))
        messages += [ToolMessage("seen", tool_call_id=id_) for id_ in ids]
    run(site, tmp_path, [("rest", lambda _: {})], {"messages": messages})
    for offset in range(0, 140, 9):
        page = site.get("/sources/default/thread", id="t", tab="conversation", offset=offset)
        bubbles = page.context["conversations"][0]["bubbles"]
        assert all(bubble["role"] != "tool" and all("result" in call for call in bubble["calls"]) for bubble in bubbles)
