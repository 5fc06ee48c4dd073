"""A DeltaChannel shows its real value or its updates, and only a real value is ever reviewed or written."""

import pytest

from agentdebug.core.errors import BadInput
from checkpoints.threads import reducers
from tests.support.dashboard import Installation

AGENT = """
    from langgraph.channels import DeltaChannel

    def add_up(totals, writes):
        for write in writes:
            for key, cents in write.items():
                totals[key] = totals.get(key, 0) + cents
        return totals

    def latest_two(kept, writes):
        return [*kept, *(item for write in writes for item in write)][-2:]

    class Books(TypedDict):
        refunded: Annotated[dict, DeltaChannel(lambda old, writes: add_up(dict(old), writes), snapshot_frequency=5)]
        messages: Annotated[list, DeltaChannel(latest_two)]

    def refund(state):
        return {"refunded": {"a": 100, "b": 5}}

    graph = StateGraph(Books).add_node(refund).add_edge(START, "refund")
    outer = StateGraph(Books).add_node("inner", graph.compile()).add_edge(START, "inner")
"""
TURNS = [{"messages": [{"role": "user", "content": f"turn {n}", "id": str(n)}]} for n in range(7)]


def real_history(workshop, graph="graph", ns=""):
    with workshop.imported() as module, workshop.saver() as saver:
        compiled = getattr(module, graph).compile(saver)
        config = {"configurable": {"thread_id": "t", "checkpoint_ns": ns}}
        return [state.values for state in compiled.get_state_history(config)]


def said(messages):
    return [dict(message)["content"] for message in messages]


def test_with_a_project_every_step_has_the_value_that_langgraph_gives(site, workshop, monkeypatch):
    monkeypatch.setattr(reducers, "_NEIGHBOURS", 8)
    workshop.write(AGENT).record(*TURNS)
    site.serve(workshop.store, project=str(workshop.folder), graph="agent.py:graph")
    steps = site.api("history", id="t", values=True)["steps"]
    wanted = [(values["refunded"], said(values["messages"])) for values in real_history(workshop)]
    assert [(s["values"].get("refunded", {}), said(s["values"].get("messages", []))) for s in steps] == wanted
    assert wanted[0] == ({"a": 700, "b": 35}, ["turn 5", "turn 6"])
    assert site.api("diff", id="t")[0] == {"kind": "changed", "path": "refunded.a", "old": 600, "new": 700}


@pytest.mark.parametrize("code", ["none", "broken"])
def test_without_code_that_loads_it_shows_the_updates(site, workshop, code):
    workshop.write(AGENT).record(*TURNS)
    workshop.change("def refund(", "raise ImportError\ndef refund(")
    site.serve(
        workshop.store, **({"project": str(workshop.folder), "graph": "agent.py:graph"} if code == "broken" else {})
    )
    state = site.api("state", id="t")
    assert state["value"]["refunded"] == [{"a": 500, "b": 25}, {"a": 100, "b": 5}, {"a": 100, "b": 5}]
    assert len(state["value"]["messages"]) == 7
    assert state["caveats"] == {"refunded": "updates", "messages": "updates"}
    assert {change["caveat"] for change in site.api("diff", id="t")} == {"updates"}
    assert site.api("blame", id="t", path="refunded")[0]["caveat"] == "updates"
    for tab in ("state", "changes", "conversation"):
        assert "updates, not the value" in site.thread("t", tab=tab)
    for tab in ("state", "history"):
        assert "updates, not the value" in site.thread("t", tab=tab, path="refunded")
    assert site.api("thread", id="t")["findings"] == []
    if code == "broken":
        with pytest.raises(BadInput, match="refunded is a DeltaChannel"):
            workshop.fork(at=None, set={"refunded[0].a": 1})


def test_a_fork_edits_and_compares_real_values(workshop):
    workshop.options["graph"] = "agent.py:graph"
    workshop.write(AGENT).record(*TURNS[:3])
    fork = workshop.fork(at=6, set={"refunded.b": 7})
    assert fork["values"]["refunded"] == {"a": 300, "b": 12}
    assert [edit["path"] for edit in fork["edits"]] == ["refunded.b"]
    assert workshop.export(fork)() == []
    assert workshop.verdict() == "same"


@pytest.mark.full
def test_a_subgraph_has_its_own_values(site, workshop):
    workshop.write(AGENT).record(*TURNS[:2], graph="outer")
    site.serve(workshop.store, project=str(workshop.folder), graph="agent.py:outer")
    for ns in site.api("thread", id="t")["namespaces"]:
        head = site.api("history", id="t", ns=ns, values=True)["steps"][0]
        assert head["values"]["refunded"] == real_history(workshop, "outer", ns)[0]["refunded"]


@pytest.mark.full
def test_a_review_and_an_undo_use_the_real_value(workshop, tmp_path):
    workshop.write(AGENT).record(*TURNS[:3])
    options = ("--project", workshop.folder, "--graph", "agent.py:graph", "--allow-writes")
    with Installation(tmp_path).serving("serve", workshop.store, *options) as dashboard:
        operator, approver = dashboard.api("operator"), dashboard.api("approver")
        repair = operator.create("repairs", thread_id="t", set={"refunded.b": 7}, reason="b is wrong")
        assert repair["changes"] == [{"kind": "changed", "path": "refunded.b", "old": 15, "new": 7}]
        approver.approve("repairs", repair)
        workshop.change('{"a": 100, "b": 5}', '{"a": 100}')
        workshop.record(TURNS[3])
        approver.approve("repairs", operator.settled("repairs", operator.post(f"repairs/{repair['id']}/undo", 201)))
        assert real_history(workshop)[0]["refunded"] == {"a": 400, "b": 15}
        workshop.change("def refund(", "raise ImportError\ndef refund(")
        assert operator.get(f"repairs/{repair['id']}")["changes"] == repair["changes"]
