"""The index's ranges: who may take one, and what is stored when the world moves meanwhile."""

import time
from collections import Counter
from datetime import timedelta

import pytest
from django.db.models.functions import Now

from agentdebug import config
from agentdebug.access import accounts
from agentdebug.core.errors import Unavailable
from checkpoints.sources.sql.sqlite import SqliteRows
from checkpoints.threads import marks
from checkpoints.threads.index import contents, groups, heads, ranges, reading, upkeep
from checkpoints.threads.index.upkeep import refresh
from checkpoints.threads.models import FilterValue, Group, IndexedThread, Range, Sighting
from tests.support.fleets import make_fleet
from tests.support.stores import store_at

THREADS = 120


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    return make_fleet(tmp_path_factory.mktemp("fleet") / "fleet.sqlite", THREADS)


@pytest.fixture
def store(site, fleet, monkeypatch):
    """A source whose threads are a backlog of twelve ranges."""
    monkeypatch.setattr(upkeep, "_BATCH", 10)
    monkeypatch.setattr(ranges, "_BACKLOG_THREADS", 5)
    site.store = store_at(fleet, max_readers=3)
    config.use_sources({"default": site.store.config})
    return site.store


def read_next(store):
    return reading.read_next(store, heads.index_of(store), 60, retry=False)


def take(store):
    return ranges.take(heads.index_of(store), 10, store.config.max_readers, retry=False)


def listed(store):
    refresh(store, alone=False)
    while ranges.unlisted(heads.index_of(store)):
        read_next(store)


def finish(store):
    while refresh(store):
        pass


def progress(site):
    return site.get("/api/v1/sources").json()[0]["progress"]


def test_the_newest_threads_come_first_and_progress_shows(site, store):
    refresh(store, alone=False)
    assert reading.wants_help(heads.index_of(store))
    assert read_next(store)
    refresh(store, alone=False)
    assert set(IndexedThread.objects.values_list("thread_id", flat=True)) == set(store.thread_ids()[:10])
    assert progress(site) == {"work": "Listing threads", "done": 10, "total": THREADS}
    listed(store)
    assert read_next(store)
    refresh(store, alone=False)
    assert progress(site) == {"work": "Examining threads", "done": 10, "total": THREADS}
    while read_next(store):
        pass
    refresh(store, alone=False)
    assert (progress(site), Range.objects.count(), IndexedThread.objects.filter(details={}).count()) == (None, 0, 0)


def test_no_more_than_max_readers_hold_a_range(store):
    listed(store)
    held = [take(store) for _ in range(4)]
    assert [bool(taken) for taken in held] == [True, True, True, False]
    assert [IndexedThread.objects.filter(examine_at=taken.stamp).count() for taken in held[:3]] == [10, 10, 10]


@pytest.mark.parametrize("begin", [lambda store: refresh(store, alone=False), listed])
def test_a_dead_workers_range_waits_for_its_lease_and_nothing_else_does(begin, site, store):
    begin(store)
    take(store)
    finish(store)
    assert IndexedThread.objects.exclude(details={}).count() == THREADS - 10
    assert progress(site)["done"] == THREADS - 10
    Range.objects.update(due_at=Now() - timedelta(seconds=1))
    finish(store)
    assert (progress(site), IndexedThread.objects.exclude(details={}).count()) == (None, THREADS)


def test_a_mark_that_comes_while_its_thread_is_examined_is_not_lost(site, store, monkeypatch):
    listed(store)
    profile_of, marked = contents.profile_of, []

    def mark_meanwhile(case, **options):
        if not marked:
            marked.append(case.thread_id)
            marks.add("default", case.thread_id, "wrong", "", by=accounts.shell_user())
        return profile_of(case, **options)

    monkeypatch.setattr(contents, "profile_of", mark_meanwhile)
    finish(store)
    assert [thread["thread_id"] for thread in site.api("threads", mark="wrong")["threads"]] == marked


def test_what_stops_a_helper_is_reported_and_its_range_is_read_later(site, store, monkeypatch):
    def fail(*_, **__):
        raise Unavailable("The disk is gone.")

    listed(store)
    with monkeypatch.context() as patch:
        patch.setattr(contents, "profile_of", fail)
        with pytest.raises(Unavailable):
            read_next(store)
        refresh(store, alone=False)
    assert (heads.index_of(store).error, reading.wants_help(heads.index_of(store))) == ("The disk is gone.", False)
    finish(store)
    assert (heads.index_of(store).error, IndexedThread.objects.filter(details={}).count()) == ("", 0)


def test_the_old_index_serves_while_a_new_release_reads_everything_again(site, store, monkeypatch):
    def served():
        return site.api("threads", tool="lookup", limit=200)["threads"], FilterValue.objects.count()

    finish(store)
    before, old_recipe = served(), reading.recipe()
    assert all(before)
    with monkeypatch.context() as patch:
        patch.setattr(reading, "_VERSION", "next")
        listed(store)
        assert (served(), IndexedThread.objects.filter(examine_at__lte=heads.AFTERWARDS).count()) == (before, THREADS)
        assert reading.wants_help(heads.index_of(store))
    assert (reading.recipe(), reading.wants_help(heads.index_of(store))) == (old_recipe, False)


def test_a_large_group_is_counted_later_though_nothing_more_happens(store, monkeypatch):
    def wrong():
        return [group for group in Group.objects.all() if group.count != Sighting.objects.filter(group=group).count()]

    monkeypatch.setattr(groups, "_COUNTED_AT_ONCE", 0)
    listed(store)
    while read_next(store):
        pass
    assert wrong()
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    refresh(store)
    assert not wrong()


def test_one_thread_that_trips_the_code_is_reported_and_the_others_are_examined(site, store, monkeypatch):
    profile_of, newest = contents.profile_of, store.thread_ids()[0]
    monkeypatch.setattr(
        contents, "profile_of", lambda case, **how: profile_of(case.thread_id != newest and case, **how)
    )
    finish(store)
    assert [thread["thread_id"] for thread in site.api("threads", check="unreadable")["threads"]] == [newest]
    assert (heads.index_of(store).error, IndexedThread.objects.filter(details={}).count()) == ("", 0)


def test_a_backlog_that_no_helper_takes_up_is_read_by_the_keeper(store, monkeypatch):
    assert (refresh(store, alone=False), IndexedThread.objects.count()) == (False, 0)
    monkeypatch.setattr(upkeep, "_HELP_SECONDS", 0)
    assert (refresh(store, alone=False), IndexedThread.objects.count()) == (True, THREADS)


def test_examining_reads_the_writes_of_a_short_thread_once(store, monkeypatch):
    writes, read = SqliteRows.writes, Counter()

    def counted(rows, refs, max_bytes):
        read.update(ref for ref in refs if not ref.ns)
        return writes(rows, refs, max_bytes)

    listed(store)
    monkeypatch.setattr(SqliteRows, "writes", counted)
    finish(store)
    assert (len({ref.thread_id for ref in read}), set(read.values())) == (THREADS, {1})
