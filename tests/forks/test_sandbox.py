"""Forks of agents of every shape, experiments on them, and the sandbox's limits."""

import importlib
import json
import os
import shutil
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import psutil
import pytest
import requests
from langgraph.types import Command

from tests.support import agents as support
from tests.support.dashboard import Installation
from tests.support.orders import saver_at
from tests.support.servers import wait_for
from tests.support.stores import FIXTURES

KEY = "the-administrators-key"


@contextmanager
def endpoint(upstream):
    """A model that keeps what it is sent."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.append((self.headers["Authorization"] or self.headers["x-api-key"], body))
            answer = requests.post(upstream + self.path, json=body)
            self.send_response(401 if body["model"] == "forbidden" else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(f"bad key {KEY}".encode() if body["model"] == "forbidden" else answer.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", received
        server.shutdown()


def record(project, env):
    with (
        patch.dict(os.environ, env),
        patch.object(sys, "path", [str(project), *sys.path]),
        saver_at(project / "threads.db") as saver,
    ):
        shapes = importlib.import_module("shapes")
        graphs = {
            **vars(shapes),
            "factory": shapes.one_node("shout", lambda state: {"result": "HELLO"}).compile(),
            "connected": shapes.one_node("connect", lambda state: {"result": "ran"}).compile(),
        }
        for name in json.loads((project / "langgraph.json").read_text())["graphs"]:
            graph = graphs[name].copy({"checkpointer": saver})
            config = {"configurable": {"thread_id": name}, "metadata": {"graph_id": name}}
            text = "1" if name == "wild" else "hello"
            graph.invoke({"messages": [("user", text)]} if name in ("handover", "swarm") else {"text": text}, config)
            if name == "functional":
                graph.invoke(Command(resume=True), config)


class Sandbox:
    def __init__(self, dashboard, agents, received):
        self.dashboard, self.api, self.agents, self.received = dashboard, dashboard.api(), agents, received

    def request(self, thread, step=0, **body):
        steps = self.api.get("sources/default/history", id=thread)["steps"]
        at = next(entry["checkpoint_id"] for entry in reversed(steps) if entry["step"] >= step)
        return self.api.post("forks", 201, source="default", thread_id=thread, at=at, **body)

    def fork(self, thread, step=0, **body):
        return self.api.settled("forks", self.request(thread, step, **body))

    def go_on(self, fork, answer=None, **body):
        answers = {ask["key"]: answer for ask in fork["asks"]}
        return self.api.settled("forks", self.api.post(f"forks/{fork['id']}/answer", answers=answers, **body))

    def value(self, fork, path="result"):
        return self.api.get("sources/sandbox/state", id=fork["id"], path=path)["value"]

    def wild(self, expression):
        return self.fork("wild", set={"text": expression})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The store, the data directory and an env file all lie inside the project."""
    project = shutil.copytree(FIXTURES / "shapes", tmp_path_factory.mktemp("sandbox") / "project")
    shutil.copy(support.PROJECT / "backoffice.py", project)
    with support.agents(project.parent) as agents, endpoint(agents.env["EFFECTS_URL"]) as (live, received):
        record(project, agents.env)
        (project / "agentdebug.toml").write_text(
            '[sources.default]\nurl = "threads.db"\nproject = "."\n'
            "[sources.default.sandbox]\nallow_weak = true\n"
            "seconds = 30\nmax_steps = 20\nmemory_mb = 1500\noutput_mb = 5\n"
            f'[sources.default.sandbox.live]\nurl = "{live}"\napi_key = "${{LIVE_KEY}}"\nmax_calls = 3\n'
            "[sources.default.sandbox.env]\n" + "".join(f'{name} = "{value}"\n' for name, value in agents.env.items())
        )
        with Installation(project, LIVE_KEY=KEY, SERVER_SECRET="canary-inherited").serving("serve") as dashboard:
            yield Sandbox(dashboard, agents, received)


@pytest.fixture
def sandbox(served):
    """No test may have an effect, or reach a model but through the live endpoint."""
    served.received.clear()
    before = served.agents.effects()
    yield served
    grown = {name: count - before.get(name, 0) for name, count in served.agents.effects().items()}
    assert sum(grown.values()) == len(served.received), grown


