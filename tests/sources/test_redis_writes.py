"""The Redis writer and retention, against writes that the real saver makes at the worst moment."""

import json
import math
import re
import sqlite3
import uuid
from contextlib import closing, suppress
from pathlib import Path

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.types import Command
from msgspec import json as fast_json
from msgspec.structs import replace

from agentdebug.core.errors import Conflict, Rejected, Stale, Unavailable
from checkpoints.history.queries.fingerprints import fingerprint
from checkpoints.history.storage.ids import id_after
from checkpoints.history.storage.rows import StoredRows
from checkpoints.production.common.redis import watching
from checkpoints.production.common.redis.floats import spelt_exactly
from checkpoints.production.common.source_writes import writing
from checkpoints.production.retention import redis_orphans, source_rows
from tests.sources.redis_savers import FULL, SHALLOW, RedisOrders, contents
from tests.support.dashboard import Installation
from tests.support.stores import store_at
from tests.support.team import approved, reached

pytestmark = [pytest.mark.sources, pytest.mark.django_db]


@pytest.fixture(params=[FULL[0], *SHALLOW])
def orders(request, redis_stack, tmp_path):
    return RedisOrders(tmp_path, redis_stack, request.param, ttl={"default_ttl": 60, "refresh_on_read": True})


def next_checkpoint(reader, thread):
    (row,) = reader.rows.stored([reader.head(thread).header.ref]).checkpoints
    state = {**json.loads(row.data), "id": id_after(row.id)}
    return StoredRows([replace(row, id=state["id"], parent_id=row.id, data=json.dumps(state).encode())])


def head_of(orders, thread):
    return orders.state(thread).config["configurable"]["checkpoint_id"]


def paused(orders, name, before):
    orders.invoke(thread := f"{name}-1", {"order": thread}, interrupt_before=[before])
    return thread


def a_new_checkpoint(orders):
    thread = orders.start("checkout", cents=0)
    return thread, lambda: orders.invoke(thread, {"cents": 1})


def a_first_result(orders):
    thread = paused(orders, "closure", "ask_twice")
    return thread, lambda: put(orders, thread, [("erase", "no")])


def a_question_replaced_in_its_key(orders):
    thread = orders.start("closure")
    return thread, lambda: put(orders, thread, [("__interrupt__", ["Another question?"])])


def a_subgraph_that_begins(orders):
    thread = paused(orders, "nested", "fulfil")

    def begin():
        with orders.graph(thread) as (graph, config):
            (task,), saved = graph.get_state(config).tasks, graph.checkpointer.get_tuple(config)
            inside = {"configurable": {"thread_id": thread, "checkpoint_ns": f"fulfil:{task.id}"}}
            graph.checkpointer.put(inside, {**saved.checkpoint, "id": id_after(task.id)}, saved.metadata, {})

    return thread, begin


def an_answer_inside_a_subgraph(orders):
    thread = orders.start("nested")
    return thread, lambda: put(orders, thread, [("__resume__", [True])], inside=True)


def put(orders, thread, writes, inside=False):
    with orders.graph(thread) as (graph, config):
        state = graph.get_state(config, subgraphs=True)
        state = state.tasks[0].state if inside else state
        graph.checkpointer.put_writes(state.config, writes, state.tasks[0].id)


RACES = [
    a_new_checkpoint,
    a_first_result,
    a_question_replaced_in_its_key,
    a_subgraph_that_begins,
    an_answer_inside_a_subgraph,
]


@pytest.fixture
def before_the_transaction(monkeypatch):
    """Has something happen once, after every check and just before MULTI."""

    def arrange(action):
        transact, waiting = watching.transact, [action]

        def late(*arguments):
            while waiting:
                waiting.pop()()
            return transact(*arguments)

        monkeypatch.setattr(watching, "transact", late)

    return arrange


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "guard off"])
@pytest.mark.parametrize("race", RACES)
def test_a_write_between_the_check_and_ours_is_caught(race, watched, orders, before_the_transaction, monkeypatch):
    orders.options = {}  # so that no renewal of a key gives the write away
    thread, write = race(orders)
    before_the_transaction(write)
    if not watched:
        monkeypatch.setattr(redis.client.Pipeline, "watch", lambda *_: None)
    with writing(store_at(orders.url), exclusive=True) as writer:
        rows = next_checkpoint(writer.reader, thread)
        if watched:
            with pytest.raises(Stale, match="Another run wrote"):
                writer.add(thread, rows)
        else:
            writer.add(thread, rows)
    assert (rows.checkpoints[0].id in json.dumps(contents(orders.url))) is not watched


