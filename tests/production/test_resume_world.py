"""A resume runs in the world that its preflight checked, or not at all. Effects are lines in a file."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.dashboard import Installation
from tests.support.servers import wait_for
from tests.support.team import approved, reached

AGENT = """
import os, time
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict
from pydantic import BaseModel
from langgraph.graph import START, StateGraph
from agentdebug.sdk import Ledger

ledger = Ledger(os.environ["LEDGER"])
BOOK = Path(os.environ["BOOK"])

class State(TypedDict, total=False):
    order: str

@dataclass
class Context:
    account: str = "house"

def effect(what):
    with BOOK.open("a") as book:
        book.write(what + " ")

def slowly(state):
    while BOOK.with_suffix(".hang").exists():
        BOOK.with_suffix(".reached").touch()
        time.sleep(0.02)
    return state["order"]

@ledger.operation(key="order")
def refund(order):
    effect("refund")

@ledger.operation(key=slowly)
def one_operation(state):
    effect("refund")

def refund_and_mail(state):
    refund(state["order"])
    effect("mail")
    slowly(state)

def graph_of(node, **options):
    builder = StateGraph(State, **options).add_node("act", node).add_edge(START, "act")
    return builder.compile(interrupt_before=["act"])

refunds, mails, whole = graph_of(lambda s: refund(s["order"])), graph_of(refund_and_mail), graph_of(one_operation)
accounts = graph_of(lambda s, runtime: effect((runtime.context or Context()).account), context_schema=Context)

class Tagged(BaseModel):
    order: str
    tags: list[str] = []

tagged = StateGraph(Tagged).add_node("tag", lambda s: {"tags": ["a", None]}).add_edge(START, "tag")
tagged = tagged.add_node("tell", lambda s: effect("+".join(s.tags))).add_edge("tag", "tell").compile()
"""
START = """
import contextlib, sys, agent, pydantic
from tests.support.orders import saver_at
with saver_at(sys.argv[1]) as saver, contextlib.suppress(pydantic.ValidationError):
    agent.refund("A-1")
    config = {"configurable": {"thread_id": "t"}, "metadata": {"graph_id": sys.argv[2]}}
    getattr(agent, sys.argv[2]).copy({"checkpointer": saver}).invoke({"order": sys.argv[3]}, config)