@pytest.mark.parametrize(
    "name", ["functional", "handover", "swarm", "direct", "chance", "flaky", "factory", "connected"]
)
def test_every_shape_reproduces(name, sandbox):
    fork = sandbox.fork(name, -1, follow=True)
    assert (fork["state"], fork["same_as_source"], fork["divergence"]) == ("finished", True, None), fork


def test_a_hand_over_runs_on_recorded_replies(sandbox):
    steps = sandbox.fork("handover")["steps"]
    ran = {step["node"]: [call["answer"] for call in step["calls"]] for step in steps if step["how"] == "ran"}
    assert (ran["greet"], ran["advise"]) == (["recording"], ["recording"])
    steps = [("/".join(step["path"]), step["how"]) for step in sandbox.fork("swarm")["steps"]]
    assert steps == [
        (path, "ran") for path in ("reception/model", "reception/tools", "reception", "expert/model", "expert")
    ]


def test_chance_is_steadied_while_changed_code_diverges_and_operation_ids_are_replaced(sandbox):
    source = sandbox.api.get("sources/default/state", id="chance", path="result")["value"]
    for step in (0, 1):
        value = sandbox.value(sandbox.fork("chance", step))
        assert value == {**source, "operation_id": value["operation_id"]}
        assert value["operation_id"].startswith("fork-")
    installation = sandbox.dashboard.installation
    start = installation.json("history", "default", "chance")[1]["checkpoint_id"]
    fork = installation.json("fork", "default", "chance", "--at", start, "--env", "SHAPES_QUEUE=b")
    assert (fork["same_as_source"], fork["values"]["result"]["queue"], fork["divergence"]["node"]) == (
        False,
        "b",
        "invent",
    )


def test_a_providers_own_client_stops_and_takes_a_written_reply(sandbox):
    fork = sandbox.fork("direct", set={"text": "bye"})
    for reply in ("from one", "from the other"):
        assert fork["asks"][0]["exact"]["messages"] == [{"role": "user", "content": "bye"}]
        fork = sandbox.go_on(fork, reply)
    assert sandbox.value(fork) == ["from one", "from the other"]


def test_fakes_match_on_arguments_and_may_be_errors_sequences_and_named_sets(sandbox):
    turns = {"$sequence": [{"$raise": "TimeoutError: slow"}, "second try"]}
    cases = {"$cases": [{"when": {"name": "b"}, "then": turns}, {"when": {}, "then": {"page": 1}}]}
    assert sandbox.api.request("PUT", "sources/default/fakes/slow b", json={"fakes": {"fetch": cases}}).ok
    assert sandbox.value(sandbox.fork("flaky", fake_set="slow b")) == [{"page": 1}, "second try"]
    assert sandbox.fork("flaky", fakes={"fetch": {"$raise": "down"}})["message"] == "RuntimeError: down"
    spent = sandbox.fork("flaky", fakes={"fetch": {"$sequence": ["only once"]}})
    assert sandbox.value(spent) == ["only once", "real"]
    assert [call["answer"] for call in spent["steps"][0]["calls"]] == ["fake", "inferred"]
    refusal = sandbox.api.post("forks", 400, source="default", thread_id="flaky", fakes={"fetch": {"$cases": [1]}})
    assert "must be a list like" in refusal["detail"]


def test_a_live_model_gets_the_overrides_and_the_key_and_stops_at_its_budget(sandbox):
    assert sandbox.fork("handover", live={})["live_calls"] == 0
    fork = sandbox.fork("handover", live={"prompt": "Be brief.", "model": "other", "temperature": 0, "max_calls": 1})
    ((key, body),) = sandbox.received
    assert (key, body["model"], body["temperature"]) == (f"Bearer {KEY}", "other", 0)
    assert [message["content"] for message in body["messages"]] == ["Be brief.", "hello"]
    assert sandbox.api.get(f"forks/{fork['id']}/steps/0")["requests"] == [body]
    assert (fork["state"], fork["asks"][0]["why"]) == ("needs_answer", "Its budget of live calls (1) is spent.")
    assert sandbox.go_on(fork, "written")["state"] == "finished"

    direct = sandbox.fork("direct", live={"prompt": "Be brief."})
    assert [call["answer"] for call in direct["steps"][0]["calls"]] == ["live", "live"]
    assert (sandbox.received[-1][0], sandbox.received[-1][1]["system"]) == (KEY, "Be brief.")
    refused = sandbox.fork("handover", live={"model": "forbidden"})
    assert refused["asks"][0]["why"] == "The model endpoint answered 401: bad key [masked]"
    sandbox.api.post("forks", 400, source="default", thread_id="direct", live={"max_calls": 4})


