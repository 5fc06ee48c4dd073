"""A DeltaChannel shows its real value or its updates, and only a real value is ever reviewed or written."""

import pytest

from agentdebug.errors import BadInput
from checkpoints.threads import rebuilding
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


def real_history(shop, graph="graph", ns=""):
    with shop.imported() as module, shop.saver() as saver:
        compiled = getattr(module, graph).compile(saver)
        config = {"configurable": {"thread_id": "t", "checkpoint_ns": ns}}
        return [state.values for state in compiled.get_state_history(config)]


def said(messages):
    return [dict(message)["content"] for message in messages]


def test_with_a_project_every_step_has_the_value_that_langgraph_gives(site, shop, monkeypatch):
    monkeypatch.setattr(rebuilding, "_NEIGHBOURS", 8)
    shop.write(AGENT).record(*TURNS)
    site.serve(shop.store, project=str(shop.folder), graph="agent.py:graph")
    steps = site.api("history", id="t", values=True)["steps"]
    wanted = [(values["refunded"], said(values["messages"])) for values in real_history(shop)]
    assert [(s["values"].get("refunded", {}), said(s["values"].get("messages", []))) for s in steps] == wanted
    assert wanted[0] == ({"a": 700, "b": 35}, ["turn 5", "turn 6"])
    assert site.api("diff", id="t")[0] == {"kind": "changed", "path": "refunded.a", "old": 600, "new": 700}


@pytest.mark.parametrize("code", ["none", "broken"])
def test_without_code_that_loads_it_shows_the_updates(site, shop, code):
    shop.write(AGENT).record(*TURNS)
    shop.change("def refund(", "raise ImportError\ndef refund(")
    site.serve(shop.store, **({"project": str(shop.folder), "graph": "agent.py:graph"} if code == "broken" else {}))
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
            shop.fork(at=None, set={"refunded[0].a": 1})


def test_a_fork_edits_and_compares_real_values(shop):
    shop.options["graph"] = "agent.py:graph"
    shop.write(AGENT).record(*TURNS[:3])
    fork = shop.fork(at=6, set={"refunded.b": 7})
    assert fork["values"]["refunded"] == {"a": 300, "b": 12}
    assert [edit["path"] for edit in fork["edits"]] == ["refunded.b"]
    assert shop.export(fork)() == []
    assert shop.verdict() == "same"


@pytest.mark.full
def test_a_subgraph_has_its_own_values(site, shop):
    shop.write(AGENT).record(*TURNS[:2], graph="outer")
    site.serve(shop.store, project=str(shop.folder), graph="agent.py:outer")
    for ns in site.api("thread", id="t")["namespaces"]:
        head = site.api("history", id="t", ns=ns, values=True)["steps"][0]
        assert head["values"]["refunded"] == real_history(shop, "outer", ns)[0]["refunded"]


@pytest.mark.full
def test_a_review_and_an_undo_use_the_real_value(shop, tmp_path):
    shop.write(AGENT).record(*TURNS[:3])
    options = ("--project", shop.folder, "--graph", "agent.py:graph", "--allow-writes")
    with Installation(tmp_path).serving("serve", shop.store, *options) as dashboard:
        operator, approver = dashboard.api("operator"), dashboard.api("approver")
        repair = operator.create("repairs", thread_id="t", set={"refunded.b": 7}, reason="b is wrong")
        assert repair["changes"] == [{"kind": "changed", "path": "refunded.b", "old": 15, "new": 7}]
        approver.approve("repairs", repair)
        shop.change('{"a": 100, "b": 5}', '{"a": 100}')
        shop.record(TURNS[3])
        approver.approve("repairs", operator.settled("repairs", operator.post(f"repairs/{repair['id']}/undo", 201)))
        assert real_history(shop)[0]["refunded"] == {"a": 400, "b": 15}
        shop.change("def refund(", "raise ImportError\ndef refund(")
        assert operator.get(f"repairs/{repair['id']}")["changes"] == repair["changes"]