@pytest.mark.parametrize("race", RACES)
def test_a_write_between_the_scan_and_the_watch_is_seen(race, orders, monkeypatch):
    thread, write = race(orders)
    watch, waiting, store = watching.WatchedRows._watch, [write], store_at(orders.url)
    with store.read() as reader:
        rows, approved_as = next_checkpoint(reader, thread), fingerprint(reader, thread)

    def late(*arguments):
        while waiting:
            waiting.pop()()
        watch(*arguments)

    monkeypatch.setattr(watching.WatchedRows, "_watch", late)
    with writing(store, exclusive=True) as writer, suppress(Stale):
        if fingerprint(writer.reader, thread) == approved_as:
            writer.add(thread, rows)
    assert not waiting and rows.checkpoints[0].id not in json.dumps(contents(orders.url))


def test_a_read_that_renews_the_keys_and_another_threads_run_do_not_stop_a_write(orders, before_the_transaction):
    thread = orders.start("checkout", cents=0)
    before_the_transaction(lambda: (orders.state(thread), orders.invoke(f"{thread}:2", {"order": "2", "cents": 1})))
    with writing(store_at(orders.url), exclusive=True) as writer:
        writer.add(thread, rows := next_checkpoint(writer.reader, thread))
    assert head_of(orders, thread) == rows.checkpoints[0].id


def test_a_write_whose_answer_is_lost_is_not_made_again_over_the_agents_next(redis_stack, tmp_path, monkeypatch):
    orders, transact = RedisOrders(tmp_path, redis_stack), watching.transact
    thread = orders.start("checkout", cents=0)

    def unanswered(*arguments):
        transact(*arguments)
        orders.invoke(thread, {"cents": 1})
        raise redis.WatchError("A ConnectionError occurred while watching one or more keys")

    monkeypatch.setattr(watching, "transact", unanswered)
    with writing(store_at(orders.url)) as writer:
        writer.add(thread, next_checkpoint(writer.reader, thread))
    assert (orders.state(thread).values["shipped"], orders.effects(thread)) == (True, ["charge 1"])


def test_writes_that_overtake_their_checkpoint_are_loaded_with_it(redis_stack, tmp_path):
    orders = RedisOrders(tmp_path, redis_stack)
    thread = orders.start("closure")
    with writing(store_at(orders.url)) as writer:
        rows = next_checkpoint(writer.reader, thread)
        (asked,) = writer.reader.rows.stored([writer.reader.head(thread).header.ref]).writes
        writer.add(thread, StoredRows(writes=[replace(asked, checkpoint_id=rows.checkpoints[0].id)]))
        writer.add(thread, rows)
    with orders.graph(thread) as (graph, config):
        assert [channel for _, channel, _ in graph.checkpointer.get_tuple(config).pending_writes] == ["__interrupt__"]


