"""The same scenario on every source that LangGraph writes."""

import uuid

import pytest
import requests

from checkpoints.history.queries.entries import entries
from checkpoints.history.subgraphs import node_path
from tests.sources import scenario
from tests.sources.contract import Contract, Sample
from tests.sources.scenario import DONE, EDITED, FAILED, LONG, WAITING
from tests.support.dashboard import Installation
from tests.support.stores import store_at

HEAVY = [pytest.param(kind, marks=pytest.mark.sources) for kind in ("mongodb", "redis", "aegra", "langgraph-dev")]
OTHERS = [pytest.param("postgres", marks=pytest.mark.full), *HEAVY]
SERVED = ("aegra", "langgraph-dev")


class TestContract(Contract):
    @pytest.fixture(params=["sqlite", *OTHERS])
    def sample(self, request, recorded):
        return Sample(recorded(request.param).url, scenario.STATUSES)


def story(url, thread_id):
    """Returns each namespace's steps, with their tasks, states and changes. Ids become places in the timeline."""
    told = {}
    with store_at(url).read() as reader:
        for ns in ["", *reader.rows.subgraphs(thread_id)]:
            steps = reader.timeline(thread_id, ns, 2**20)
            places = {step.id: number for number, step in enumerate(steps)}
            told[*node_path(ns),] = found = []
            for step, entry in zip(steps, entries(reader, [step.header for step in steps], values=True), strict=True):
                ref, parent = step.header.ref, step.header.parent_id
                changes = reader.states.between(parent and ref._replace(id=parent), ref).changes
                tasks = [
                    (task.name, task.send_index, task.state, task.error, [asked.value for asked in task.questions])
                    for task in step.tasks
                ]
                found.append(
                    {
                        **{key: entry[key] for key in ("step", "source", "values")},
                        "parent": places.get(parent),
                        "next": sorted(entry["next"]),
                        "tasks": sorted(tasks, key=str),
                        "changes": sorted((change.as_json() for change in changes), key=lambda c: c["path"]),
                    }
                )
    return told


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("thread_id", scenario.STATUSES)
def test_the_timeline_and_the_diffs_are_those_of_sqlite(kind, thread_id, recorded):
    expected = story(recorded("sqlite").url, thread_id)
    assert len(expected[()]) > (scenario.TICKS if thread_id == LONG else 4)
    if kind == "redis" and thread_id == FAILED:
        tasks = expected[()][0]["tasks"]
        assert tasks[1][3] == "ConnectionError('mail server down')"
        tasks[1] = (*tasks[1][:3], "ConnectionError(<the Redis saver does not keep the message>)", [])
    for step in expected[()] if kind == "langgraph-dev" else ():  # its history leaves out a node that a join started
        if step["next"] == ["ship"]:
            step.update(next=["(unnamed)"], tasks=[("(unnamed)", None, "finished", None, [])])
    assert story(recorded(kind).url, thread_id) == expected


@pytest.fixture(scope="module", params=[pytest.param("sqlite", marks=pytest.mark.full), *OTHERS])
def forking(request, recorded, tmp_path_factory):
    """The sandbox is given the real book, so that only its containment keeps a fork from writing there."""
    agent = recorded(request.param)
    options = ["--project", scenario.PROJECT, "--env", f"PARCELS_BOOK={agent.book}", "--allow-weak-sandbox"]
    with Installation(tmp_path_factory.mktemp("forking")).serving("serve", agent.url, *options) as dashboard:
        yield agent, dashboard.api()


def test_a_fork_of_any_step_ends_as_its_source_did_without_an_effect(forking):
    agent, api = forking
    book, before = agent.book.read_text(), story(agent.url, DONE)
    assert book.count("charge 80") == 3  # outside the sandbox, the same code does write
    final = api.get("sources/default/state", id=DONE)["value"]
    for ns in ["", *api.get("sources/default/thread", id=DONE)["namespaces"]]:
        for step in api.get("sources/default/history", id=DONE, ns=ns)["steps"]:
            fork = api.create("forks", thread_id=DONE, at=step["checkpoint_id"], follow=True)
            assert fork["state"] == "finished", (step["next"], fork)
            assert api.get("sources/sandbox/state", id=fork["id"])["value"] == final, step["next"]
    assert (agent.book.read_text(), story(agent.url, DONE)) == (book, before)


def test_an_edit_reaches_the_code_but_not_the_world(forking):
    agent, api = forking
    book = agent.book.read_text()
    fork = api.create("forks", thread_id=WAITING, set={"cents": 5})
    assert [ask["request"] for ask in fork["asks"]] == [{"cents": 5}]
    api.post(f"forks/{fork['id']}/answer", answers={fork["asks"][0]["key"]: "yes"})
    fork = api.settled("forks", fork)
    assert fork["state"] == "finished"  # it wrote to a copy of the book
    assert next(step for step in fork["steps"] if step["node"] == "charge")["blocked"]
    assert agent.book.read_text() == book


def test_the_doctor_and_a_replay_hold_it_against_the_code(forking, installation):
    agent, _ = forking
    options = ["--project", scenario.PROJECT, "--env", f"PARCELS_BOOK={agent.book}", "--allow-weak-sandbox"]
    findings = installation.json("doctor", agent.url, *options, status=1)
    problems = [(finding["thread_id"], finding["node"]) for finding in findings if finding["severity"] == "problem"]
    assert problems == [(FAILED, "notify")]
    results = installation.json("replay", agent.url, *options)
    assert [result["verdict"] for result in results] == ["same"] * len(scenario.STATUSES), results


@pytest.mark.parametrize("kind", [kind for kind in HEAVY if kind.values[0] not in SERVED])
def test_a_task_that_is_due_has_the_id_that_langgraph_gives_it(kind, recorded):
    with recorded(kind).graph(EDITED, "parcel") as (graph, config), store_at(recorded(kind).url).read() as reader:
        theirs = [task.id for task in graph.get_state(config).tasks]
        assert [task.id for task in reader.head(EDITED).tasks] == theirs != []


@pytest.mark.sources
@pytest.mark.parametrize("kind", SERVED)
def test_a_fork_from_json_gets_the_types_of_the_schema_and_keeps_a_wrong_value(kind, recorded, installation):
    agent, thread_id = recorded(kind), str(uuid.uuid4())
    agent.run(thread_id, "invoice", {"copies": "2"})
    options = ["--project", scenario.PROJECT, "--env", f"PARCELS_BOOK={agent.book}", "--allow-weak-sandbox"]
    try:
        with installation.serving("serve", agent.url, *options) as dashboard:
            api = dashboard.api()
            for step in api.get("sources/default/history", id=thread_id)["steps"][1:]:
                fork = api.create("forks", thread_id=thread_id, at=step["checkpoint_id"], follow=True)
                assert (fork["state"], fork["same_as_source"], fork["steps"][-1]["how"]) == ("finished", True, "ran")
                text = api.get("sources/sandbox/state", id=fork["id"], path="text")["value"]
                assert text == "2.20 on 02 January, '2' copies"
    finally:
        requests.delete(f"{agent.url}/threads/{thread_id}").raise_for_status()
