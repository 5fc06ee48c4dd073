"""Recorded answers of `langgraph dev` and Aegra, and servers that misbehave."""

import re
import time
from contextlib import suppress

import pytest

from agentdebug import config
from agentdebug.core.errors import BadInput, Rejected, Unavailable
from checkpoints.threads.index.changes import changed_threads
from checkpoints.threads.index.heads import index_of
from checkpoints.threads.index.upkeep import refresh
from tests.sources.contract import Contract, Sample
from tests.sources.samples import replaying
from tests.support.servers import free_port
from tests.support.site import text_of
from tests.support.stores import store_at

KEY = "lsv2_pt_s3cretkey"


@pytest.fixture
def server():
    with replaying() as replay:
        yield replay


class TestSamples(Contract):
    @pytest.fixture(params=["langgraph-dev", "aegra"])
    def sample(self, request):
        with replaying(request.param) as replay:
            yield Sample(replay.url, {replay.thread_id: "failed"})
        reads = r"GET /threads/[^/]*|POST /threads/search|POST /threads/[^/]*/history"
        assert all(re.fullmatch(reads, f"{method} {path}") for method, path, _ in replay.requests)


@pytest.mark.parametrize("name", ["langgraph-dev", "aegra"])
def test_it_has_the_error_the_sibling_and_the_subgraph(name):
    with replaying(name) as server, store_at(server.url).read() as reader:
        head = reader.head(server.thread_id)
        assert [(task.name, task.state, task.error) for task in head.tasks] == [
            ("notify", "failed", "ConnectionError('mail server down')"),
            ("refund", "finished", None),
        ]
        assert head.header.metadata["graph_id"] == "refund"
        assert [message["$message"] for message in reader.states.at(head.header.ref).values["messages"]] == [
            "human",
            "ai",
        ]
        ((ns, size),) = reader.rows.subgraphs(server.thread_id).items()
        assert (ns.partition(":")[0], size) == ("review", 3)


def with_threads(server, count):
    first = server.threads[0]
    server.threads += [{**first, "thread_id": f"t{n}", "created_at": f"2027-01-01T00:00:{n:02}Z"} for n in range(count)]


def read_all(server, deadline=None, **options):
    with store_at(server.url, **options).catalogue(deadline) as (catalogue, reader):
        return len(catalogue.thread_ids()), len(reader.timeline(server.thread_id))


def capped(answer, limit):
    return lambda *arguments: answer(*arguments[:-1], {**arguments[-1], "limit": min(limit, arguments[-1]["limit"])})


def refusing(answer, test):
    return lambda *arguments: (422, {"detail": "no"}) if test(arguments[-1]) else answer(*arguments)


def test_paging_survives_short_pages_and_refused_limits(server):
    with_threads(server, 24)
    search, history = server.search, server.history
    server.search = refusing(capped(search, 7), lambda body: "select" in body or body["limit"] > 10)
    server.history = refusing(capped(history, 1), lambda body: body["limit"] > 10)
    assert read_all(server) == (25, 4)


def test_paging_survives_pages_that_overlap(server):
    with_threads(server, 24)
    search, history = capped(server.search, 7), capped(server.history, 2)
    server.search = lambda body: search({**body, "offset": body["offset"] - (body["offset"] >= 7)})

    def inclusive(thread_id, body):
        for place in body.get("before", {}).values():
            place["checkpoint_id"] += "+"
        return history(thread_id, body)

    server.history = inclusive
    assert read_all(server) == (25, 4)


def test_paging_that_would_lose_something_is_an_error(server):
    search, history = server.search, server.history
    server.search = lambda body: search({**body, "offset": 0})
    with pytest.raises(Unavailable, match="whatever the offset"):
        read_all(server)
    server.search = search
    server.history = lambda thread_id, body: history(thread_id, {"limit": 2})
    with pytest.raises(Unavailable, match="whatever `before` says"):
        read_all(server)
    server.history = lambda thread_id, body: (200, history(thread_id, body)[1][::-1])
    with pytest.raises(Unavailable, match="not newest first"):
        read_all(server)
    server.search = lambda body: (200, [{"thread_id": f"t{body['offset']}"}])
    with pytest.raises(Unavailable, match="still giving pages"):
        read_all(server, deadline=0.1)


