"""Reading Redis: a committed sample on fakeredis and on a real server, and threads of the real saver."""

import pytest
from redis import Redis

from agentdebug.core.errors import BadInput, Rejected
from tests.sources import scenario, servers
from tests.sources.contract import Contract, Sample
from tests.sources.samples import ORDER, STATUSES, load_redis
from tests.support.stores import store_at


class TestSample(Contract):
    @pytest.fixture(scope="class", params=["fake_redis", pytest.param("redis_stack", marks=pytest.mark.sources)])
    @staticmethod
    def sample(request):
        with getattr(servers, request.param)() as url:
            yield Sample(load_redis(url), STATUSES)


@pytest.fixture(params=["fake_redis", pytest.param("redis_stack", marks=pytest.mark.sources)])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def keys(url):
    with Redis.from_url(url, protocol=2, decode_responses=True) as client:
        yield client


def test_what_the_saver_lost_is_not_made_up(url, site):
    site.serve(load_redis(url))
    values = {name: site.api("state", id=f"value-{name}", path="extra")["value"] for name in ("price", "raw", "by_id")}
    assert values["price"]["$opaque"] == "lost"
    assert (values["raw"], values["by_id"]) == ({"$bytes": "AP8="}, {"1": "a"})
    errors = {task["error"] for step in site.api("history", id=ORDER)["steps"] for task in step["tasks"]}
    assert errors == {None, "ConnectionError(<the Redis saver does not keep the message>)"}
    assert "The Redis saver keeps JSON" in site.thread(ORDER)


def test_expired_keys_are_gaps(url, keys, site):
    with store_at(load_redis(url)).read() as reader:
        steps = reader.timeline(ORDER)
    first, planned, failed = steps[-1].id, steps[-2].id, next(s.id for s in steps if "notify" in s.next)
    keys.delete(f"checkpoint:{ORDER}:__empty__:{planned}", *keys.keys(f"checkpoint_write:*:{failed}:*:-1"))
    keys.delete(*keys.keys(f"checkpoint_write:*:{first}:*"), *keys.keys(f"write_keys_zset:*:{first}"))
    site.serve(url)
    with site.store.read() as reader:
        assert {step.id for step in reader.timeline(ORDER) if step.header.writes_lost} == {first, failed}
    assert len(site.api("history", id=ORDER)["steps"]) == len(steps) - 1
    assert "missing-ancestors" in {finding["check"] for finding in site.api("thread", id=ORDER)["findings"]}
    page = site.thread(ORDER, at=failed)
    assert "checkpoints are missing" in page and "have expired" in page


def test_reading_renews_no_key_and_passes_over_those_of_others(url, keys, site):
    load_redis(url)
    keys.set("checkpoint:other-app:__empty__:1", "text")
    for key in keys.scan_iter():
        keys.expire(key, 1000)
    before = {key: keys.pexpiretime(key) for key in keys.scan_iter()}
    site.serve(url)
    assert {thread["thread_id"] for thread in site.api("threads")["threads"]} == set(STATUSES)
    assert {key: keys.pexpiretime(key) for key in keys.scan_iter()} == before


def test_other_prefixes_are_named_in_the_address(url):
    load_redis(url, lambda key: key.replace("checkpoint_write:", "w[1]:").replace("checkpoint", "app:cp"))
    with store_at(url).catalogue() as (catalogue, _):
        assert catalogue.thread_ids() == []
    with store_at(f"{url}?checkpoint_prefix=app:cp&checkpoint_write_prefix=w[1]").read() as reader:
        assert any(task.error for step in reader.timeline(ORDER) for task in step.tasks)


def test_a_real_server_without_json_or_with_a_password_says_so(redis):
    with pytest.raises(BadInput, match="has no JSON module"):
        store_at(redis).check()
    with Redis.from_url(redis) as client:
        client.config_set("requirepass", "s3cret")
    for login, told in (("", "needs a"), (":s3cret-not@", "refuses the")):
        with pytest.raises(Rejected, match=told) as refusal:
            store_at(redis.replace("//", f"//{login}").removesuffix("/0")).check()
        assert "s3cret" not in str(refusal.value)


@pytest.mark.sources
def test_threads_whose_ids_begin_alike_stay_apart(redis_stack, tmp_path):
    agent = scenario.Local(redis_stack, tmp_path / "book")
    thread_ids = ["a", "a:b", "a:review", "a*", "a:__empty__", "ü [1]\\"]
    for thread_id in thread_ids:
        agent.run(thread_id, "parcel", scenario.order())
    with store_at(redis_stack).catalogue() as (catalogue, reader):
        assert catalogue.thread_ids() == thread_ids[::-1]
        census = catalogue.census()
    for thread_id in thread_ids:
        with store_at(redis_stack).catalogue() as (catalogue, reader):
            assert (reader.extent(thread_id).checkpoints, [*reader.rows.subgraphs(thread_id).values()]) == (5, [2])
            assert catalogue.heads([thread_id])[0].tally == census[thread_id]


@pytest.mark.sources
@pytest.mark.parametrize("kind", ["ShallowRedisSaver", "AsyncShallowRedisSaver"])
def test_a_shallow_saver_shows_its_one_checkpoint(kind, redis_stack, tmp_path):
    agent, tallies = scenario.Local(redis_stack, tmp_path / "book", kind=kind), []
    for given, status in (({"value": scenario.order()}, "interrupted"), ({"resume": "yes"}, "done")):
        agent.run("a:b", "parcel", **given)
        with store_at(redis_stack).catalogue() as (catalogue, reader):
            assert (reader.extent("a:b").checkpoints, reader.head("a:b").status) == (1, status)
            tallies.append(catalogue.census()["a:b"])
    assert tallies[0] != tallies[1]


def test_the_threads_of_langgraph_js_are_named_as_not_read(url, keys, site):
    load_redis(url)
    assert store_at(url).skipped() == []
    checkpoint = "1f0e4d11-6b9a-6000-8002-6d6c8386012a"
    for key in (f"js:1::{checkpoint}", f"js:1:tools:abc:{checkpoint}", "js-2::shallow", f"left:tools:abc:{checkpoint}"):
        keys.json().set(f"checkpoint:{key}", "$", {})
    site.serve(url)
    of_js, other = site.get("/api/v1/sources").json()[0]["skipped"]
    assert of_js.startswith("Not read: js-2, js:1. These threads have the keys of LangGraph.js")
    assert other.startswith(f"Not read: left:tools:abc:{checkpoint}. ")