def test_what_redis_would_take_only_in_part_is_not_begun(redis_stack, tmp_path):
    orders = RedisOrders(tmp_path, redis_stack)
    thread, store = orders.start("closure", erase="a private value"), store_at(redis_stack)
    with store.read() as reader:
        (row,), (asked,) = (
            next_checkpoint(reader, thread).checkpoints,
            reader.rows.stored([reader.head(thread).header.ref]).writes,
        )
    whole = StoredRows([row], writes=[replace(asked, checkpoint_id=row.id)])

    def refused(store, rows, kind, told):
        before = contents(redis_stack)
        with pytest.raises(kind, match=told) as refusal, writing(store) as writer:
            writer.add(thread, rows)
        assert contents(redis_stack) == before and not re.search("private|s3cret", str(refusal.value))

    deep = row.data.replace(b'"a private value"', b"[" * 125 + b"]" * 125)
    refused(store, StoredRows([replace(row, data=deep)]), Conflict, "nested over 126")
    refused(store, StoredRows([replace(row, type="msgpack")]), Conflict, "not the JSON")
    with redis.Redis.from_url(redis_stack, protocol=2) as client:
        client.execute_command("ACL", "SETUSER", "half", "on", ">s3cret", "~*", "+@all", "-json.set")
        refused(store_at(redis_stack.replace("//", "//half:s3cret@")), whole, Rejected, "cannot be written")
        client.config_set("maxmemory", 1)
        refused(store, whole, Unavailable, "maxmemory")
        client.config_set("maxmemory", 0)
        client.set(f"write_keys_zset:{thread}:__empty__:{row.id}", "another application's")
        refused(store, whole, Conflict, "holds something else")
    with writing(store) as writer:  # one level less is as deep as Redis goes
        writer.add(thread, StoredRows([replace(row, data=deep.replace(b"[[]]", b"[]"))]))
    assert head_of(orders, thread) == row.id


def test_any_float_that_redis_holds_is_stored_again_exactly(redis_stack):
    @settings(max_examples=30)
    @given(st.lists(st.floats(-1e300, 1e300) | st.floats(0, 1), min_size=50, max_size=100))
    def check(numbers):
        held = stored(json.dumps(numbers))
        again = stored(fast_json.encode(spelt_exactly(keyspace, held)))
        assert [(x, math.copysign(1, x)) for x in again] == [(x, math.copysign(1, x)) for x in held]
        drifted.append(stored(json.dumps(held)) != held)

    def stored(text):
        return json.loads(keyspace.ask([("JSON.SET", "k", "$", text), ("JSON.GET", "k")])[1])

    drifted = []
    with store_at(redis_stack).adapter.keyspace(20) as keyspace:
        check()
        assert any(drifted) and keyspace.client.keys() == [b"k"]


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "guard off"])
def test_a_thread_that_moves_just_before_its_deletion_stays(watched, orders, before_the_transaction, monkeypatch):
    thread = orders.start("checkout", cents=1)
    before_the_transaction(lambda: orders.invoke(thread, {"cents": 2}))
    if not watched:
        monkeypatch.setattr(redis.client.Pipeline, "watch", lambda *_: None)
    source = source_rows.of(store_at(orders.url), [thread], write=True)
    with source.opened() as rows:
        rows.heads([thread])
        assert source.delete(thread, None) is not watched
    assert orders.state(thread).values.get("cents") == (2 if watched else None)


def planned(api, path="prunes", **asked):
    return reached(
        api, "prunes", api.post(path, 201, source="default", reason="tidying", **asked), "proposed", "refused"
    )


def finished(orders, thread):
    orders.invoke(thread, {"order": thread})
    with orders.graph(thread) as (graph, config):
        (question,) = graph.get_state(config).interrupts
    orders.invoke(thread, Command(resume={question.id: True}))


def test_retention_deletes_all_keys_of_a_thread_and_none_of_another(orders, tmp_path):
    """The threads that stay have ids and prefixes that make their keys look like those of the ones that go."""
    neighbour = RedisOrders(tmp_path, orders.server, orders.kind, checkpoint_prefix="b", checkpoint_write_prefix="bw")
    held = ["nested-a:fulfil", "nested-a:b:c", "nested-*"]
    for thread in held:
        finished(orders, thread)
    orders.invoke("nested-a:waits", {"order": "waits"})
    neighbour.invoke("nested-a", {"order": "theirs"})
    before, doomed = contents(orders.server), ["nested-a", "nested-a:b", "nested-[a]*"]
    for thread in doomed:
        finished(orders, thread)
    with Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(ledger=orders.ledger)).serving("serve") as served:
        for thread in held:
            served.api().post("retention-holds", 201, source="default", thread_id=thread, reason="a dispute")
        prune = planned(served.api(), older_than="0m")
        ours = [value for value in contents(orders.server).values() if value not in before.values()]
        assert prune["plan"]["checkpoints"] == sum("checkpoint_ts" in value for value in ours) > 0
        assert (prune["plan"]["kept"], prune["plan"]["bytes"] > 1000) == ({"hold": 3, "unfinished": 1}, True)
        assert approved(served.api("approver"), "prunes", prune, "finished", "stopped")["spared"] == {}
        listed = {thread["thread_id"] for thread in served.indexed().api().get("sources/default/threads")["threads"]}
    assert (contents(orders.server), listed) == (before, {*held, "nested-a:waits"})
    with redis.Redis.from_url(orders.server, protocol=2) as client:
        indexed = client.execute_command("FT.SEARCH", "checkpoint", "*", "LIMIT", 0, 0)[0]
    assert indexed == sum(key.startswith("checkpoint:") for key in before)


