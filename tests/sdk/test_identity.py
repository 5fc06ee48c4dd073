"""One operation through kills, retries and rollbacks. The provider's book is the judge."""

import os
import signal

import psutil
import pytest

from tests.support.payments import FINISHED, HELD, KILLED, POINTS
from tests.support.servers import wait_for

# The shape, what is done once it has run, the charges wanted, and how its last process ends.
CASES = {
    "a retry policy": ("retry", [], 1, FINISHED),
    "an interrupt": ("ask", ["answer"], 1, FINISHED),
    "an interrupt in a subgraph": ("inner ask", ["answer"], 1, FINISHED),
    "an edit": ("ask", ["edit", "answer"], 1, FINISHED),
    "a replay": ("once", ["replay 1"], 1, FINISHED),
    "a resume at the head's id": ("ask", ["answer at head"], 1, FINISHED),
    "a rollback with a new call id": ("agent", ["replay 0"], 1, FINISHED),
    "three loop turns": ("loop", [], 3, FINISHED),
    "three Sends": ("send", [], 3, FINISHED),
    "a loop that is replayed": ("loop", ["replay 0", "replay 1"], 3, FINISHED),
    "two equal calls in a node": ("twice", ["replay 0"], 2, FINISHED),
    "two equal tool calls": ("agent twice", ["replay 0"], 2, FINISHED),
    "two Sends into a loop": ("send loop", [], 6, FINISHED),
    "an edit above a subgraph": ("inner ask", ["edit", "answer"], 1, FINISHED),
    "a retry around a subgraph": ("inner retry", [], 1, HELD),
    "a retry around a @task": ("task retry", [], 1, HELD),
    "one subgraph called twice": ("inner twice", [], 1, HELD),
    "a second turn": ("agent", ["again"], 2, FINISHED),
}
OTHER_MODES = [pytest.param(mode, marks=pytest.mark.full) for mode in ("async", "exit")]


@pytest.mark.parametrize("durability", ["sync", *OTHER_MODES])
@pytest.mark.parametrize("case", CASES)
def test_after_a_kill_and_then(case, durability, agent):
    shape, actions, wanted, ending = CASES[case]
    if durability == "exit" and any("replay" in action for action in actions):
        actions = []  # no earlier step is saved
    life, charges = agent(shape, durability=durability)
    assert life.run(kill=("after", 1)) == KILLED
    endings = [life.run(action) for action in ["go on", *actions]]
    assert (charges(), endings[-1]) == (wanted, ending)


def test_a_rollback_that_rewords_the_call_is_held(agent):
    life, charges = agent("agent")
    assert [life.run(kill=("after", 1)), life.run(), life.run("replay 0", memo="the rent")] == [KILLED, FINISHED, HELD]
    assert charges() == 1


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize(
    "support", ["keys", *(pytest.param(s, marks=pytest.mark.full) for s in ("lookup", "neither", "unguarded"))]
)
def test_a_kill_at_the_second_of_three_payments(support, point, durability, agent):
    life, charges = agent("loop", support=support, durability=durability)
    assert life.run(kill=(point, 2)) == KILLED
    outcome = life.run(), charges()
    if support == "unguarded":
        assert outcome[1] > 3 or point == "before"
    elif support == "keys" or point == "recorded" or (support, point) == ("lookup", "after"):
        assert outcome == (FINISHED, 3)
    else:
        assert outcome == (HELD, 1 if point == "before" else 2)


def test_without_the_ledger_the_same_kill_charges_twice(agent):
    life, charges = agent("once", support="unguarded")
    assert (life.run(kill=("after", 1)), life.run(), charges()) == (KILLED, FINISHED, 2)


@pytest.mark.parametrize("support", ["keys", "lookup", "neither"])
def test_a_frozen_worker_that_wakes_and_a_racing_one_make_one_effect(support, agent):
    life, charges = agent("once", support=support)
    frozen = life.start(kill=("before", 1), signal=signal.SIGSTOP)
    wait_for(lambda: psutil.Process(frozen.pid).status() == "stopped")
    racers = [life.start(), life.start()]
    for process in racers:
        process.join()
    os.kill(frozen.pid, signal.SIGCONT)
    frozen.join()
    assert {process.exitcode for process in racers} == {FINISHED if support == "keys" else HELD}
    assert (frozen.exitcode, charges()) == (FINISHED, 1)
