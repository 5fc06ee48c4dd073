"""The hundredfold refund, found and mended through the official client and a copy of the demo's agent."""

import json
import subprocess

import pytest

from tests.support.dashboard import Installation
from tests.support.mcp import Mcp

pytestmark = pytest.mark.full
THREAD = {"thread_id": "support-1030"}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("demo")).serving("demo", "--project", "agent") as served:
        yield served.indexed()


def test_the_cause_is_found_proved_fixed_replayed_and_proposed(demo):
    mcp, folder = Mcp(demo.url, demo.api("operator").token), demo.installation.folder
    book = folder / "home/shop/refunds.jsonl"
    paid = book.read_text()
    assert [t["thread_id"] for t in mcp.call("list_threads", check="invariant")["data"]["threads"]] in (
        [],
        ["support-1030"],
    )
    assert "cents=420000" in "\n".join(mcp.call("show_thread", source="shop", **THREAD)["data"])
    suspect = mcp.call("why", **THREAD)["data"]["suspects"][0]
    assert (suspect["kind"], suspect["step"]) == ("wrong_effect", 3)
    assert (
        "totals in cents" in mcp.call("trace", **THREAD, path=suspect["path"])["data"]["values"][0]["resembles"]["text"]
    )

    edits = {suspect["path"]: 4200, "refund.cents": 4200}
    fork = mcp.waited("fork", mcp.call("fork", **THREAD, at=3, set=edits, fakes={"issue_refund": "Refunded."}))
    fork = mcp.call("answer_fork", fork_id=fork["fork_id"], answers={fork["data"]["asks"][0]["key"]: "Done."})
    assert mcp.waited("fork", fork)["state"] == "finished"
    assert mcp.call("get_state", thread_id=fork["fork_id"], path="refund.cents")["data"]["value"] == 4200

    code = folder / "agent/refunds.py"
    fixed = code.read_text().replace('str(cents) if order_id[0] == "B" else ', "").replace(", totals in cents", "")
    code.write_text(fixed)
    replay = mcp.waited("replay", mcp.call("replay"))["data"]
    assert ([it["thread_id"] for it in replay["not_the_same"]], replay["verdicts"]["same"]) == (["support-1030"], 36)

    command = mcp.call("export_test", fork_id=fork["fork_id"])["data"]["command"]
    env = {**demo.installation.env, "AGENTDEBUG_TOKEN": demo.api("operator").token, "no_proxy": "*"}
    subprocess.run(command, shell=True, check=True, cwd=code.parent, env=env)
    (case,) = code.parent.glob("fork_*.json")
    assert json.loads(case.read_text()) == json.loads(
        mcp.call("export_test", fork_id=fork["fork_id"], inline=True)["data"]["files"][case.name]
    )
    demo.installation.run("test", case, "--project", code.parent)

    repair = mcp.waited("repair", mcp.call("propose_repair", **THREAD, fork=fork["fork_id"], reason="Cents, not euros"))
    assert repair["state"] == "proposed" and demo.session().get(repair["url"]).status_code == 200
    assert (
        demo.api().get("sources/shop/state", id="support-1030", path="refund.cents")["value"],
        book.read_text(),
    ) == (420000, paid)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_old_and_new_clients_get_tools_that_never_approve_settle_or_reveal(demo, mode):
    tools = Mcp(demo.url, demo.api("admin").token, mode=mode).tools()
    assert {tool.name for tool in tools} == {
        *("list_threads", "show_thread", "get_state", "diff", "trace", "why"),
        *("fork", "answer_fork", "replay", "bisect", "export_test", "propose_repair", "get_status"),
    }
    assert all(tool.description and "reveal" not in json.dumps(tool.input_schema) for tool in tools)


def test_a_bisection_runs_on_the_workers(demo):
    (demo.installation.folder / "agent/checks.py").write_text(
        "def has_risk(state):\n    return state['refund']['risk'] < 0.2\n"
    )
    mcp = Mcp(demo.url, demo.api("operator").token)
    asked = {"thread_id": "support-1006", "like": "support-1008", "check": "checks.py:has_risk", "at": 3}
    found = mcp.waited("bisection", mcp.call("bisect", **asked))
    assert found["data"]["culprit"]["paths"] == ["customer.earlier_refunds"]


def test_a_refusal_is_audited(demo):
    assert "It takes the operator role to start a replay," in Mcp(demo.url, demo.api("viewer").token).refusal("replay")
    assert [entry["attempt"] for entry in demo.api().get("audit", action="denied")] == ["start a replay"]
