"""The index of a running server follows its source: SQLite into SQLite, and PostgreSQL into PostgreSQL."""

import psycopg
import pytest
from langgraph.types import Command

from tests.support import lists, servers
from tests.support.chats import Chats
from tests.support.dashboard import Installation
from tests.support.orders import Orders, saver_at
from tests.support.servers import wait_for
from tests.support.stores import FIXTURES, copy_of


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shop(request, tmp_path_factory):
    folder, url, own = tmp_path_factory.mktemp("index"), None, {}
    if request.param == "postgres":
        server = request.getfixturevalue("postgres")
        url, own = server.create(), {"AGENTDEBUG_DATABASE_URL": server.create()}
    orders, installation = Orders(folder, url), Installation(folder, **own)
    installation.run("migrate")
    with installation.serving("serve", orders.url) as dashboard:
        yield orders, dashboard.indexed()


def listed(api, **query):
    return [thread["thread_id"] for thread in api.get("sources/default/threads", **query)["threads"]]


def test_it_notices_a_new_thread_a_write_and_a_deletion(orders, operator):
    thread = orders.start("trip", city="Lisbn")
    wait_for(lambda: listed(operator, q=thread, status="failed"))
    head = orders.state(thread)
    with saver_at(orders.url) as saver:
        saver.put_writes(head.config, [("__error__", "the hotel is overbooked")], head.tasks[1].id)
        assert wait_for(lambda: listed(operator, q="overbooked")) == [thread]
        saver.delete_thread(thread)
    wait_for(lambda: not listed(operator, q=thread))
    assert listed(operator, q="overbooked") == []
    assert not any("overbooked" in group["message"] for group in operator.get("inbox")["groups"])


def test_it_notices_a_late_commit(site, postgres, tmp_path):
    def found(thread):
        site.serve(orders.url)
        return site.api("threads", q=thread)["threads"]

    orders = Orders(tmp_path, postgres.create())
    early = orders.start("closure")
    assert found(early)
    with psycopg.connect(orders.url) as slow:
        slow.execute(
            "INSERT INTO checkpoints (thread_id, checkpoint_ns, checkpoint_id, checkpoint, metadata)"
            " SELECT 'late', '', checkpoint_id, checkpoint, metadata FROM checkpoints WHERE thread_id = %s",
            [early],
        )
        later = orders.start("closure")
        wait_for(lambda: found(later))
        assert not found("late")
    wait_for(lambda: found("late"))


def test_filters_sorts_and_pages(orders, operator):
    threads = [orders.start("basket", lines=[f"SKU-{n}", "café 東京"]) for n in range(5)]
    orders.invoke(threads[0], Command(resume=True))
    newest = [threads[0], *threads[:0:-1]]
    wait_for(
        lambda: listed(operator, graph="basket", q="café") == newest and listed(operator, graph="basket", status="done")
    )
    assert listed(operator, metadata="graph_id=basket", sort="oldest", since="1h") == newest[::-1]
    assert listed(operator, node="bill", status="interrupted") == newest[1:]
    assert listed(operator, graph="basket", sort="longest")[0] == threads[0]
    assert listed(operator, graph="basket", until="2020-01-01") == []
    assert listed(operator, q="sku-3 東京") == [threads[3]]
    for query in ('"', "a' OR 1=1 --", "*", "\0", "x:* | !y", "NEAR(", "%"):
        assert listed(operator, q=query, graph="basket") == []

    paged, after = [], ""
    while after is not None:
        page = operator.get("sources/default/threads", graph="basket", limit=2, after=after)
        paged, after = paged + [thread["thread_id"] for thread in page["threads"]], page["next"]
    assert paged == newest
    for bad in ({"status": "broken"}, {"since": "yesterday-ish"}, {"after": "x"}, {"metadata": "tier"}):
        assert next(iter(bad)) in operator.get("sources/default/threads", 400, **bad)["detail"]


def test_secrets_are_neither_indexed_nor_found(orders, operator):
    customer = {"password": "swordfish", "note": "uses Bearer abcd1234efgh from Zanzibar\0"}
    thread = orders.start("checkout", cents=1, customer=customer)
    assert wait_for(lambda: listed(operator, q="zanzibar")) == [thread]
    assert operator.get("sources/default/search", id=thread, q="zanzibar")["hits"]
    for secret in ("swordfish", "abcd1234efgh"):
        assert listed(operator, q=secret) == []
        assert operator.get("sources/default/search", id=thread, q=secret)["hits"] == []


def test_like_failures_are_one_group_which_returns_from_muting_when_it_grows(orders, operator):
    def group(**query):
        return next((g for g in operator.get("inbox", **query)["groups"] if "unknown city zone" in g["message"]), {})

    threads = {orders.start("trip", city=f"zone {n}") for n in (17, 2048)}
    wait_for(lambda: group().get("threads") == 2)
    assert set(listed(operator, group=group()["id"])) == threads
    assert (group()["node"], sum(group()["trend"])) == ("book_hotel", 2)
    operator.post(f"inbox/{group()['id']}/mute")
    assert (group(), group(muted=True)["threads"]) == ({}, 2)
    orders.start("trip", city="zone 9")
    assert wait_for(group)["threads"] == 3


def test_either_database_finds_and_counts_alike(orders, operator):
    lists.write(Chats(orders.folder, orders.url))
    wait_for(lambda: len(listed(operator, metadata=lists.OURS)) == lists.THREADS)
    for query, expected in lists.FILTERS:
        assert sorted(listed(operator, metadata=lists.OURS, **query)) == expected.split(), query
    day = operator.get("sources/default/threads", q="support-103")["threads"][0]["updated_at"][:10]
    assert "support-1031" in listed(operator, q="support-103", since=day, until=day)
    counts = operator.get("sources/default/threads", q="support-103", status="done", counts=True)["counts"]
    assert counts == {"threads": {"done": 1, "interrupted": 1}, "capped": []}


def test_a_source_that_is_down_leaves_the_others_working(installation, tmp_path):
    copy_of(FIXTURES / "incidents/tool-loop", installation.folder)
    (installation.folder / "agentdebug.toml").write_text(
        '[sources.up]\nurl = "tool-loop.sqlite"\n[sources.shaky]\nurl = "${SHAKY}"\n[sources.unset]\nurl = "${UNSET}"'
    )
    with servers.postgres() as server:
        orders = Orders(tmp_path, server.create())
        thread = orders.start("closure")
        installation.env["SHAKY"] = orders.url
        with installation.serving("serve") as dashboard:
            api = dashboard.api()
            wait_for(lambda: api.get("sources/shaky/threads")["threads"])
            server.stop()
            try:
                wait_for(lambda: api.get("sources/shaky/threads")["source"]["down"])
                page = dashboard.session().get(f"{dashboard.url}/sources/shaky/threads").text
                assert all(text in page for text in ("shaky is down", "last checked", thread))
                api.get("sources/shaky/thread", 503, id=thread)
                assert "UNSET" in api.get("sources")[2]["error"]
                assert api.get("sources/up/thread", id="analyst-6")["status"] == "pending"
            finally:
                server.start()
            wait_for(lambda: not api.get("sources/shaky/threads")["source"]["down"])
            assert servers.PASSWORD not in page + dashboard.output()
