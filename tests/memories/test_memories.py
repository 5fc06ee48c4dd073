"""The view of long-term memory and a fork's copy of it, on stores that LangGraph itself wrote."""

import html
import io
import json
import re
import runpy
import zipfile
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore

from agentdebug import config
from agentdebug.access import accounts, audit, grants
from agentdebug.access.models import User
from agentdebug.config import SandboxConfig
from agentdebug.core.databases import connect
from agentdebug.runs.execution import execute
from agentdebug.runs.models import Run
from checkpoints.forks import erasure
from checkpoints.forks.exports import exported_tests
from checkpoints.forks.models import Batch, Fork, MemoryWrite, Origin, Replayed
from checkpoints.forks.replays import lifecycle as replays
from checkpoints.memories import items, names
from tests.support import servers
from tests.support.orders import saver_at
from tests.support.site import text_of
from tests.support.stores import FIXTURES

PROJECT = FIXTURES / "assistant"
KEY = "sk-live0123456789abcdef"


@contextmanager
def store_at(url):
    with (PostgresStore if str(url).startswith("postgres") else SqliteStore).from_conn_string(str(url)) as store:
        store.setup()
        yield store


def fill(url, memory_url=None):
    """A thread for each of two users, which waits at its question, and then the Store as it is today."""
    with saver_at(url) as saver, store_at(memory_url or url) as store:
        graph = runpy.run_path(PROJECT / "assistant.py")["graph"].copy({"checkpointer": saver, "store": store})
        for user in ("u_1", "ux1"):
            graph.invoke({"user": user}, {"configurable": {"thread_id": user}, "metadata": {"tenant": user}})
        store.put(("users", "u_1"), "profile", {"visits": 41, "password": "hunter2", "likes": "<b>Zoë's tea</b>"})
        store.put(("users", "u_1"), "draft", {"text": "unsent"}, ttl=-1)
        store.put(("users", "u_1", "notes"), "a/b %?", {"$x": 2**62})
        store.put(("users", "u_10"), "profile", {"visits": 7})
        store.put(("sessions", KEY), KEY, {"device": "phone"})
        store.put(("credentials",), "github", {"value": "plain-words"})
        store.put(("documents",), "long", {"text": "word " * 20_000})


def rows(url):
    with connect(config.SourceConfig(url=str(url), literal=True).address()) as session:
        return session.rows("SELECT * FROM store ORDER BY 1, 2")


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    return request.getfixturevalue("postgres").create() if request.param == "postgres" else tmp_path / "a.sqlite"


def test_the_store_is_browsed_masked_and_left_alone(site, url, monkeypatch):
    fill(url)
    before = rows(url)
    site.serve(url)

    def keys(**query):
        return sorted((item["namespace"], item["key"]) for item in site.api("memory/items", **query)["items"])

    below = site.api("memory/namespaces", namespace="users")
    assert sorted((n["namespace"], n["items"]) for n in below) == [
        ("users.u_1", 3),
        ("users.u_10", 1),
        ("users.ux1", 1),
    ]
    assert keys(namespace="users.u_1") == [
        ("users.u_1", "draft"),
        ("users.u_1", "profile"),
        ("users.u_1.notes", "a/b %?"),
    ]
    assert keys(namespace="users.%") == keys(namespace="users\0") == []
    assert (keys(q="ZOË"), keys(q="hunter2"), keys(q="plain-words")) == ([("users.u_1", "profile")], [], [])
    assert site.api("memory/item", namespace="users.u_1.notes", key="a/b %?")["value"] == {"$map": [["$x", 2**62]]}
    assert site.api("memory/items", namespace="documents")["items"][0]["value"]["$opaque"] == "too large"
    assert len(site.api("memory/item", namespace="documents", key="long")["value"]["text"]) == 100_000
    site.api("memory/item", 404, namespace="users", key="profile")
    site.api("memory/item", 404, namespace="~~made-up", key="profile")

    (session,) = site.api("memory/items", namespace="sessions")["items"]
    assert site.api("memory/item", **session["ref"])["value"] == {"device": "phone"}
    pages = [
        site.get("/sources/default/memory", namespace=name) for name in ("", "sessions", session["ref"]["namespace"])
    ]
    pages += [site.get("/sources/default/memory/item", **item["ref"]) for item in site.api("memory/items")["items"]]
    shown = "".join(page.content.decode() for page in [*pages, site.get("/api/v1/sources/default/memory/items")])
    assert "expired" in text_of(pages[0]) and "<b>Zoë's tea</b>" in text_of(pages[0])
    assert "<b>Zo" not in pages[0].content.decode()
    assert not [
        secret for secret in (KEY, "hunter2", "plain-words") if secret in shown + json.dumps(audit.entries(limit=99))
    ]

    monkeypatch.setattr(items, "SEARCHED_AT_ONCE", 3)
    offset, found = 0, []
    while offset is not None:
        part = site.api("memory/items", q="visits", offset=offset, limit=2)
        offset, found = part["next"], found + [item["namespace"] for item in part["items"]]
    assert sorted(found) == ["users.u_1", "users.u_10", "users.ux1"]
    assert rows(url) == before


