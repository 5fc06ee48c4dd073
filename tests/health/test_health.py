"""Each figure of the health page, against threads whose truth is known."""

import random
import sqlite3
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.graph import START, StateGraph
from prometheus_client.parser import text_string_to_metric_families

from agentdebug import config
from agentdebug.access import accounts, grants
from agentdebug.access.models import User
from agentdebug.health import charts, surveys
from agentdebug.health.models import Sample, Survey
from agentdebug.runs import queue
from agentdebug.runs.models import Run
from checkpoints.production.models import Repair, Resume
from checkpoints.sources import sizes
from checkpoints.threads.index.heads import index_of
from checkpoints.threads.index.upkeep import refresh
from checkpoints.threads.models import SourceIndex
from tests.fixtures import make_fleet
from tests.support.orders import Orders, saver_at
from tests.support.site import text_of
from tests.support.stores import FIXTURES, copy_of, store_at
from tests.support.webhooks import webhook


def look(site, url):
    """What the index's workers do by themselves, with nothing left to wait for."""
    SourceIndex.objects.update(marks={})
    site.serve(url)
    Survey.objects.update(sized_at=0)
    surveys.survey(site.store, index_of(site.store))
    surveys.scan(site.store, index_of(site.store))


def scrape(site):
    families = text_string_to_metric_families(site.get("/metrics").content.decode())
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        (found,) = [s.value for s in samples if s.name == f"agentdebug_{name}" and labels.items() <= s.labels.items()]
        return found

    return value


def figures(site):
    return site.get("/api/v1/health").json()["sources"][0]


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def orders(request, tmp_path):
    return Orders(tmp_path, request.getfixturevalue("postgres").create() if request.param == "postgres" else None)


def test_statuses_and_ages_are_those_of_the_fleet(site, tmp_path):
    url, end = str(tmp_path / "fleet.sqlite"), datetime.now(UTC) - timedelta(days=2)
    made = make_fleet.make_fleet(url, make_fleet.Sizes(30, 0, 0, 0), seed=1, end=end, days=3)["statuses"]
    look(site, url)
    metric, found = scrape(site), figures(site)
    assert found["threads"] == {"done": made.pop("finished"), **made}
    assert metric("threads", status="failed") == metric("failed_threads", node="tools") == made["failed"]
    for name, status in (("stalled_threads", "pending"), ("waiting_threads", "interrupted")):
        assert metric(name) == metric(f"{name}_within", age="7d") == made[status] > 0
        assert metric(f"{name}_within", age="1d") == 0
        assert 2 < metric(f"{name}_oldest_seconds") / 86_400 < 5.1
    assert found["history"][0]["threads"]["failed"] == made["failed"]
    assert f"Failed {made['failed']} Stalled {made['pending']}" in text_of(site.get("/health"))


def test_what_becomes_of_a_failure_is_followed_whoever_moves_it_on(site, orders):
    mended, worse, deleted, left = (orders.start("checkout", cents=0) for _ in range(4))
    look(site, orders.url)
    head = orders.state(mended).config["configurable"]["checkpoint_id"]
    place = {"source": "default", "thread_id": mended, "head_id": head, "created_by": accounts.shell_user()}
    Repair.objects.create(**place, state="applied")
    Repair.objects.create(**place, state="stale")
    Resume.objects.create(**{**place, "head_id": "later"}, state="finished", plan={"will_run": ["charge"]})
    orders.invoke(mended, {"cents": 5})
    orders.invoke(worse, {"cents": -1})
    with saver_at(orders.url) as saver:
        saver.delete_thread(deleted)
    look(site, orders.url)
    outcomes = {"failed": 2, "recovered": 1, "failed_again": 1, "deleted": 1}
    ours = {"repairs": {"applied": 1, "stale": 1}, "resumes": {"finished": 1}}
    assert figures(site)["nodes"] == [{"node": "charge", **outcomes, **ours}]
    metric = scrape(site)
    assert metric("failure_outcomes", node="charge", outcome="recovered") == metric("conflicts", kind="stale") == 1
    assert metric("recoveries", node="charge", kind="resume", outcome="finished") == 1
    assert left not in site.get("/metrics").content.decode()


