"""Agents that know nothing of agentdebug."""

import subprocess
import sys

import pytest

from tests.support import agents as support
from tests.support.dashboard import Installation
from tests.support.stores import FIXTURES


@pytest.fixture
def agents(tmp_path):
    with support.agents(tmp_path) as made:
        yield made


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def recorded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    url = request.getfixturevalue("postgres").create() if request.param == "postgres" else folder / "threads.sqlite"
    with support.agents(folder) as made:
        made.record(url)
        yield made, url, Installation(folder)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_the_support_agent_is_browsed_forked_and_repaired(backend, agents, installation, request):
    url = request.getfixturevalue("postgres").create() if backend == "postgres" else agents.folder / "threads.sqlite"
    agents.record(url, "support")
    before = agents.effects()
    assert before["effects/refund"] == 1
    with installation.serving("serve", url, "--allow-writes", *agents.options("support")) as dashboard:
        operator, approver = dashboard.api("operator"), dashboard.api("approver")
        page = dashboard.session().get(f"{dashboard.url}/sources/default/thread?id=support-1&tab=conversation").text
        assert "Orders A-1 and A-2 arrived broken." in page
        assert "cents=1999" in page

        steps = operator.get("sources/default/history", id="support-1")["steps"]
        refunding = next(step["checkpoint_id"] for step in steps if step["next"] == ["tools"])
        replay = operator.create("forks", thread_id="support-1", at=refunding, follow=True)
        assert (replay["state"], replay["same_as_source"]) == ("finished", True)
        edit = {"messages[-1].tool_calls[0].args.cents": 500}
        fork = operator.create("forks", thread_id="support-1", at=refunding, set=edit)
        assert [(ask["name"], ask["request"]["cents"]) for ask in fork["asks"]] == [("issue_refund", 500)]
        assert agents.effects() == before

        values = {"tier": "silver", "messages[-1]": {"$message": "human", "content": "Is it there yet?"}}
        repair = operator.create("repairs", thread_id="support-1", set=values, as_node="tools", reason="a lost turn")
        assert approver.approve("repairs", repair)["state"] == "applied"
        assert agents.effects() == before
        assert approver.approve("resumes", operator.create("resumes", thread_id="support-1"))["state"] == "finished"
        state = operator.get("sources/default/state", id="support-1")["value"]
    assert (state["tier"], [message["$message"] for message in state["messages"][-2:]]) == ("silver", ["human", "ai"])
    after = agents.effects()
    assert [after[name] - before[name] for name in before if "effects" not in name] == [1]  # the model's one reply
    assert after["effects/refund"] == 1


def test_healthy_threads_get_no_problem(recorded):
    agents, url, installation = recorded
    findings = installation.json("doctor", url, *agents.options("concierge"))
    assert [finding for finding in findings if finding["severity"] == "problem"] == []
    assert "code-unchecked" not in {finding["check"] for finding in findings}
    assert len(installation.json("threads", url, "--status", "done")) == len(support.SCENARIOS)


@pytest.mark.full
@pytest.mark.parametrize("name", support.SCENARIOS)
def test_a_fork_of_any_step_ends_as_its_source_did_without_an_effect(name, recorded):
    agents, url, installation = recorded
    before = agents.effects()
    for step in installation.json("history", url, f"{name}-1"):
        fork = installation.json(
            "fork", url, f"{name}-1", "--at", step["checkpoint_id"], "--follow", *agents.options(name)
        )
        assert (fork["outcome"], fork["same_as_source"]) == ("finished", True), (step["step"], fork)
    assert agents.effects() == before


def test_in_a_fleet_only_the_failed_and_the_stalled_get_a_problem(site, tmp_path):
    sizes = ["--threads", "150", "--long-checkpoints", "60", "--chatty-checkpoints", "60", "--fat-mb", "1"]
    subprocess.run([sys.executable, FIXTURES / "make_fleet.py", tmp_path / "fleet.db", *sizes], check=True)
    site.serve(tmp_path / "fleet.db")

    def listed(**query):
        return {thread["thread_id"] for thread in site.api("threads", limit=1000, **query)["threads"]}

    troubled = {thread for group in site.get("/api/v1/inbox").json()["groups"] for thread in listed(group=group["id"])}
    assert listed(metadata="scenario=recovered") and listed(status="interrupted")
    assert troubled == listed(metadata="scenario=failed") | listed(metadata="scenario=stalled")
    assert listed(status="failed") == listed(metadata="scenario=failed") != set()
