"""What the Redis saver does to values, in forks and repairs. The real saver says what is right."""

import base64
import importlib
import io
import json
import shutil
import sys
import uuid
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdebug.runner.graphs.redis_format import restored
from checkpoints.history.storage import redis_json
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob
from tests.sources import servers
from tests.sources.redis_savers import contents, redis_saver
from tests.support.dashboard import Installation
from tests.support.site import text_of
from tests.support.stores import FIXTURES

PROJECT = FIXTURES / "redis_values"
EXAMPLE = Path(__file__).parents[2] / "examples/redis"
OPTIONS = ("--allow-writes", "--allow-weak-sandbox")


def documents(leaves):
    keys = st.text("abc", max_size=1)
    return st.recursive(leaves, lambda parts: st.lists(parts, max_size=4) | st.dictionaries(keys, parts), max_leaves=10)


JSON = documents(st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([0.0, 1.0, "a"]))


def damaged(value):
    """Stands for a round trip that changes every number."""
    if type(value) is dict:
        return {key: damaged(part) for key, part in value.items()}
    return list(map(damaged, value)) if type(value) is list else value + 10 if type(value) is int else value


@given(JSON, JSON)
def test_an_edit_is_stored_as_it_is_where_a_round_trip_changes_nothing(new, old):
    assert json.dumps(restored(new, old, old)) == json.dumps(new)


@given(st.lists(JSON, min_size=1, max_size=4), st.data())
def test_what_an_edit_leaves_alone_keeps_its_stored_form(items, data):
    at = data.draw(st.integers(0, len(items) - 1))
    for edit in (
        lambda items: [*items[:at], "new", *items[at + 1 :]],
        lambda items: [*items[:at], "new", *items[at:]],
        lambda items: [*items[:at], *items[at + 1 :]],
    ):
        old, wanted = ({"same": items, "edited": part} for part in (items, edit(items)))
        assert json.dumps(restored(damaged(wanted), old, damaged(old))) == json.dumps(wanted)


@given(documents(st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3)))
def test_bytes_come_back_from_their_marker(value):
    assert redis_json.parsed(redis_json.dumped(value)) == value


@given(st.binary(max_size=8))
def test_bytes_are_shown_as_those_of_other_savers(data):
    assert Decoder().value(Blob("redis", redis_json.dumped(data))) == Decoder().value(Blob("bytes", data))


class Quotes:
    def __init__(self, url):
        self.url = url
        with patch.object(sys, "path", [str(PROJECT), *sys.path]):
            self._graph = importlib.import_module("quotes").quotes

    @contextmanager
    def graph(self, thread):
        with redis_saver(self.url) as saver:
            yield self._graph.copy({"checkpointer": saver}), {"configurable": {"thread_id": thread}}

    def start(self, binary=False, pause=("describe",)):
        with self.graph(thread := uuid.uuid4().hex) as (graph, config):
            graph.invoke({"binary": binary, "note": "old"}, config, interrupt_before=pause, durability="sync")
        return thread

    def finish(self, thread):
        with self.graph(thread) as (graph, config):
            return graph.invoke(None, config, durability="sync")

    def stored(self, thread):
        keys = contents(self.url, thread)
        return keys[keys[f"checkpoint_latest:{thread}:__empty__"]]["checkpoint"]["channel_values"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("quotes"))
    with servers.redis_stack() as url, installation.serving("serve", url, "--project", PROJECT, *OPTIONS) as dashboard:
        yield Quotes(url), dashboard


@pytest.fixture
def quotes(shop):
    return shop[0]


both_ways = pytest.mark.parametrize("binary", [False, True], ids=["json", "msgpack"])


@pytest.mark.sources
@both_ways
def test_a_fork_loads_values_as_the_saver_does(binary, quotes, operator):
    thread = quotes.start(binary)
    before = contents(quotes.url)
    fork = operator.create("forks", thread_id=thread, set={"note": "new"})
    assert (fork["state"], contents(quotes.url)) == ("finished", before)
    assert "hunter2" not in json.dumps(operator.get("sources/default/state", id=thread)["value"]["extras"].get("login"))
    seen = quotes.finish(thread)["seen"]
    assert operator.get("sources/sandbox/state", id=fork["id"], path="seen")["value"] == seen
    assert "Decimal('0')" in seen and "'kwargs': {'name': 'Ana', 'visits': 3}" in seen


@pytest.mark.sources
def test_a_fork_of_one_whole_run_passes_on_the_objects_that_the_run_did(quotes, operator):
    thread = quotes.start(pause=())
    first = operator.get("sources/default/history", id=thread)["steps"][-1]["checkpoint_id"]
    fork = operator.create("forks", thread_id=thread, at=first)
    seen = operator.get("sources/sandbox/state", id=fork["id"], path="seen")["value"]
    assert seen == quotes.stored(thread)["seen"] and "Customer(name='Ana'" in seen