def test_the_agent_goes_on_from_the_last_checkpoint_that_is_kept(redis_stack, installation, tmp_path):
    orders = RedisOrders(tmp_path, redis_stack)
    finished(orders, thread := "nested-1")
    values, head = orders.state(thread).values, head_of(orders, thread)
    terms = ("--older-than", "0m", "--keep-last", 1, "--propose", "tidying", "--self-approve", "--allow-writes")
    installation.run("prune", redis_stack, *terms)
    assert set(contents(redis_stack)) == {
        f"checkpoint:{thread}:__empty__:{head}",
        f"checkpoint_latest:{thread}:__empty__",
    }
    assert [state.values for state in orders.history(thread)] == [values]
    finished(orders, thread)
    assert orders.effects(thread) == ["buy", "buy"]


def test_an_erasure_takes_what_we_kept_and_what_has_outlived_the_thread(orders, tmp_path):
    thread, word = orders.start("checkout", cents=0, customer={"name": "Zebediah"}), b"Zebediah"
    finished(orders, expired := "nested-old")
    with Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(ledger=orders.ledger)).serving("serve") as served:
        operator, approver = served.indexed().api(), served.api("approver")
        approver.approve("repairs", operator.create("repairs", thread_id=thread, set={"cents": 1}, reason="a test"))
        orders.invoke(thread, None)
        with redis.Redis.from_url(orders.server, protocol=2) as client:
            client.delete(f"checkpoint:{expired}:", *client.keys(f"checkpoint:{expired}:__empty__:*"))
            old = {"thread_id": thread, "checkpoint_ns": "__empty__", "channel": "customer", "blob": word.decode()}
            client.json().set(f"checkpoint_blob:{thread}:__empty__:customer:1", "$", old)  # as early savers kept values
        assert contents(orders.url, expired)
        assert any(word in file.read_bytes() for file in (tmp_path / "home").glob("agentdebug.sqlite3*"))
        for erased in (expired, thread):  # an erasure rewrites our file, which then knows of no dropped thread
            erasure = planned(operator, "erasures", thread_id=erased)
            assert approved(approver, "prunes", erasure, "finished", "stopped", "stale")["state"] == "finished"
    assert contents(orders.url) == {}
    assert not any(word in file.read_bytes() for file in (tmp_path / "home").glob("agentdebug.sqlite3*"))


def test_an_erasure_finds_the_keys_of_a_thread_that_we_never_saw(orders, tmp_path):
    """The keys that stay are just as orphaned, but of other threads or of a saver with other prefixes."""
    neighbour = RedisOrders(tmp_path, orders.server, orders.kind, checkpoint_prefix="b", checkpoint_write_prefix="bw")

    def expire(*patterns):
        with redis.Redis.from_url(orders.server, protocol=2) as client:
            client.delete(*(key for pattern in patterns for key in client.keys(pattern)))

    for thread in ("nested-a:fulfil", f"nested-a:{uuid.uuid4()}", "nested-a:b:c"):
        finished(orders, thread)
    neighbour.invoke("nested-a", {"order": "theirs"})
    expire("checkpoint:*", "checkpoint_write:*", "bw:*")
    before = contents(orders.server)
    for thread in ("nested-a", "nested-writes"):
        finished(orders, thread)
    expire("checkpoint:*", "checkpoint_write:nested-a:*")
    with redis.Redis.from_url(orders.server, protocol=2) as client:
        client.json().set("checkpoint_blob:old:__empty__:name:1", "$", {"thread_id": "old", "channel": "name"})
    with Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(ledger=orders.ledger)).serving("serve") as served:
        operator, approver = served.api(), served.api("approver")
        for thread in ("nested-a", "nested-writes", "old"):
            erasure = planned(operator, "erasures", thread_id=thread)
            assert approved(approver, "prunes", erasure, "finished", "stopped", "stale")["state"] == "finished"
        operator.post("erasures", 404, source="default", thread_id="nested-a:b", reason="tidying")
    assert contents(orders.server) == before