def test_an_unknown_operation_is_as_old_as_its_call(site, tmp_path):
    orders = Orders(tmp_path)
    orders.start("payroll", cents=13)
    with closing(sqlite3.connect(orders.url)) as db, db:
        db.execute("UPDATE agentdebug_operations SET created_at = created_at - 7200")
    look(site, orders.url)
    metric = scrape(site)
    assert (metric("unknown_operations"), metric("unknown_operations_within", age="1h")) == (1, 0)
    assert 7200 < metric("unknown_operations_oldest_seconds") < 7300


@pytest.mark.parametrize(
    ("incident", "kind"), [("concurrent-runs", "concurrent_runs"), ("parallel-write-conflict", "parallel_writes")]
)
def test_conflicts_are_counted(incident, kind, site, tmp_path):
    look(site, copy_of(FIXTURES / "incidents" / incident, tmp_path))
    assert {name for name, count in figures(site)["conflicts"].items() if count} == {kind}


def test_read_and_decoding_errors_and_the_lag(site, tmp_path):
    orders = Orders(tmp_path)
    damaged, _ = (orders.start("checkout", cents=1) for _ in range(2))
    with closing(sqlite3.connect(orders.url)) as db, db:
        db.execute("UPDATE checkpoints SET checkpoint = x'8f00' WHERE thread_id = ?", [damaged])
    look(site, orders.url)
    metric = scrape(site)
    assert (metric("undecodable_threads"), metric("source_up"), metric("read_errors_total", of="source")) == (1, 1, 0)
    assert metric("index_lag_seconds") < 60

    (tmp_path / "orders.sqlite").rename(tmp_path / "moved")
    SourceIndex.objects.update(checked_at=time.time() - 600)
    refresh(site.store), refresh(site.store)
    metric = scrape(site)
    assert (metric("source_up"), metric("read_errors_total", of="source")) == (0, 2)
    assert metric("index_lag_seconds") >= 600
    assert "The source cannot be read There is no file" in text_of(site.get("/health"))


def test_an_unreadable_thread_is_counted_and_an_unread_source_is_not_up(site, tmp_path):
    damaged = (orders := Orders(tmp_path)).start("checkout", cents=1)
    with closing(sqlite3.connect(orders.url)) as store, store:
        store.execute("UPDATE checkpoints SET checkpoint = x'8f00' WHERE thread_id = ?", [damaged])
    config.use_sources({"default": store_at(orders.url).config})
    assert scrape(site)("source_up") == 0
    look(site, orders.url)
    assert (scrape(site)("source_up"), scrape(site)("threads", status="unreadable")) == (1, 1)
    assert "unreadable" in text_of(site.get("/health"))


@pytest.mark.parametrize("orders", ["sqlite", "postgres"], indirect=True)
def test_storage_names_the_largest_and_forgets_the_deleted(site, orders):
    noise = random.Random(0).randbytes(100_000).hex()  # PostgreSQL cannot compress it
    for _ in range(5):
        orders.start("checkout", cents=1)
    look(site, orders.url)
    Sample.objects.update(at=time.time() - 2 * 86_400)
    before = figures(site)["storage"]["bytes"]
    large = orders.start("checkout", cents=1, customer={"notes": noise})
    wordy = orders.start("trip", city=noise[:30_000])  # PostgreSQL's saver keeps text inside the checkpoint
    look(site, orders.url)

    storage = figures(site)["storage"]
    assert [thread["thread_id"] for thread in storage["largest_threads"][:2]] == [large, wordy]
    channels = {channel["channel"]: channel["bytes"] for channel in storage["largest_channels"]}
    copies = sum("customer" in state.values for state in orders.history(large)) if "sqlite" in orders.url else 1
    assert channels["customer"] == pytest.approx(200_000 * (copies + 1), rel=0.05)  # and once as a write
    assert channels["city"] >= 2 * 29_000
    assert storage["bytes"] - before > storage["largest_threads"][0]["bytes"] > channels["customer"]
    assert storage["growth_bytes_a_day"] == pytest.approx((storage["bytes"] - before) / 2, rel=0.01)
    assert scrape(site)("largest_thread_bytes", rank="1") == storage["largest_threads"][0]["bytes"]
    assert large in text_of(site.get("/health", days=7))

    with saver_at(orders.url) as saver:
        saver.delete_thread(large)
    SourceIndex.objects.update(marks={})
    site.serve(orders.url)
    assert large not in text_of(site.get("/health")) + str(Survey.objects.values().get())


