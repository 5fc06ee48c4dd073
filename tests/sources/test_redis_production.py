"""Repairs, resumes and quarantine on a real Redis. LangGraph's own savers write the threads, and go on from ours."""

import base64
import re

import pytest
import redis
from langgraph.checkpoint.base.id import uuid6
from langgraph.types import Command

from agentdebug.sdk import Held
from tests.sources import servers
from tests.sources.redis_savers import FULL, SHALLOW, RedisOrders, contents
from tests.support.dashboard import Installation
from tests.support.servers import wait_for
from tests.support.site import text_of
from tests.support.team import approved, reached

pytestmark = pytest.mark.sources
HOUR = 3600
SETTINGS = {
    "RedisSaver": {},
    "AsyncRedisSaver": {"checkpoint_prefix": "shop:cp", "checkpoint_write_prefix": "w", "ttl": {"default_ttl": 60}},
    "ShallowRedisSaver": {"ttl": {"default_ttl": 60, "refresh_on_read": True}},
    "AsyncShallowRedisSaver": {},
}


@pytest.fixture(scope="module", params=SETTINGS)
def shop(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    with servers.redis_stack() as server:
        orders = RedisOrders(folder, server, request.param, **SETTINGS[request.param])
        with Installation(folder, AGENTDEBUG_CONFIG=orders.config_file(ledger=orders.ledger)).serving(
            "serve"
        ) as served:
            yield orders, served


def only(*kinds):
    return pytest.mark.parametrize("shop", kinds, indirect=True)


@pytest.fixture
def repaired(operator, approver):
    def repair(thread, **asked):
        made = approver.approve("repairs", operator.create("repairs", thread_id=thread, reason="a test", **asked))
        assert made["state"] == "applied", made["message"]
        return made

    return repair


@pytest.fixture
def resumed(operator, approver):
    def resume(thread, ending="finished", **asked):
        made = approver.approve("resumes", operator.create("resumes", thread_id=thread, **asked))
        assert made["state"] == ending, made["message"]
        return made

    return resume


@pytest.fixture
def undone(operator, approver):
    def undo(repair):
        made = approver.approve(
            "repairs", operator.settled("repairs", operator.post(f"repairs/{repair['id']}/undo", 201))
        )
        assert made["state"] == "applied", made["message"]
        return made

    return undo


def test_the_agent_itself_goes_on_from_a_repair(orders, repaired, operator):
    thread = orders.start("checkout", cents=0)
    before = contents(orders.url, thread)
    repair = repaired(thread, set={"cents": 4900})
    state, after = orders.state(thread), contents(orders.url, thread)
    assert [change["path"] for change in repair["changes"]] == ["cents"]
    assert (state.values["cents"], state.next, orders.effects(thread)) == (4900, ("charge",), [])
    assert state.metadata["agentdebug_approver"].startswith("approver")
    if orders.kind in FULL:
        assert [key for key in before if after[key] != before[key]] == [key for key in before if "_latest:" in key]
        assert orders.history(thread)[0].config == state.config  # this is asked of the search index
    orders.invoke(thread, None)
    assert (orders.state(thread).values["shipped"], orders.effects(thread)) == (True, ["charge 4900"])
    assert operator.get(f"repairs/{repair['id']}")["state"] == "applied"


def comparable(orders, thread):
    """Returns a thread's keys and what they hold, without its ids and times, and without our stamps."""

    def plain(value):
        if isinstance(value, dict):
            kept = {
                k: v for k, v in value.items() if not k.startswith("agentdebug_") and k not in ("ts", "checkpoint_ts")
            }
            if "blob" in kept:
                kept["blob"] = base64.b64decode(kept["blob"]).decode(errors="replace")
            return sorted([plain(key), plain(part)] for key, part in kept.items()), "checkpoint_ts" in value
        if isinstance(value, list | tuple):
            return sorted(map(plain, value), key=repr)
        if isinstance(value, str):
            value = re.sub(r'"agentdebug_\w+":("[^"]*"|\d+),', "", value.replace(thread, "THREAD"))
            return re.sub(
                r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=\d{32})\.[\d.e-]+|(?<=\")[0-9a-f]{32}", "ID", value
            )
        return value

    stored = contents(orders.url, thread)
    for value in stored.values():
        # Now and then a task's writes overtake their checkpoint, and the saver's own mark is lost. Ours never may be.
        if "has_writes" in value and "agentdebug_resume" not in value["metadata"]:
            value["has_writes"] = (
                f"write_keys_zset:{thread}:{value['checkpoint_ns']}:{value['checkpoint_id']}" in stored
            )
    return sorted(repr([plain(key), plain(value)]) for key, value in stored.items())


@pytest.mark.parametrize("name", ["nested", "closure", "fan"])
def test_a_resume_writes_what_the_saver_itself_writes(name, orders, resumed):
    ours, theirs = threads = f"{name}-ours", f"{name}-theirs"
    for thread in threads:
        orders.invoke(thread, {"order": thread}, interrupt_before=["parcel"] if name == "fan" else None)
        (orders.folder / f"up-{thread}").touch()
    answers = [{question.id: "yes" for question in orders.state(thread).interrupts} for thread in threads]
    resumed(ours, "interrupted" if name == "closure" else "finished", answers=answers[0])
    orders.invoke(theirs, Command(resume=answers[1]) if answers[1] else None)
    assert comparable(orders, ours) == comparable(orders, theirs)
    assert sorted(orders.effects(ours)) == sorted(orders.effects(theirs)) == EFFECTS[name]
    with redis.Redis.from_url(orders.server, protocol=2) as client:
        lives = [client.ttl(key) for key in contents(orders.url, ours)]
        indexes = [orders.options.get(f"checkpoint{part}_prefix", f"checkpoint{part}") for part in ("", "_write")]
        indexed = [
            [client.execute_command("FT.SEARCH", index, tag, "LIMIT", 0, 0)[0] for index in indexes]
            for tag in (f"@thread_id:{{{re.escape(thread)}}}" for thread in threads)
        ]
    assert indexed[0] == indexed[1] and all(indexed[0])
    assert all(HOUR - 60 < life < HOUR + 60 for life in lives) if "ttl" in orders.options else set(lives) == {-1}


EFFECTS = {"nested": ["buy"], "closure": [], "fan": ["first", "second", "third"]}


@only("AsyncRedisSaver")
def test_a_repair_gets_the_savers_whole_time_to_live_and_a_pinned_thread_none(orders, repaired):
    old, pinned = orders.start("checkout", cents=0), orders.start("checkout", cents=0)
    with redis.Redis.from_url(orders.server, protocol=2) as client:
        for key, value in contents(orders.url, old).items():  # as it would be 50 minutes later
            client.expire(key, 600)
            if "checkpoint_ts" in value:
                client.json().numincrby(key, "$.checkpoint_ts", -3_000_000)
        for key in contents(orders.url, pinned):
            client.persist(key)
        for thread, least, most in ((old, HOUR - 30, HOUR + 5), (pinned, -1, -1)):
            made = repaired(thread, set={"cents": 1})["checkpoint_id"]
            keys = [*contents(orders.url, made), f"shop:cp_latest:{thread}:__empty__"]
            assert len(keys) == 2 and all(least <= client.ttl(key) <= most for key in keys)


@pytest.mark.parametrize(("guard", "sent"), [("the ledger", 2), ("nothing", 3)])
def test_a_resume_repeats_no_effect_that_the_ledger_knows(guard, sent, orders, repaired, resumed):
    thread = orders.start("payroll", cents=5)
    assert len(orders.effects(thread)) == 1
    repaired(thread, set={"guarded": True})
    if guard == "nothing":
        orders.forget_operations(thread)
    resumed(thread)
    assert len(orders.effects(thread)) == sent  # the wage, and then the bonus


def test_a_finished_sibling_is_carried_over_and_not_run_again(orders, repaired, resumed):
    for go_on in (resumed, lambda thread: orders.invoke(thread, None)):
        thread = orders.start("trip", city="Lisbn")
        repaired(thread, set={"city": "Lisbon"})
        go_on(thread)
        assert orders.state(thread).values["itinerary"] == "FL-208 + H-31"
        assert orders.effects(thread) == ["flight", "hotel"]


def test_finished_sends_are_carried_over(orders, repaired):
    thread = orders.start("fan")
    repaired(thread, set={"log": ["checked"]})
    (orders.folder / f"up-{thread}").touch()
    orders.invoke(thread, None)
    assert orders.state(thread).values["log"] == ["checked", "first", "second", "third"]
    assert sorted(orders.effects(thread)) == ["first", "second", "third"]


def test_a_repair_inside_a_subgraph_does_not_start_it_again(orders, operator, repaired):
    thread = orders.start("nested", cents=1)
    (ns,) = operator.get("sources/default/thread", id=thread)["namespaces"]
    at = operator.get("sources/default/history", id=thread, ns=ns)["steps"][0]["checkpoint_id"]
    repaired(thread, at=at, set={"cents": 2})
    orders.invoke(thread, Command(resume=True))
    assert (orders.state(thread).values["cents"], orders.effects(thread)) == (2, ["buy"])


def test_an_open_question_is_carried_over_once(orders, repaired):
    thread = orders.start("basket", lines=["mug"])
    repaired(thread, set={"lines": ["lamp"]})
    assert len(orders.state(thread).interrupts) == 1
    orders.invoke(thread, Command(resume=True))
    assert orders.effects(thread) == ["bill lamp"]


def test_a_repair_stands_in_for_a_node(orders, repaired, resumed):
    thread = orders.start("checkout", cents=0)
    assert repaired(thread, set={"receipt": "by hand"}, as_node="charge")["next"] == ["ship"]
    resumed(thread)
    assert (orders.state(thread).values["shipped"], orders.effects(thread)) == (True, [])


@only("RedisSaver", "AsyncShallowRedisSaver")
def test_the_tool_call_of_a_langchain_agent_is_repaired_and_then_approved(orders, repaired, resumed):
    orders.invoke(thread := "reviewed-1", {"messages": ["Refund me"]})
    repaired(thread, set={"messages[1].tool_calls[0].args.cents": 99})
    resumed(thread, "interrupted")
    (question,) = orders.state(thread).interrupts
    resumed(thread, answers={question.id: {"decisions": [{"type": "approve"}]}})
    assert [message.type for message in orders.state(thread).values["messages"]] == ["human", "ai", "tool", "ai"]
    assert orders.effects("reviewed") == ["refund 99 with hunter2"]


@only("ShallowRedisSaver")
def test_a_batch_repairs_each_thread(orders, operator, approver):
    threads = [orders.start("checkout", cents=0) for _ in range(3)]
    asked = {"source": "default", "action": "repair", "thread_ids": threads, "set": {"cents": 5}, "per_minute": 600}
    batch = reached(operator, "batches", operator.post("batches", 201, **asked, reason="a test"), "proposed")
    approved(approver, "batches", batch, "finished", "stopped")
    assert [orders.state(thread).values["cents"] for thread in threads] == [5, 5, 5]


@only(*FULL)
def test_a_delta_channel_is_repaired(orders, repaired):
    thread = orders.start("notes", notes=["hello"])
    repaired(thread, set={"notes[0]": "hi"})
    orders.invoke(thread, Command(resume="Ana"))
    assert orders.state(thread).values["notes"] == ["hi", "draft", "Ana"]


def test_a_repair_is_undone_before_the_thread_runs(orders, operator, repaired, undone):
    thread = orders.start("trip", city="Lisbn")
    before = orders.state(thread)
    repair = repaired(thread, set={"city": "Porto"})
    undo = undone(repair)
    assert (orders.state(thread).values, orders.state(thread).next) == (before.values, before.next)
    assert operator.get(f"repairs/{repair['id']}")["message"] == f"Repair {undo['id']} undid it."
    undone(undo)
    assert orders.state(thread).values["city"] == "Porto"
    repaired(thread, set={"city": "Lisbon"})
    orders.invoke(thread, None)
    assert orders.effects(thread) == ["flight", "hotel"]


def test_a_repair_is_undone_after_the_thread_has_run(orders, repaired, undone):
    thread = orders.start("checkout", cents=-1)
    repair = repaired(thread, set={"cents": 5})
    orders.invoke(thread, None)
    undone(repair)
    assert (orders.state(thread).values["cents"], orders.state(thread).values["shipped"]) == (-1, True)


@only(*SHALLOW)
def test_an_old_update_that_a_shallow_saver_applies_again_is_shown_and_does_not_undo_a_repair(
    orders, operator, repaired
):
    thread = orders.start("nested", cents=1)
    orders.invoke(thread, Command(resume=True, update={"cents": 0}))
    with orders.graph(thread) as (graph, config):
        assert "cents" in [channel for _, channel, _ in graph.checkpointer.get_tuple(config).pending_writes]
    repaired(thread, set={"cents": 7})
    assert orders.state(thread).values["cents"] == 7


@only(*SHALLOW)
def test_an_old_answer_that_a_shallow_saver_would_give_again_is_found(orders, operator):
    thread = orders.start("basket", lines=["mug"])
    orders.invoke(thread, Command(resume=True))
    assert operator.get("sources/default/thread", id=thread)["findings"] == []
    orders.invoke(thread, {"lines": ["lamp"]})
    assert "stale-answer" in [found["check"] for found in operator.get("sources/default/thread", id=thread)["findings"]]
    orders.invoke(thread, None)
    assert orders.effects(thread) == ["bill mug", "bill mug+lamp"]  # nobody agreed to the second


def test_a_thread_that_moved_makes_a_repair_stale(orders, operator, approver):
    thread = orders.start("closure")
    repair = operator.create("repairs", thread_id=thread, set={"erase": "no"}, reason="a test")
    orders.invoke(thread, Command(resume="yes"))
    before = contents(orders.url, thread)
    approver.post(f"repairs/{repair['id']}/approve", 409, digest=repair["digest"])
    assert contents(orders.url, thread) == before


def test_a_run_that_loaded_the_thread_before_a_repair_supersedes_it(orders, operator, repaired):
    thread = orders.start("checkout", cents=0)
    with orders.graph(thread) as (graph, config):
        loaded = graph.checkpointer.get_tuple(config)
        repair = repaired(thread, set={"cents": 5})
        late = {**loaded.checkpoint, "id": str(uuid6())}
        graph.checkpointer.put(loaded.config, late, loaded.metadata, {})
    assert orders.state(thread).values["cents"] == 0
    assert operator.get(f"repairs/{repair['id']}")["state"] == "superseded"


def test_a_resume_stops_if_another_run_writes_to_its_thread(orders, operator, approver, repaired):
    thread = orders.start("checkout", cents=0)
    repaired(thread, set={"cents": 5})
    (hang := orders.folder / f"hang-{thread}").touch()
    resume = operator.create("resumes", thread_id=thread)
    approver.post(f"resumes/{resume['id']}/approve", digest=resume["digest"])
    wait_for(lambda: orders.effects(thread), what="the charge")
    with orders.graph(thread) as (graph, config):
        theirs = graph.update_state(config, {"receipt": "by hand"}, as_node="charge")
    hang.unlink()
    resume = operator.settled("resumes", resume)
    assert (resume["state"], "Another run wrote" in resume["message"]) == ("held", True)
    assert orders.state(thread).config["configurable"]["checkpoint_id"] == theirs["configurable"]["checkpoint_id"]


def test_a_quarantine_stops_our_resumes_and_a_guarded_saver(orders, operator, repaired, monkeypatch):
    guarded, unguarded = threads = orders.start("checkout", cents=0), orders.start("checkout", cents=0)
    for thread in threads:
        repaired(thread, set={"cents": 5})
        operator.post("quarantines", 201, source="default", thread_id=thread, reason="under investigation")
        assert "quarantined" in operator.post("resumes", 409, source="default", thread_id=thread)["detail"]
    wait_for(lambda: all(operator.get("sources/default/quarantine", id=id_)["reaches"] == ["sdk"] for id_ in threads))
    orders.invoke(unguarded, None)
    before = contents(orders.url, guarded)
    monkeypatch.setattr(orders, "guarded", True)
    with pytest.raises(Held):
        orders.invoke(guarded, {"cents": 6})
    assert (contents(orders.url, guarded), orders.effects(guarded)) == (before, [])
    assert orders.effects(unguarded) == ["charge 5"]


@only("RedisSaver")
def test_the_fence_is_refused_with_the_reason(shop):
    assert (
        "Redis cannot be made to refuse" in shop[1].installation.run("fence", "default", "--install", status=2).stderr
    )
    page = text_of(shop[1].session().get(f"{shop[1].url}/sources/default/protection"))
    assert "Redis cannot be made to refuse" in page and "No other writer gets in" in page


@only("RedisSaver")
@pytest.mark.parametrize("pointer", ["gone", "older"])
def test_a_thread_that_the_saver_would_not_load_from_its_head_is_left_alone(pointer, orders, operator):
    thread = orders.start("checkout", cents=0)
    with redis.Redis.from_url(orders.server, protocol=2) as client:
        client.delete(key := f"checkpoint_latest:{thread}:__empty__")
        if pointer == "older":
            client.set(key, min(client.keys(f"checkpoint:{thread}:*")))
    before = contents(orders.url, thread)
    for kind, asked in (("repairs", {"set": {"cents": 5}, "reason": "a test"}), ("resumes", {})):
        made = operator.create(kind, thread_id=thread, **asked)
        assert (made["state"], "checkpoint_latest" in made["message"]) == ("refused", True)
    assert contents(orders.url, thread) == before