def test_it_takes_its_own_permission_and_is_audited(site, tmp_path):
    fill(url := tmp_path / "a.sqlite")
    site.serve(url)
    site.sign_in("approver")
    profile, user, admin = (
        {"namespace": "users.u_1", "key": "profile"},
        User.objects.get(name="approver"),
        accounts.shell_user(),
    )
    grants.grant(user, "viewer", "default", thread_id="u_1", permissions=["memory"], by=admin)
    for path in ("memory/namespaces", "memory/items", "memory/item"):
        site.api(path, 403, **profile)
    site.get("/sources/default/memory", 403)
    grants.grant(user, "viewer", "default", permissions=["memory"], by=admin)
    assert site.api("memory/item", **profile)["value"]["password"] == {"$masked": True}
    site.api("memory/item", 403, **profile, reveal=True)
    grants.grant(user, "viewer", "default", permissions=["reveal"], by=admin)
    page = "/sources/default/memory/item?namespace=users.u_1&key=profile"
    assert site.client.post(page).status_code == 400
    assert "hunter2" in text_of(site.client.post(page, {"action": "reveal"}))
    assert [(e["action"], e["key"]) for e in audit.entries("memory.")] == [
        ("memory.revealed", "profile"),
        ("memory.read", "profile"),
    ]


def test_the_audit_log_shows_its_names_only_with_the_permission(site, tmp_path):
    fill(url := tmp_path / "a.sqlite")
    with store_at(url) as store:
        store.put(("patients", "p-17"), "diagnosis", {"code": 1})
    forks = Forks(site, url)
    site.api("memory/item", namespace="patients.p-17", key="diagnosis")
    forks.make(memory=["patients.p-17"])
    site.get("/api/v1/audit/export", q="patients.p-17").getvalue()
    site.sign_in("viewer")

    def naming():
        replies = [site.get(path) for path in ("/audit", "/api/v1/audit", "/api/v1/audit/export")]
        texts = [reply.getvalue().decode() for reply in replies] + [str(site.api("report", id="u_1"))]
        assert all("fork.created" in text for text in texts)
        return ["p-17" in text or "diagnosis" in text for text in texts]

    assert not any(naming())
    assert site.get("/api/v1/audit?q=p-17").json() == []
    grants.grant(User.objects.get(name="viewer"), "viewer", permissions=["memory"], by=accounts.shell_user())
    assert all(naming())
    assert len(site.get("/api/v1/audit?q=p-17").json()) == 4


def test_a_thread_lists_a_fork_with_memory_only_with_the_permission(site, tmp_path):
    def listed(thread):
        fragment = re.search(r'id="notices"[^>]*hx-get="([^"]+)', site.get("/sources/default/thread", id=thread).text)
        notices = site.client.get(html.unescape(fragment[1])).text if fragment else ""
        return [fork in notices for fork in (plain, with_memory)]

    fill(url := tmp_path / "a.sqlite")
    forks = Forks(site, url)
    plain, with_memory = forks.make(), forks.make(memory=["users.u_1"])
    assert (listed("u_1"), listed("ux1")) == ([True, True], [False, False])
    site.sign_in("viewer")
    assert listed("u_1") == [True, False]


def test_each_secret_in_a_namespace_is_masked():
    assert names.shown("4111111111111111.4242424242424242") == "[masked].[masked]"


def test_a_store_elsewhere_or_nowhere(site, tmp_path, postgres):
    fill(url := tmp_path / "a.sqlite", elsewhere := postgres.create())
    servers.execute(elsewhere, "CREATE SCHEMA agents; ALTER TABLE store SET SCHEMA agents")
    servers.execute(elsewhere, "ALTER TABLE agents.store DROP expires_at")  # as before there were times to live
    site.serve(url)
    assert "memory_url" in site.api("memory/items", 404)["detail"]
    assert "There is no Store here" in text_of(site.get("/sources/default/memory"))
    site.serve(url, memory_url=elsewhere)
    assert site.api("memory/items")["total"] == 8