def test_a_slow_answer_is_given_up_on(server):
    def dripping(handler, *_):
        handler.send_response(200)
        handler.end_headers()
        with suppress(OSError):
            for _ in range(100):
                handler.wfile.write(b" ")
                time.sleep(0.05)

    for server.answer in (dripping, lambda *_: time.sleep(1)):
        with pytest.raises(Unavailable, match=r"took more than 0\.2 s"):
            read_all(server, deadline=0.2)


@pytest.mark.parametrize(
    ("answer", "kind", "told"),
    [
        ((401, {"detail": f"bad key {KEY}"}), Rejected, "refuses the key"),
        ((503, {"detail": f"no capacity for {KEY}"}), Unavailable, "HTTP 503.*no capacity"),
        ((404, b"<h1>nginx</h1>"), BadInput, "not an Agent Server"),
        ((200, {"threads": []}), BadInput, "not an Agent Server"),
        ((200, b"<html>Sign in</html>"), Unavailable, "other than JSON"),
    ],
)
def test_a_refusal_is_told_without_the_key(server, answer, kind, told):
    server.answer = lambda *_: answer
    with pytest.raises(kind, match=told) as problem:
        store_at(server.url, api_key=KEY).check()
    assert KEY not in str(problem.value)


def test_credentials_go_to_the_configured_address_alone(server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password netrc-secret")
    with replaying() as elsewhere:
        strangers = {"NETRC": tmp_path / "netrc", "LANGGRAPH_API_KEY": "stray", "LANGSMITH_API_KEY": "stray"}
        for name, value in {**strangers, "http_proxy": elsewhere.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, str(value))
        read_all(server)
        assert not any({"x-api-key", "Authorization"} & headers.keys() for *_, headers in server.requests)
        read_all(server, api_key=KEY, headers={"Authorization": "Bearer t"})
        assert {"x-api-key": KEY, "Authorization": "Bearer t"}.items() <= server.requests[-1][2].items()
        server.answer = lambda _, path, __: (307, b"", ("Location", elsewhere.url + path))
        with pytest.raises(Unavailable, match="redirects elsewhere"):
            read_all(server, api_key=KEY)
        assert elsewhere.requests == []


def test_a_thread_is_fetched_whole_only_when_it_has_changed(server):
    limits, history = [], server.history
    server.history = lambda thread_id, body: limits.append(body["limit"]) or history(thread_id, body)

    def status():
        with store_at(server.url).read() as reader:
            return reader.head(server.thread_id).status

    assert (status(), status(), limits) == ("failed", "failed", [100, 1])
    server.recorded["history"][0]["tasks"][0]["error"] = None
    assert status() == "pending"


def test_one_thread_without_a_history_leaves_the_others_listed(server, site):
    with_threads(server, 3)
    server.threads[2]["status"] = "idle"
    history = server.history
    answers = {"t0": (500, {"detail": "Graph 'refund' is gone"}), "t1": (200, []), "t2": (200, [])}
    server.history = lambda thread_id, body: answers.get(thread_id) or history(thread_id, body)
    site.serve(server.url)
    listed = {thread["thread_id"]: thread["status"] for thread in site.api("threads")["threads"]}
    assert listed == {server.thread_id: "failed", "t0": "unreadable", "t2": "unreadable"}
    assert "Graph 'refund' is gone" in site.thread("t0")
    assert "as error, but no checkpoint" in site.thread("t2")

    del answers["t1"]
    server.threads[2]["updated_at"] = "2030-01-01T00:00:00Z"
    index = index_of(site.store)
    index.marks["recently updated"]["at"] = 0
    with site.store.catalogue() as (catalogue, _):
        assert "t1" in changed_threads(index, catalogue)


def test_sources_that_are_down_say_so_and_leave_the_others_working(server, site):
    port = free_port()
    urls = {"up": server.url, "http": f"http://127.0.0.1:{port}", "redis": f"redis://:s3cret@127.0.0.1:{port}"}
    stores = {name: store_at(url, name=name) for name, url in urls.items()}
    config.use_sources({name: store.config for name, store in stores.items()})
    for store in stores.values():
        while refresh(store):
            pass
    errors = {source["name"]: source["error"] for source in site.get("/api/v1/sources").json()}
    assert not errors["up"] and "refused" in errors["http"] and "refused" in errors["redis"]
    inbox = text_of(site.get("/"))
    assert "mail server down" in inbox and "s3cret" not in inbox
    assert "refused" in text_of(site.get("/sources/http/thread", 503, id="any"))