@pytest.mark.sources
@both_ways
def test_a_repair_changes_only_what_its_diff_shows(binary, shop, quotes, operator, approver):
    thread = quotes.start(binary)
    wanted = quotes.stored(thread)
    edits = {"note": "new", "customer.visits": 4, "extras.label": 0.1 + 0.2, "extras.at": {"$date": "2027-03-04"}}
    repair = operator.create("repairs", thread_id=thread, set=edits, reason="a test")
    assert {change["path"]: change["new"] for change in repair["changes"]} == {**edits, "extras.at": "2027-03-04"}
    page = text_of(shop[1].session().get(f"{shop[1].url}/repairs/{repair['id']}"))
    assert "customer holds a Customer. Unless that is a dataclass" in page and "hunter2" not in page
    assert "Nothing is overwritten" not in page and "kept here for an undo" in page
    assert approver.approve("repairs", repair)["state"] == "applied"
    wanted["note"], wanted["customer"]["kwargs"]["visits"] = "new", 4
    wanted["extras"] |= {"label": 0.1 + 0.2, "at": "2027-03-04"}
    assert json.dumps(quotes.stored(thread)) == json.dumps(wanted)
    assert "'label': 0.30000000000000004" in quotes.finish(thread)["seen"]


@pytest.mark.sources
def test_the_savers_own_edit_does_damage_the_rest(quotes):
    """This is what the test before guards against."""
    thread = quotes.start()
    before = quotes.stored(thread)["extras"]
    with quotes.graph(thread) as (graph, config):
        graph.update_state(config, {"note": "new"})
    after = quotes.stored(thread)["extras"]
    assert [key for key in before if before[key] != after[key]] == ["fees", "vector"]


@pytest.mark.sources
@pytest.mark.parametrize("kind", ["repairs", "forks"])
def test_a_value_that_the_saver_would_lose_is_refused(kind, quotes, operator):
    thread, reason = quotes.start(), {"reason": "a test"} if kind == "repairs" else {}
    made = operator.create(kind, thread_id=thread, set={"extras.label": {"$decimal": "2.50"}}, **reason)
    assert made["state"] == "refused" and "cannot store the Decimal in extras" in json.dumps(made)


@pytest.mark.sources
@both_ways
def test_an_exported_test_holds_no_secret_and_passes(binary, quotes, operator, tmp_path):
    fork = operator.create("forks", thread_id=quotes.start(binary))
    response = operator.request("POST", f"forks/{fork['id']}/export", json={"outcome": "finished", "values": {}})
    assert response.ok, response.text
    project = shutil.copytree(PROJECT, tmp_path / "project")
    zipfile.ZipFile(io.BytesIO(response.content)).extractall(project)
    (file,) = project.glob("fork_*.json")
    start = json.loads(file.read_text())["start"]
    rows = [(row["type"], base64.b64decode(row["data"])) for row in start["checkpoints"] + start["writes"]]
    held = repr([redis_json.parsed(data) if kind == "redis" else data for kind, data in rows])
    assert "gift" in held and "hunter2" not in held
    Installation(tmp_path).run("test", file, "--project", project, "--allow-weak-sandbox")


@pytest.mark.sources
def test_a_fork_uses_the_serializer_of_the_projects_saver(redis_stack, installation):
    thread = Quotes(redis_stack).start()
    options = ("--project", PROJECT, "--graph", "./quotes.py:typed", "--allow-weak-sandbox")
    with installation.serving("serve", redis_stack, *options) as dashboard:
        fork = dashboard.api().create("forks", thread_id=thread, set={"customer.visits": 4})
        seen = dashboard.api().get("sources/sandbox/state", id=fork["id"], path="seen")["value"]
    assert seen.startswith("[Customer(name='Ana', visits=4)")


@pytest.mark.sources
def test_an_unsupported_version_is_forked_but_not_written_to(redis_stack, installation, tmp_path):
    project, quotes = shutil.copytree(PROJECT, tmp_path / "project"), Quotes(redis_stack)
    (about := project / "langgraph_checkpoint_redis-0.6.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: langgraph-checkpoint-redis\nVersion: 0.6.0\n")
    thread, before = quotes.start(), contents(redis_stack)
    with installation.serving("serve", redis_stack, "--project", project, *OPTIONS) as dashboard:
        api = dashboard.api()
        for kind, asked in (("repairs", {"set": {"note": "new"}, "reason": "a test"}), ("resumes", {})):
            made = api.create(kind, thread_id=thread, **asked)
            assert made["state"] == "refused" and "has langgraph-checkpoint-redis 0.6.0" in made["message"]
        assert api.create("forks", thread_id=thread)["state"] == "finished"
    assert contents(redis_stack) == before
