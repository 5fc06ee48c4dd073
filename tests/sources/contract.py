"""What every kind of source promises. A subclass of `Contract` gives it a fixture named `sample`."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path

import pytest
from click.testing import CliRunner

from agentdebug.cli import doctor, lists, threads
from agentdebug.core.addresses import PathAddress
from agentdebug.core.errors import NotFound
from checkpoints.history import lineage
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import same
from checkpoints.sources.layouts import rows_from
from checkpoints.threads.index.changes import changed_threads
from checkpoints.threads.index.heads import index_of
from tests.support.site import text_of
from tests.support.stores import store_at

TABS = ("changes", "state", "conversation", "tasks", "operations", "raw")
STRANGERS = ("no-such-thread", "", "..", "a/../b?c#d", "*", '{"$ne": ""}', "' OR 1=1 --", "nul\0", "ü" * 300)


@dataclass
class Sample:
    url: str | Path
    statuses: dict[str, str]  # of every thread
    options: dict = field(default_factory=dict)  # further keys of the source's configuration

    @property
    def store(self):
        return store_at(self.url, **self.options)


def digests_of(location):
    """Returns the digests of a source's files, without the ones that SQLite keeps beside a database."""
    if not isinstance(location, PathAddress):
        return {}
    files = [location.path] if location.path.is_file() else location.path.rglob("*")
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file()}


