"""The list's filters and counts, and the inbox's tiles. `test_index.py` tries the same filters on PostgreSQL."""

import html
import re
from datetime import UTC, datetime

import pytest

from agentdebug import config
from agentdebug.access import accounts
from agentdebug.access.models import Grant
from checkpoints.threads.index import thread_list
from checkpoints.threads.models import IndexedThread
from tests.support import lists
from tests.support.chats import Chats
from tests.support.site import text_of

LIST = "/sources/default/threads"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    lists.write(chats := Chats(tmp_path_factory.mktemp("lists")))
    return chats.url


@pytest.fixture
def desk(written, site):
    site.serve(written)
    return site


def rows_of(response):
    return sorted(re.findall(r'<a class="strong" href="[^"]+">([^<]+)</a>', response.content.decode()))


def counts_of(response):
    pills = re.search(r'aria-label="Status">(.*?)</nav>', response.content.decode(), re.DOTALL)[1]
    return " ".join(re.sub("<[^>]*>", "", pill) for pill in re.findall("<a .*?</a>", pills))


def test_the_page_and_the_api_find_the_same_threads(desk):
    for query, expected in [*lists.FILTERS, ({"graph": "desk", "status": "failed"}, "nested")]:
        found = sorted(row["thread_id"] for row in desk.api("threads", **query)["threads"])
        assert found == rows_of(desk.get(LIST, **query)) == expected.split(), query


@pytest.mark.full
def test_the_command_finds_them_too(written, installation):
    def found(**query):
        names = {"q": "text", "ran": "node", "node": "at-node"}
        flags = [f"--{names.get(name, name)}={value}" for name, value in query.items()]
        return {row["thread_id"]: row for row in installation.json("threads", written, *flags)}

    for query, expected in lists.FILTERS:
        assert sorted(found(**query)) == expected.split(), query
    day = found()["nested"]["updated_at"][:10]
    assert ("nested" in found(since=day, until=day), found(until="2020-01-01")) == (True, {})


def test_a_row_names_every_node_at_which_its_thread_stands(desk):
    nodes = {row["thread_id"]: sorted(row["nodes"]) for row in desk.api("threads")["threads"] if row["nodes"]}
    assert nodes == {"support-1031": ["finance", "legal"], "nested": ["policy > audit", "policy > decide"]}
    assert "policy > decide, policy > audit" in text_of(desk.get(LIST, node="audit"))


def test_until_a_date_includes_that_day_and_no_more(desk):
    times = {"nested": "01T00:00", "support-1030": "01T23:59:59.9", "support-1031": "02T00:00"}
    for thread, time in times.items():
        moment = datetime.fromisoformat(f"2026-03-{time}").replace(tzinfo=UTC)
        IndexedThread.objects.filter(thread_id=thread).update(updated_at=moment.timestamp())
    assert rows_of(desk.get(LIST, since="2026-03-01", until="2026-03-01")) == ["nested", "support-1030"]
    assert rows_of(desk.get(LIST, since="2026-03-01", until="2026-03-01T12:00")) == ["nested"]
    assert len(rows_of(desk.get(LIST, until="9999-12-31"))) == lists.THREADS
    day = desk.get("/api/v1/audit").json()[0]["time"][:10]
    assert desk.get("/api/v1/audit", since=day, until=day).json()


def test_the_counts_follow_every_filter_but_the_status(desk):
    assert counts_of(desk.get(LIST)) == "All 6 Failed 1 Interrupted 1 Pending 0 Done 4"
    filtered = desk.get(LIST, q="support-10", status="interrupted")
    assert counts_of(filtered) == "All 3 Failed 0 Interrupted 1 Pending 0 Done 2"
    assert "Counting stops" not in text_of(filtered)
    assert counts_of(desk.get(LIST, 400, since="soon")) == "All Failed Interrupted Pending Done"


def test_a_count_that_is_capped_says_so_and_leaves_the_others_exact(desk, monkeypatch):
    monkeypatch.setattr(thread_list, "MAX_COUNTED", 1)
    done = IndexedThread.objects.filter(status="done").first()
    for number in range(10):  # so that they alone fill the first sample
        done.pk, done.key, done.updated_at = None, f"copy-{number}", 1
        done.save()
    page = desk.get(LIST, until="2999-01-01", status="failed")
    assert counts_of(page) == "All 3+ Failed 1 Interrupted 1 Pending 0 Done 1+"
    assert "Counting stops at" in text_of(page)
    counts = desk.api("threads", until="2999-01-01", counts=True)["counts"]
    assert counts == {"threads": {"failed": 1, "interrupted": 1, "done": 1}, "capped": ["done"]}


def test_a_grant_counts_only_its_own_threads(desk):
    desk.sign_in("none")
    Grant.objects.create(user=accounts.find_user("none"), role="viewer", source="default", thread_id="nested")
    for status in ("", "done"):
        assert counts_of(desk.get(LIST, status=status)) == "All 1 Failed 1 Interrupted 0 Pending 0 Done 0"


def test_each_link_of_a_tile_lists_what_it_counts(desk, chats):
    first = desk.store.config
    lists.write(chats)
    desk.serve(chats.url, name="second")
    config.use_sources({"default": first, "second": desk.store.config})
    inbox = desk.get("/")
    assert "Failed 2 1 in default 1 in second Stalled 0 Waiting for an answer 2" in text_of(inbox)
    links = re.findall(r'<li><a href="([^"]+)">(\d+) in (\w+)</a>', inbox.content.decode())
    assert len(links) == 4
    for url, count, source in links:
        assert (url.split("/")[2], len(rows_of(desk.client.get(html.unescape(url))))) == (source, int(count))
