"""Forks of the `orders` agent."""

import socket

import pytest


def test_a_fork_runs_the_edit_and_leaves_production_alone(orders, operator):
    thread = orders.start("checkout", cents=0, guarded=True)
    before = orders.history(thread)
    assert "nothing to charge" in operator.create("forks", thread_id=thread)["message"]
    fork = operator.create("forks", thread_id=thread, set={"cents": 5})
    assert (fork["state"], fork["thread_id"]) == ("finished", thread)
    assert "code " in fork["revision"]
    assert fork["edits"] == [{"kind": "changed", "path": "cents", "new": 5}]
    assert [(step["node"], step["how"]) for step in fork["steps"]] == [("charge", "ran"), ("ship", "ran")]
    assert operator.get("sources/sandbox/state", id=fork["id"])["value"]["shipped"] is True
    assert (orders.history(thread), orders.effects(thread)) == (before, [])
    assert operator.get("sources/default/operations", q=thread) == []


def test_it_stops_at_a_question_and_can_be_forked_again(orders, operator):
    thread = orders.start("notes", notes=["opened"])
    fork = operator.create("forks", thread_id=thread)
    (ask,) = fork["asks"]
    assert (fork["state"], ask["request"]) == ("interrupted", "Who signs?")
    again = operator.create("forks", source="sandbox", thread_id=fork["id"], set={"notes[0]": "reopened"})
    for made, first in ((fork, "opened"), (again, "reopened")):
        operator.post(f"forks/{made['id']}/answer", answers={made["asks"][0]["key"]: "Ana"})
        assert operator.settled("forks", made)["state"] == "finished"
        assert operator.get("sources/sandbox/state", id=made["id"], path="notes")["value"] == [first, "draft", "Ana"]


def test_node_code_reaches_no_file_program_or_socket(orders, operator):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        given = {"folder": str(orders.folder), "port": listener.getsockname()[1]}
        thread = orders.start("reckless", armed=False, **given)
        start = orders.history(thread)[1].config["configurable"]["checkpoint_id"]
        fork = operator.create("forks", thread_id=thread, at=start, set={"armed": True})
        assert (fork["state"], fork["asks"][0]["kind"]) == ("needs_answer", "node")
        assert len(fork["steps"][0]["blocked"]) == 3
        assert orders.effects(thread) == []
        with pytest.raises(BlockingIOError):
            listener.accept()

        outside = orders.start("reckless", armed=True, **given)
        assert sorted(orders.effects(outside)) == ["file", "program"]
        listener.accept()[0].close()