class Contract:
    @pytest.fixture
    def served(self, sample, site):
        before = digests_of(sample.store.config.location())
        site.serve(sample.url, **sample.options)
        yield site
        assert digests_of(sample.store.config.location()) == before

    def test_its_catalogue_agrees_with_its_threads(self, sample):
        sample.store.check()
        sample.store.check_ledger()
        with sample.store.catalogue() as (catalogue, reader):
            thread_ids = catalogue.thread_ids()
            assert sorted(thread_ids) == sorted(sample.statuses)
            heads = catalogue.heads([*thread_ids, "no-such-thread"])
            assert {head.header.ref.thread_id: head.tally for head in heads} == catalogue.census()
            for head in heads:
                thread_id = head.header.ref.thread_id
                assert reader.extent(thread_id)[:2] == (head.checkpoint_count, head.header.ref.id)
                assert reader.head(thread_id).status == sample.statuses[thread_id]
                assert catalogue.timelines([thread_id], 3) == catalogue.window(thread_id, "", None, 3)

    def test_every_way_to_read_a_namespace_gives_the_same(self, sample):
        with sample.store.read() as reader:
            rows = reader.rows
            for thread_id in sample.statuses:
                for ns, size in {"": reader.extent(thread_id).checkpoints, **rows.subgraphs(thread_id)}.items():
                    links, headers = rows.links(thread_id, ns), rows.window(thread_id, ns, None, size + 1)
                    refs, ids = [header.ref for header in headers], sorted(links, reverse=True)
                    assert (len(ids), [ref.id for ref in refs]) == (size, ids)
                    assert {header.ref.id: header.parent_id for header in headers} == links
                    assert rows.headers([*refs[::-1], Ref(thread_id, ns, "none")]) == headers[::-1]
                    assert [body.ref for body in rows.bodies(refs)] == refs
                    assert rows.window(thread_id, ns, ids[size // 2], 2) == headers[size // 2 :][:2]
                    assert rows.ids_after(refs[-1], 2) == ids[::-1][1:3]
                    copy = rows_from(thread_id, rows.layout, rows.stored(refs), Decoder())
                    assert copy.links(thread_id, ns) == links, (
                        thread_id,
                        copy.links(thread_id, ns).items() ^ links.items(),
                    )

    def test_the_rows_that_it_hands_out_are_copies(self, sample):
        def stored():
            with sample.store.read() as reader:
                return reader.rows.stored([step.header.ref for step in reader.timeline(min(sample.statuses))])

        rows = stored()
        before = rows.pack()
        for row in (*rows.checkpoints, *rows.blobs, *rows.writes):
            row.data = b"changed"
        assert stored().pack() == before

    def test_pages_of_the_timeline_cover_it_once(self, sample):
        with sample.store.read() as reader:
            for thread_id in sample.statuses:
                skewed, paged, start = reader.extent(thread_id).skewed, [], None
                while not paged or start:
                    page = reader.page(thread_id, start=start, limit=7, skewed=skewed)
                    paged, start = paged + page.steps, page.older
                whole = reader.timeline(thread_id)
                assert [(s.id, sorted(s.next)) for s in paged] == [(s.id, sorted(s.next)) for s in whole]
                assert [step.id for step in whole] == lineage.newest_first(reader.rows.links(thread_id, ""))
                assert all(step.time for step in whole)

    def test_a_diff_is_empty_exactly_where_the_states_are_equal(self, sample):
        with sample.store.read() as reader:
            for thread_id in sample.statuses:
                for new, old in pairwise(step.header.ref for step in reader.timeline(thread_id)[:12]):
                    before, after = reader.states.at(old), reader.states.at(new)
                    assert before.unreadable is None
                    assert bool(reader.states.between(old, new).changes) != same(before.channels, after.channels)

    def test_an_id_is_only_ever_an_id(self, sample):
        for thread_id in STRANGERS:
            with sample.store.read() as reader, pytest.raises(NotFound):
                reader.head(thread_id)
        with sample.store.read() as reader:
            for thread_id in sample.statuses:
                with pytest.raises(NotFound):
                    reader.locate(thread_id, "*")
                with pytest.raises(NotFound):
                    reader.head(thread_id, "no-such-namespace")

    def test_what_it_cannot_do_has_a_reason(self, sample):
        reasons = asdict(sample.store.capabilities)
        assert all(reason is None or reason.endswith(".") for reason in reasons.values())
        assert all(reasons[action] for action in ("repair", "fence", "delete"))  # writes were not enabled

    def test_it_is_listed_and_its_index_comes_to_rest(self, sample, served):
        assert {t["thread_id"]: t["status"] for t in served.api("threads", limit=1000)["threads"]} == sample.statuses
        for path in ("/", "/sources/default/threads", "/sources/default/ledger"):
            assert served.client.get(path, follow=True).status_code == 200, path
        (standing,) = served.get("/api/v1/sources").json()
        assert standing["checked_at"] and not standing["error"]
        troubled = {
            thread["thread_id"]
            for group in served.get("/api/v1/inbox").json()["groups"]
            for thread in served.api("threads", group=group["id"])["threads"]
        }
        assert troubled >= {thread_id for thread_id, status in sample.statuses.items() if status == "failed"}
        index = index_of(served.store)
        for mark in index.marks.values():
            if isinstance(mark, dict) and "costs" in mark:
                mark.update(at=0, pulse=None)
        with served.store.catalogue() as (catalogue, _):
            assert changed_threads(index, catalogue) == set()

    def test_each_thread_opens_in_the_debugger(self, sample, served):
        for thread_id, status in sample.statuses.items():
            assert served.api("thread", id=thread_id)["status"] == status
            steps = served.api("history", id=thread_id)["steps"]
            for number, tab in enumerate(TABS):
                at = steps[number * len(steps) // len(TABS)]["checkpoint_id"]
                page = served.get("/sources/default/thread", id=thread_id, at=at, tab=tab)
                assert status in text_of(page).lower()
            assert "disabled" in page.content.decode()
        served.get("/sources/default/thread", 404, id="no-such-thread")

    def test_the_commands_read_it(self, sample, served, monkeypatch):
        monkeypatch.setattr(threads, "start", lambda: None)
        monkeypatch.setattr(threads.options, "chosen_source", lambda *_, **__: served.store.config)

        def run(command, *arguments):
            result = CliRunner().invoke(command, ["default", *arguments, "--json"], catch_exceptions=False)
            return json.loads(result.stdout)

        assert {thread["thread_id"]: thread["status"] for thread in run(lists.threads)} == sample.statuses
        troubled = {finding["thread_id"] for finding in run(doctor.doctor) if finding["severity"] == "problem"}
        for thread_id, status in sample.statuses.items():
            steps = run(threads.history, thread_id, "--values")
            changes = run(threads.diff, thread_id, steps[-1]["checkpoint_id"], steps[0]["checkpoint_id"])
            assert bool(changes) == (steps[-1]["values"] != steps[0]["values"])
            assert status != "failed" or thread_id in troubled
