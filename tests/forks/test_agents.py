"""Agents that know nothing of agentdebug."""

import subprocess
import sys

import pytest

from tests.support import agents as support
from tests.support.dashboard import Installation
from tests.support.installs import installed
from tests.support.stores import FIXTURES

OLD_AGENTS = ["support", "travel", "triage", "digest", "onboarding", "payout"]
OLD_PACKAGES = [
    *("langgraph==0.6.11", "langgraph-checkpoint-sqlite==2.0.11", "aiosqlite<0.22"),
    *("langchain-openai<0.4", "langchain-anthropic<0.4", "requests"),
]


@pytest.fixture
def agents(tmp_path):
    with support.agents(tmp_path) as made:
        yield made


@pytest.fixture(
    scope="module", params=["sqlite", *(pytest.param(kind, marks=pytest.mark.full) for kind in ("postgres", "0.6"))]
)
def recorded(request, tmp_path_factory):
    folder, python, names = tmp_path_factory.mktemp("agents"), sys.executable, list(support.SCENARIOS)
    url = request.getfixturevalue("postgres").create() if request.param == "postgres" else folder / "threads.sqlite"
    if request.param == "0.6":
        python, names = installed(folder, *OLD_PACKAGES) / "python", OLD_AGENTS
    with support.agents(folder) as made:
        made.record(url, *names, python=python)
        made.write_config(url, python)
        with Installation(folder).serving("serve") as dashboard:
            yield made, dashboard, names


@pytest.mark.parametrize("backend", [pytest.param("sqlite", marks=pytest.mark.full), "postgres"])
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
    _, dashboard, names = recorded
    findings = dashboard.installation.json("doctor", "concierge")
    assert [finding for finding in findings if finding["severity"] == "problem" or "code" in finding["check"]] == []
    assert len(dashboard.installation.json("threads", "default", "--status", "done")) == len(names)


def test_they_replay_as_the_same(recorded):
    agents, dashboard, names = recorded
    before = agents.effects()
    results = dashboard.installation.json("replay", "concierge")
    assert ([result["verdict"] for result in results], agents.effects()) == (["same"] * len(names), before), results


@pytest.mark.full
@pytest.mark.parametrize("name", support.SCENARIOS)
def test_a_fork_of_any_checkpoint_ends_as_its_source_did_without_an_effect(name, recorded):
    agents, dashboard, names = recorded
    if name not in names:
        pytest.skip("It needs a newer LangChain")
    api, source, thread = dashboard.api(), "concierge" if name == "concierge" else "default", f"{name}-1"

    def histories():
        namespaces = ["", *api.get(f"sources/{source}/thread", id=thread)["namespaces"]]
        return [
            step
            for ns in namespaces
            for step in api.get(f"sources/{source}/history", id=thread, ns=ns, values=True)["steps"]
        ]

    effects, steps = agents.effects(), histories()
    forks = [
        api.post("forks", 201, source=source, thread_id=thread, at=step["checkpoint_id"], follow=True) for step in steps
    ]
    ended = [api.settled("forks", fork) for fork in forks]
    assert [
        fork
        for fork in ended
        if (fork["state"], fork["same_as_source"], fork["divergence"]) != ("finished", True, None)
    ] == []
    assert (agents.effects(), histories()) == (effects, steps)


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
