"""The doctor examines all of a thread, says so when it cannot, and raises no alarm about a healthy one."""

import operator
import sqlite3
from contextlib import closing
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import RemoveMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph

from tests.support.chats import exchange, reply, scripted


def steps_of(chats):
    return [(finding.check, finding.step) for finding in chats.findings() if finding.severity == "problem"]


def test_trouble_at_the_start_of_a_long_thread(chats):
    pages = [message for page in range(150) for message in exchange("read", f"Page {page}", page=page)]
    chats.turn("What do I owe?", reply("You owe", finish_reason="length")).turn("Read the lease", *pages, reply())
    assert steps_of(chats) == [("cut-off-reply", 1)]


def test_trouble_in_a_large_state(chats):
    chats.turn("Read the lease", *exchange("read", "clause " * 500_000), reply("It says", finish_reason="length"))
    assert steps_of(chats) == [("cut-off-reply", 3)]


def test_trouble_in_a_message_that_was_trimmed_since(chats):
    def trim(state):
        return {"messages": [RemoveMessage(message.id) for message in state["messages"][:-1]] + [reply()]}

    chats.turn("What do I owe?", reply("", finish_reason="content_filter"))
    chats.run(StateGraph(MessagesState).add_node(trim).add_edge(START, "trim"), {"messages": ["When do you open?"]})
    assert steps_of(chats) == [("filtered-reply", 1)]


def test_trouble_in_a_subagent_whose_messages_stay_inside(chats):
    inner = scripted([reply("The sources say", finish_reason="length")]).compile()

    def research(state):
        inner.invoke({"messages": ["Find sources"]})
        return {"messages": [reply()]}

    chats.run(StateGraph(MessagesState).add_node(research).add_edge(START, "research"), {"messages": ["Write it"]})
    assert [(finding.check, finding.node) for finding in chats.findings()] == [("cut-off-reply", "research > model")]


def test_a_part_that_cannot_be_read_is_said_and_fails_the_command(chats, installation):
    chats.turn("Hello", reply())
    installation.run("doctor", chats.url)
    with closing(sqlite3.connect(chats.url)) as database, database:
        database.execute("UPDATE writes SET type = 'pickle' WHERE channel = 'messages'")
    assert "not examined whole: 1" in installation.run("doctor", chats.url, status=1).stderr


def test_a_graph_whose_only_message_is_a_tool_result_is_healthy(chats):
    chats.run(scripted([ToolMessage("42", tool_call_id="from-the-caller")]), {"messages": []})
    assert steps_of(chats) == []


class Notes(TypedDict):
    notes: Annotated[list, operator.add]


@pytest.mark.parametrize("read_later", [False, True])
def test_a_doubled_list_is_a_problem_only_if_a_node_runs_after_it(chats, read_later):
    nodes = [("gather", lambda _: {"notes": ["a", "b"]}), ("echo", lambda state: {"notes": [*state["notes"], "c"]})]
    nodes += [("report", lambda _: {})] * read_later
    chats.run(StateGraph(Notes).add_sequence(nodes).add_edge(START, "gather"), {"notes": []})
    assert chats.verdicts() == [f"{'problem' if read_later else 'note'} doubled-list"]