"""


class World:
    """Order A-1 has been refunded, and the thread waits before its only node."""

    def __init__(self, folder, graph, order="A-1", url=None, ledger=None):
        self.folder, self.url = folder, url or str(folder / "threads.sqlite")
        (folder / "agent").mkdir()
        (folder / "agent/agent.py").write_text(AGENT)
        self.env = {"LEDGER": ledger or self.url, "BOOK": str(folder / "book")}
        path = os.pathsep.join([str(folder / "agent"), os.getcwd()])
        env = {**os.environ, **self.env, "PYTHONPATH": path}
        subprocess.run([sys.executable, "-B", "-c", START, self.url, graph, order], cwd=folder, env=env, check=True)
        self.declare(**{graph: graph})

    def declare(self, **graphs):
        listed = ", ".join(f'"{name}": "./agent.py:{graph}"' for name, graph in graphs.items())
        (self.folder / "agent/langgraph.json").write_text(f'{{"graphs": {{{listed}}}}}')

    @contextmanager
    def served(self, *options, **env):
        given = ["--project", "agent", "--allow-writes", "--env", "LEDGER=none", "--env", "BOOK=none", *options]
        with Installation(self.folder, **{**self.env, **env}).serving("serve", self.url, *given) as self.dashboard:
            yield self.dashboard.api("operator"), self.dashboard.api("approver")

    @property
    def effects(self):
        return (self.folder / "book").read_text().split()


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def test_it_does_not_run_with_another_ledger(backend, request, tmp_path):
    server = backend == "postgres" and request.getfixturevalue("postgres")
    world = World(tmp_path, "refunds", url=server and server.create(), ledger=None if server else "threads.sqlite")
    other = server.create() if server else "threads.sqlite"  # which is then in the project's folder
    with world.served(LEDGER=other) as (operator, approver):
        resume = approver.approve("resumes", operator.create("resumes", thread_id="t"))
    assert (resume["state"], world.effects) == ("refused", ["refund"])
    assert "not the one that was checked" in resume["message"]
    assert not (tmp_path / "agent/threads.sqlite").exists()

    with world.served(LEDGER=world.url) as (operator, approver):
        assert approver.approve("resumes", operator.create("resumes", thread_id="t"))["state"] == "finished"
    assert world.effects == ["refund"]

    unchecked = {**os.environ, **world.env, "LEDGER": other}
    subprocess.run(
        [sys.executable, "-B", "-c", "import agent; agent.refund('A-1')"], cwd=tmp_path / "agent", env=unchecked
    )
    assert world.effects == ["refund"] * 2


@pytest.mark.full
def test_another_graph_neither_resumes_nor_repairs_it(tmp_path):
    world = World(tmp_path, "refunds")
    world.declare(refunds="refunds", mails="mails")
    with world.served("--graph", "mails") as (operator, _):
        repair = operator.create("repairs", thread_id="t", set={"order": "B"}, reason="typo")
        for record in (operator.create("resumes", thread_id="t"), repair):
            assert record["state"] == "refused"
            assert "written by the graph 'refunds'" in record["message"]


def test_it_runs_with_the_context_that_the_approver_saw(tmp_path):
    world = World(tmp_path, "accounts")
    with world.served() as (operator, approver):
        assert "takes a runtime context" in operator.create("resumes", thread_id="t")["message"]
        assert "no field `acount`" in operator.create("resumes", thread_id="t", context={"acount": "x"})["message"]
        assert "Left at the default: `account`" in str(operator.create("resumes", thread_id="t", context={}))
        resume = operator.create("resumes", thread_id="t", context={"account": "${HOME}"})
        assert resume["preflight"]["context"] == {"account": "${HOME}"}
        assert approver.approve("resumes", resume)["state"] == "finished"
    assert world.effects == ["refund", "${HOME}"]


@pytest.mark.full
def test_a_batch_carries_a_context_for_each_thread(tmp_path):
    world, asked = (
        World(tmp_path, "accounts"),
        {"source": "default", "action": "resume", "reason": "x", "thread_ids": ["t"]},
    )
    with world.served() as (operator, approver):
        operator.post("batches", 400, **asked, contexts={"other": {}})
        assert reached(operator, "batches", operator.post("batches", 201, **asked), "refused")
        made = operator.post("batches", 201, **asked, contexts={"t": {"account": "acme"}}, include_uncertain=True)
        batch = reached(operator, "batches", made, "proposed")
        assert "acme" in world.dashboard.session().get(f"{world.dashboard.url}/batches/{batch['id']}").text
        approved(approver, "batches", batch, "finished")
    assert world.effects == ["refund", "acme"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("graph", "ending", "effects"),
    [("mails", "held", ["refund", "mail"]), ("whole", "finished", ["refund"])],
)
def test_after_a_kill_it_goes_on_only_if_every_effect_is_known(graph, ending, effects, tmp_path):
    world = World(tmp_path, graph, order="B-2")
    (tmp_path / "book.hang").touch()
    with world.served() as (operator, approver):
        resume = operator.create("resumes", thread_id="t")
        approver.post(f"resumes/{resume['id']}/approve", digest=resume["digest"])
        wait_for((tmp_path / "book.reached").exists)
        world.dashboard.process.kill()
    with world.served() as (operator, _):
        (tmp_path / "book.hang").unlink()
        assert operator.settled("resumes", resume)["state"] == ending
    assert world.effects[1:] == effects


@pytest.mark.full
def test_a_state_that_fails_its_schema_is_repaired_and_resumed(tmp_path):
    world = World(tmp_path, "tagged")
    with world.served() as (operator, approver):
        repair = operator.create("repairs", thread_id="t", set={"tags[1]": "b"}, reason="no None")
        assert approver.approve("repairs", repair)["state"] == "applied"
        assert approver.approve("resumes", operator.create("resumes", thread_id="t"))["state"] == "finished"
    assert world.effects == ["refund", "a+b"]


@pytest.mark.full
def test_a_secret_of_its_context_is_masked_where_the_thread_repeats_it(tmp_path):
    world = World(tmp_path, "accounts")
    code = tmp_path / "agent/agent.py"
    code.write_text(
        code.read_text().replace("effect((runtime.context or Context()).account)", "int(runtime.context.account)")
    )
    (tmp_path / "agentdebug.toml").write_text('[masking]\nkeys = ["account"]')
    with world.served() as (operator, approver):
        resume = approver.approve("resumes", operator.create("resumes", thread_id="t", context={"account": "q7Zp4Lm9"}))
        wait_for(lambda: "invalid literal" in str(operator.get("inbox")), what="the index to examine the error")
        lists = [operator.get("inbox"), operator.get("sources/default/threads")]
        shown = str([resume, operator.get("sources/default/history", id="t"), *lists])
        found = operator.get("sources/default/threads", q="q7Zp4Lm9")["threads"]
    assert ("invalid literal" in shown, "q7Zp4Lm9" in shown, found) == (True, False, [])