def test_an_empty_store_and_one_of_another_kind(site, orders):
    look(site, orders.url)
    assert sizes.largest(site.store) == ([], [])
    assert "No node has failed" in text_of(site.get("/health"))
    with webhook() as server:
        config.use_sources({"default": store_at(server.url).config})
        assert figures(site)["storage"]["unavailable"] in text_of(site.get("/health"))


def test_a_queue_without_a_worker_is_called_out(site):
    queue.enqueue("apply", 1, "lock", "busy")
    Run.objects.update(created_at=datetime.now(UTC) - timedelta(minutes=5))
    metric = partial(scrape(site), queue="production")
    assert (metric("queue_workers"), metric("queue_runs", state="queued")) == (0, 1)
    assert metric("queue_longest_wait_seconds") >= 300
    assert "No worker serves the production queue" in text_of(site.get("/health"))


def test_names_from_a_thread_stay_text(site, tmp_path):
    name, url = '<script>"a\\\nb', tmp_path / "odd.sqlite"
    with saver_at(url) as saver, suppress(ZeroDivisionError):
        graph = StateGraph(dict).add_node(name, lambda _: 1 / 0).add_edge(START, name).compile(saver)
        graph.invoke({"a": 1}, {"configurable": {"thread_id": "<img src=x>"}})
    look(site, url)
    assert scrape(site)("failed_threads", node=name) == 1
    page = site.get("/health").content.decode()
    assert "&lt;img src=x&gt;" in page
    assert '<script>"' not in page


def test_who_may_see_what(site, tmp_path):
    look(site, Orders(tmp_path).url)
    config.use_sources({"default": site.store.config, "other": store_at(tmp_path / "other", name="other").config})
    site.get("/health", 404, source="nowhere")
    site.get("/health", 400, days=2)

    admin = accounts.shell_user()
    site.sign_in("none")
    user = User.objects.get(name="none")
    grants.grant(user, "viewer", "default", thread_id="one", by=admin)
    for path in ("/health", "/metrics", "/api/v1/health"):
        site.get(path, 403)
    grants.grant(user, "viewer", "other", by=admin)
    assert site.get("/api/v1/health").json().keys() == {"sources"}
    assert figures(site)["name"] == "other"
    assert 'source="default"' not in site.get("/metrics").content.decode()
    site.get("/health", 403, source="default")

    site.client.defaults["HTTP_AUTHORIZATION"] = "Bearer wrong"
    site.get("/metrics", 401)
    del site.client.defaults["HTTP_AUTHORIZATION"]
    site.get("/metrics")
    site.client.logout()
    site.get("/metrics", 401)


@given(st.lists(st.integers(0, 10**15), min_size=1, max_size=8))
def test_a_line_stays_inside_its_chart_and_breaks_at_a_gap(values):
    points = [(n * 10 + 100 * (n > 3), value) for n, value in enumerate(values)]
    chart = charts.over_time([charts.Series("stored", points)], 30, str)
    assert max(values) <= int(chart.ticks[0]) == 2 * int(chart.ticks[1]) <= max(2, 2 * max(values))
    assert chart.lines[0].path.count("M") == 1 + (len(values) > 4)
    assert "-" not in chart.lines[0].path