class Forks:
    """Made through the API, and run in this process's worker."""

    def __init__(self, site, url, **env):
        site.serve(url, project=str(PROJECT), sandbox=SandboxConfig(allow_weak=True, env=env))
        self.site, self.start = site, site.api("history", id="u_1")["steps"][-2]["checkpoint_id"]

    def post(self, path, expect=200, **body):
        response = self.site.client.post(f"/api/v1/{path}", body, "application/json")
        assert response.status_code == expect, response.content
        return response

    def run(self, fork_id):
        for run in Run.objects.filter(subject=fork_id, state="queued"):
            # A heartbeat's own connection could not see into the test's transaction.
            with patch("agentdebug.runs.leases.Lease.kept", lambda *_: nullcontext()):
                execute(run.pk)
        return self.site.get(f"/api/v1/forks/{fork_id}").json()

    def make(self, **body):
        return self.post("forks", 201, **{"source": "default", "thread_id": "u_1", "at": self.start, **body}).json()[
            "id"
        ]

    def finish(self, fork_id):
        waiting = self.run(fork_id)
        assert waiting["state"] == "interrupted", (waiting["message"], waiting["details"])
        (ask,) = waiting["asks"]
        self.post(f"forks/{fork_id}/answer", answers={ask["key"]: "no"})
        assert self.run(fork_id)["state"] == "finished"
        return self.site.get("/api/v1/sources/sandbox/state", id=fork_id).json()["value"]


