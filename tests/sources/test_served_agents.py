"""The example agents, run by a real Aegra with their loopback model and back office, and forked from its API."""

import json
import shutil

import pytest

from tests.sources import scenario, servers
from tests.support import agents as support
from tests.support.dashboard import Installation

pytestmark = pytest.mark.sources
NAMES = ["support", "billing", "travel", "triage", "research", "onboarding", "payout", "journal"]


@pytest.fixture(scope="module")
def served(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    project = shutil.copytree(support.PROJECT, folder / "project")
    graphs = json.loads((project / "langgraph.json").read_text())["graphs"]
    (project / "langgraph.json").write_text(
        json.dumps({"dependencies": ["."], "graphs": {n: graphs[n] for n in NAMES}})
    )
    with (
        support.agents(folder) as agents,
        servers.agent_server("aegra", project, folder, agents.env, postgres.create()) as url,
    ):
        for name in NAMES:
            given = support.SCENARIOS[name]
            for turn in given["turns"]:
                more = {"context": given["context"]} if "context" in given else {}
                configurable = given.get("configurable", {})
                scenario.Served(url, None).run(name, name, turn.get("input"), turn.get("resume"), configurable, **more)
        options = [*agents.options("support"), "--configurable", '{"default_role": "editor"}']
        with Installation(folder).serving("serve", url, *options) as dashboard:
            yield agents, dashboard.api()


@pytest.mark.parametrize("name", NAMES)
def test_a_fork_of_any_step_ends_as_its_source_did_without_an_effect(name, served):
    agents, api = served
    effects, thread = agents.effects(), api.get("sources/default/thread", id=name)
    assert effects["effects/refund"] == 1
    assert (thread["status"], [f for f in thread["findings"] if f["severity"] == "problem"]) == ("done", [])
    ended = []
    for step in api.get("sources/default/history", id=name)["steps"]:
        fork = api.create("forks", thread_id=name, at=step["checkpoint_id"], follow=True)
        ended.append((step["step"], fork["state"], fork["message"], fork["same_as_source"], fork["divergence"]))
    assert [end for end in ended if end[1:] != ("finished", "", True, None)] == []
    assert agents.effects() == effects
