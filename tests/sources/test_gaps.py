"""How the timeline shows what a store has lost."""

import sqlite3
from contextlib import closing

from checkpoints.history.subgraphs import Subgraphs
from checkpoints.threads.debugger.timeline import Timeline
from tests.support.buckets import record
from tests.support.stores import store_at

GAP = "Checkpoints are missing here"


def test_a_missing_checkpoint_is_a_gap_and_no_unsaved_step(site, tmp_path):
    store = record(tmp_path / "store.sqlite", {"t": {"n": 1}})
    site.serve(record(store, {"t": {"n": 2}}))
    assert GAP not in site.thread("t")
    with closing(sqlite3.connect(store)) as connection, connection:
        connection.execute("DELETE FROM checkpoints WHERE CAST(metadata AS TEXT) LIKE '%\"step\": 1,%'")
    page = site.thread("t")
    assert (page.count(GAP), "not saved" in page, "abandoned" in page) == (1, False, False)


def test_expired_results_are_marked_on_the_row_of_their_tasks(tmp_path):
    with store_at(record(tmp_path / "store.sqlite", {"t": {"n": 1}})).read() as reader:
        page = reader.page("t")
        page.steps[1].header.writes_lost = True
        rows = Timeline(reader, Subgraphs(reader, "t"), []).rows(page)
    assert [(row.title, row.tags) for row in rows] == [("input", []), ("store", [("warn", "results have expired")])]