@pytest.mark.parametrize("own_store", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_fork_reads_and_writes_its_copy_alone(site, postgres, own_store):
    fill(url := postgres.create())
    before, forks = rows(url), Forks(site, url, **({"ASSISTANT_STORE": url} if own_store else {}))
    state = forks.finish(fork_id := forks.make(memory=["users.u_1", "users.u_1.notes"]))
    assert (state["recalled"], state["visits"]) == (["a/b %?", "draft", "profile"], 42)
    assert state["seen_at_the_end"].keys() == {"profile", "a/b %?"}  # in a later process, after the answer
    assert state["seen_at_the_end"]["profile"] == {"visits": 42}
    memory = site.get(f"/api/v1/forks/{fork_id}/memory").json()
    assert memory["namespaces"] == ["users.u_1"]
    assert [(w["key"], w["value"], w["deleted"]) for w in memory["writes"]] == [
        ("profile", {"visits": 42}, False),
        ("draft", None, True),
    ]
    assert "copy of users.u_1" in text_of(site.get("/sources/sandbox/thread", id=fork_id))
    assert rows(url) == before

    archive = forks.post(f"forks/{fork_id}/export", values={"visits": 42}).content
    text = zipfile.ZipFile(io.BytesIO(archive)).read(f"{fork_id.replace('-', '_')}.json").decode()
    assert "hunter2" not in text
    assert exported_tests.failures(exported_tests.read_case(text, "case"), site.store.config) == []


@pytest.mark.full
def test_a_fork_has_no_memory_unless_given_and_passes_on_what_it_had_at_that_step(site, tmp_path):
    fill(url := tmp_path / "a.sqlite")
    forks = Forks(site, url)
    assert forks.finish(forks.make())["seen_at_the_end"] == {"profile": {"visits": 1}}
    parent = forks.make(memory=["users.u_1"])
    forks.run(parent)
    for at in (forks.start, None):
        child = forks.make(source="sandbox", thread_id=parent, at=at)
        assert (forks.finish(child)["seen_at_the_end"]["profile"], Fork.find(child).memory) == (
            {"visits": 42},
            ["users.u_1"],
        )
    assert MemoryWrite.objects.exists()
    assert erasure.erase_forks("default", "u_1") == 4
    assert not any(model.objects.exists() for model in (Fork, Origin, Batch, MemoryWrite))


@pytest.mark.full
def test_a_node_that_stops_to_ask_does_not_write_twice(site, tmp_path):
    fill(url := tmp_path / "a.sqlite")
    forks = Forks(site, url)
    (ask,) = forks.run(fork_id := forks.make(memory=["users"], set={"greet": True}))["asks"]
    forks.post(f"forks/{fork_id}/answer", answers={ask["key"]: "sent"})
    assert (ask["name"], forks.finish(fork_id)["visits"]) == ("send_greeting", 42)


@pytest.mark.full
def test_the_command_line_gives_a_fork_a_store_from_another_file(installation, tmp_path):
    fill(url := tmp_path / "a.sqlite", elsewhere := tmp_path / "memory.sqlite")
    start = installation.json("history", url, "u_1")[-2]["checkpoint_id"]
    command = ["fork", url, "u_1", "--project", PROJECT, "--allow-weak-sandbox", "--at", start, "--memory", "*"]
    report = installation.json(*command, "--memory-url", elsewhere)
    assert (report["values"]["visits"], report["memory"], len(report["memory_writes"])) == (42, ["*"], 2)
    assert "--memory-url" in installation.run(*command, status=2).stderr


def test_a_copy_is_bounded_and_a_misspelt_namespace_is_named(site, tmp_path, monkeypatch):
    fill(url := tmp_path / "a.sqlite")
    forks, named = Forks(site, url), {"source": "default", "thread_id": "u_1"}
    assert "'user.u_1'" in forks.post("forks", 400, **named, memory=["users", "user.u_1"]).json()["detail"]
    monkeypatch.setattr(items, "MAX_COPIED_BYTES", 1000)
    assert "narrower" in forks.post("forks", 400, **named, memory=["*"]).json()["detail"]
    assert not Fork.objects.exists()
    typed = {"action": "run", "memory": " users.u_1 \r\n\r\nusers.ux1"}
    made = site.client.post("/forks/new?source=default&id=u_1", typed)
    assert (made.status_code, Fork.objects.get().memory) == (302, ["users.u_1", "users.ux1"])


def reached(site, fork_id):
    """The statuses of everything that shows or steers a fork."""
    pages = ["sources/sandbox/thread", "forks/compare", "forks/export", "api/v1/sources/sandbox/state"]
    pages += ["api/v1/sources/sandbox/history", "api/v1/sources/sandbox/thread"]
    paths = [f"/{page}?id={fork_id}" for page in pages] + [f"/forks/new?source=sandbox&id={fork_id}"]
    paths += [f"/api/v1/forks/{fork_id}{part}" for part in ("", "/memory", "/comparison")]
    paths += [f"/api/v1/sources/sandbox/{name}?id={fork_id}&q=u&path=user" for name in ("blame", "search")]
    paths += [f"/sources/default/thread?id=u_1&tab=changes&other_source=sandbox&other={fork_id}"]
    statuses = {site.client.get(path).status_code for path in paths}
    for path in ("/api/v1/forks", "/sources/sandbox/threads"):
        statuses.add(200 if fork_id in site.get(path).content.decode() else 403)
    body = {"source": "sandbox", "thread_id": fork_id}
    statuses.add({201: 200}.get(made := site.client.post("/api/v1/forks", body, "application/json").status_code, made))
    if statuses == {403}:
        statuses |= {
            site.client.post(f"/api/v1/forks/{fork_id}/{verb}", {}, "application/json").status_code
            for verb in ("answer", "cancel", "export")
        }
        statuses |= {
            site.client.delete(f"/api/v1/forks/{fork_id}").status_code,
            site.client.get(f"/api/v1/forks/{fork_id}/steps/0").status_code,
        }
    return statuses


def test_a_fork_is_for_those_who_may_see_its_thread_and_its_memory(site, tmp_path):
    fill(url := tmp_path / "a.sqlite")
    forks, admin = Forks(site, url), accounts.shell_user()
    plain, remembering, other = forks.make(), forks.make(memory=["users"]), forks.make(thread_id="ux1", at=None)
    replay = replays.create("default", ["u_1", "ux1"], by=admin, wake_worker=False)[0]
    site.sign_in("approver")
    assert [reached(site, fork) for fork in (plain, remembering, other)] == [{200}, {403}, {200}]
    forks.post("forks", 403, source="default", thread_id="u_1", memory=["users"])
    assert len(site.get("/api/v1/replays").json()) == 1

    site.sign_in("none")
    user = User.objects.get(name="none")
    grants.grant(user, "operator", "default", metadata={"tenant": "u_1"}, by=admin)
    assert [reached(site, fork) for fork in (plain, remembering, other)] == [{200}, {403}, {403}]
    forks.post("forks", 403, source="default", thread_id="ux1")
    forks.post("replays", 403, source="default")
    assert site.client.post("/replays", {"source": "default", "limit": 5}).status_code == 403
    assert (site.get("/api/v1/replays").json(), "2 threads" in text_of(site.get("/replays"))) == ([], False)
    for path in (f"/replays/{replay.pk}", f"/api/v1/replays/{replay.pk}", "/api/v1/sources/default/fakes"):
        site.get(path, 403)
    grants.grant(user, "viewer", "default", permissions=["memory"], by=admin)
    assert reached(site, remembering) == {200}

    kept = Fork.objects.filter(thread_id="ux1").count()
    assert erasure.erase_forks("default", "u_1") == 5
    assert (Fork.objects.count(), [row.thread_id for row in Replayed.objects.all()]) == (kept, ["ux1"])
