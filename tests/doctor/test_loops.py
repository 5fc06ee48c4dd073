"""A run that goes round is a loop, and one that gets somewhere is not."""

from contextlib import suppress
from typing import TypedDict

import pytest
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, StateGraph

from tests.support.chats import exchange, reply


def rounds(result, count=8, **options):
    return [message for n in range(count) for message in exchange("get_job", result(n), job="export", **options)]


@pytest.mark.parametrize("call_id", [None, "call_0"])
@pytest.mark.parametrize("result", [lambda n: "Not ready.", lambda n: f"Not ready (request req_{n}f3a)."])
def test_a_loop_that_ended_the_run_is_a_problem(chats, result, call_id):
    with suppress(GraphRecursionError):
        chats.turn("Export it", *rounds(result, call_id=call_id), limit=12)
    (loop,) = [finding for finding in chats.findings() if finding.severity == "problem"]
    assert (loop.check, "`get_job` 6 times" in loop.message) == ("loop", True)


def test_a_loop_that_the_run_got_out_of_is_a_note(chats):
    assert chats.turn("Export it", *rounds(lambda n: "Not ready."), reply()).verdicts() == ["note loop"]


def test_polling_that_shows_progress_is_no_loop(chats):
    assert chats.turn("Export it", *rounds(lambda n: f"{n * 10}% done"), reply()).verdicts() == []


def test_five_different_handoffs_are_no_loop(chats):
    handoffs = [message for name in "abcde" for message in exchange(f"transfer_to_{name}", "Transferred")]
    assert chats.turn("Help", *handoffs, reply()).verdicts() == []


class Draft(TypedDict):
    text: str
    attempts: int


@pytest.mark.parametrize("fails", [False, True])
def test_a_loop_without_messages_is_blamed_on_the_limit_only_if_nothing_else_ended_it(chats, fails):
    def write(state):
        if fails and state["attempts"] == 9:
            raise ConnectionError("quota used up")
        return {"text": "The same draft", "attempts": state["attempts"] + 1}

    builder = StateGraph(Draft).add_node(write).add_node("review", lambda _: {})
    builder.add_edge(START, "write").add_edge("write", "review").add_edge("review", "write")
    with suppress(GraphRecursionError, ConnectionError):
        chats.run(builder, {"attempts": 0}, limit=25)
    (loop,) = [finding for finding in chats.findings() if finding.check == "loop"]
    assert loop.severity == "problem"
    assert ("quota used up" in loop.message, "recursion limit" in loop.message) == (fails, not fails)