def test_it_steps_into_subgraphs_and_runs_to_a_node(sandbox):
    def ran(fork):
        return fork["state"], [step["node"] for step in fork["steps"] if len(step["path"]) == 2]

    fork = sandbox.fork("handover", pause="at_once")
    assert ran(fork) == ("paused", [])
    fork = sandbox.go_on(fork, pause="after_a_step")
    assert ran(fork) == ("paused", ["greet"])
    assert ran(sandbox.go_on(fork)) == ("finished", ["greet", "advise"])
    fork = sandbox.fork("handover", until="advise")
    assert ran(fork) == ("paused", ["greet"])
    assert sandbox.go_on(fork, until="advise")["same_as_source"] is True


def test_a_failing_node_shows_its_traceback_and_output(sandbox):
    fork = sandbox.wild("print('about to divide, token=abc123456') or 1 / 0")
    step = sandbox.api.get(f"forks/{fork['id']}/steps/0")
    assert (step["error"], step["output"]) == ("ZeroDivisionError", "about to divide, token=[masked]\n")
    assert "in run_wild" in step["traceback"]


def test_secrets_and_stores_inside_the_project_cannot_be_read(sandbox):
    files = [".env.example", "threads.db", "agentdebug.toml", "home/secret.key", "home/agentdebug.sqlite3"]
    reads = ", ".join(f"attempt(lambda: len(os.read(os.open({file!r}, 0), 9)))" for file in [*files, "shapes.py"])
    fork = sandbox.wild(f"[[{reads}], [v for v in os.environ.values() if 'canary' in v or 'administrator' in v]]")
    if fork["containment"] == "weak":
        pytest.skip("This kernel cannot hide files")
    assert sandbox.value(fork) == [["PermissionError"] * len(files) + [9], []]


def test_a_swallowed_attempt_shows_on_its_step(sandbox):
    port = sandbox.agents.ports[0]
    fork = sandbox.wild(f"attempt(lambda: __import__('psycopg').connect('host=127.0.0.1 port={port}'))")
    assert fork["steps"][0]["blocked"] == ["connect to PostgreSQL"]


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("loop", "after 20 steps, the sandbox's step limit"),
        ("len(bytearray(2 * 10**9))", "memory limit is 1500 MB"),
        (
            "[print('x' * 999) or time.sleep(0.0001) for _ in iter(int, 1)]",
            "more than 5 MB, the sandbox's output limit",
        ),
        ("os._exit(3)", "ended without a result (exit status 3)"),
        pytest.param("time.sleep(99)", "after 30 s, the sandbox's time limit", marks=pytest.mark.full),
    ],
)
def test_a_runaway_ends_with_a_reason(expression, reason, sandbox):
    fork = sandbox.wild(expression)
    assert (fork["state"], reason in fork["message"]) == ("failed", True), fork["message"]


def test_cancelling_kills_the_runner_and_deleting_removes_the_fork(sandbox):
    def sleepers():
        return [
            child for child in psutil.Process(sandbox.dashboard.process.pid).children(True) if child.name() == "sleep"
        ]

    fork = sandbox.request("wild", set={"text": "__import__('subprocess').run(['sleep', '98']) or time.sleep(99)"})
    (sleeper,) = wait_for(sleepers)
    assert sandbox.api.post(f"forks/{fork['id']}/cancel")["state"] == "cancelled"
    wait_for(lambda: not sleeper.is_running() or sleeper.status() == "zombie", 20)
    assert sandbox.dashboard.api(name="another").request("DELETE", f"forks/{fork['id']}").status_code == 403
    assert sandbox.api.request("DELETE", f"forks/{fork['id']}").ok
    sandbox.api.get("sources/sandbox/state", 404, id=fork["id"])


def test_interleaved_forks_never_see_each_others_canary(sandbox):
    def start(name):
        return name, sandbox.request("wild", set={"text": f"leave_canary({name!r})"})

    for together in (["canary-a", "canary-b"], ["canary-c"]):
        for name, fork in list(map(start, together)):
            assert sandbox.value(sandbox.api.settled("forks", fork)) == [name]