def test_a_thread_that_begins_again_while_its_orphaned_keys_go_keeps_its_new_ones(orders, before_the_transaction):
    thread = orders.start("checkout", cents=1)
    with redis.Redis.from_url(orders.server, protocol=2) as client:
        client.delete(*client.keys("checkpoint:*"), *client.keys("checkpoint_write:*"))
    before_the_transaction(lambda: orders.invoke(thread, {"cents": 2}))
    redis_orphans.erase(store_at(orders.url), thread)
    assert orders.state(thread).values["cents"] == 2
    stored = contents(orders.server)
    listed = {key for value in stored.values() if type(value) is list for key, _ in value}
    assert listed == {key for key in stored if key.startswith("checkpoint_write:")}


@pytest.mark.parametrize("written", [True, False])
@pytest.mark.parametrize("kind", SHALLOW)
def test_a_worker_that_died_learns_whether_a_shallow_repair_was_written(kind, written, redis_stack, tmp_path):
    """The agent has run on since, so the repair's own checkpoint is gone either way."""
    orders = RedisOrders(tmp_path, redis_stack, kind)
    thread = orders.start("checkout", cents=0)
    installation = Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(ledger=orders.ledger))
    with installation.serving("serve") as served:
        operator, before = served.api(), contents(redis_stack)
        repair = operator.create("repairs", thread_id=thread, set={"cents": 5}, reason="a test")
        served.api("approver").approve("repairs", repair)
    if not written:
        with redis.Redis.from_url(redis_stack, protocol=2) as client:
            client.json().set(key := f"checkpoint:{thread}:", "$", before[key])
    orders.invoke(thread, None if written else {"cents": 7})
    with closing(sqlite3.connect(tmp_path / "home/agentdebug.sqlite3")) as ours, ours:
        ours.execute("UPDATE repairs_repair SET state = 'applying'")
        ours.execute("UPDATE runs_run SET state = 'queued' WHERE kind = 'apply'")
    before = contents(redis_stack)
    with installation.serving("serve") as served:
        assert served.api().settled("repairs", repair)["state"] == ("applied" if written else "stale")
    assert contents(redis_stack) == before


def test_the_commands_in_the_manual_are_enough(orders, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    to_read, to_write = map(str.split, re.findall(r"^    (\+.*)", manual, re.MULTILINE))
    reading = ["on", ">pw", "~checkpoint*", "~write_keys_zset:*", "~write_registry:*", *to_read]
    with redis.Redis.from_url(orders.server, protocol=2) as client:
        client.execute_command("ACL", "SETUSER", "reader", *reading)
        client.execute_command("ACL", "SETUSER", "writer", *reading, *to_write)
    thread = orders.start("checkout", cents=0, customer={"score": 0.1 + 0.2})
    urls = {
        key: orders.url.replace("//", f"//{user}:pw@") for key, user in (("url", "reader"), ("write_url", "writer"))
    }
    with Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file(ledger=orders.ledger, **urls)).serving(
        "serve"
    ) as served:
        operator, approver = served.api(), served.api("approver")
        approver.approve("repairs", operator.create("repairs", thread_id=thread, set={"cents": 5}, reason="a test"))
        assert approver.approve("resumes", operator.create("resumes", thread_id=thread))["state"] == "finished"
        approved(approver, "prunes", planned(operator, older_than="0m"), "finished", "stopped")
    assert (contents(orders.url), orders.effects(thread)) == ({}, ["charge 5"])
