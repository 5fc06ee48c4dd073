"""The thread index beside the SQL that one would write by hand."""

import multiprocessing
import os
from functools import partial

from tests.benchmarks.measuring import compared, faster
from tests.support.servers import wait_for
from tests.support.stores import store_at

ORDER = "ORD-0000042"
DELETED = ("growing", "one text")
HEADS = "SELECT thread_id, max(checkpoint_id) AS head FROM checkpoints WHERE checkpoint_ns = '' GROUP BY 1"
FAILED = (
    f"SELECT DISTINCT h.* FROM ({HEADS}) h JOIN {{writes}} w ON w.thread_id = h.thread_id AND w.checkpoint_ns = ''"
    " AND w.checkpoint_id = h.head AND w.channel = '__error__' ORDER BY 2 DESC LIMIT 50"
)
SCANS = [
    f"SELECT DISTINCT thread_id FROM checkpoint_blobs WHERE position('{ORDER}'::bytea IN blob) > 0",
    f"SELECT DISTINCT thread_id FROM checkpoints WHERE instr(checkpoint, CAST('{ORDER}' AS BLOB))",
]


def measure(url, column, home):
    """In a process of its own, as Django takes its database once."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, [url, column, home])


def _measure(url, column, home):
    import django

    os.environ.update(AGENTDEBUG_HOME=home, DJANGO_SETTINGS_MODULE="agentdebug.settings")
    django.setup()
    from checkpoints.threads.index.heads import index_of
    from checkpoints.threads.index.selection import Selection
    from checkpoints.threads.index.thread_list import page
    from checkpoints.threads.models import IndexedThread

    store, results = store_at(url), []
    index = index_of(store)
    # The parts before this one delete threads, which the index takes a minute or two to notice.
    wait_for(lambda: not IndexedThread.objects.filter(thread_id__in=DELETED).exists(), 300)
    with store.catalogue(deadline=600) as (rows, _):
        for work, sql, selection, target in [
            ("50 newest threads", f"{HEADS} ORDER BY 2 DESC LIMIT 50", Selection(), 100),
            ("50 failed threads", FAILED.format(writes=rows.writes_table), Selection(status="failed"), 100),
            ("Find an order number", SCANS[column], Selection(q=ORDER), 200),
        ]:
            assert {row[0] for row in rows.query(sql)} == {thread.thread_id for thread in page(index, selection)[0]}
            results.append(faster(work, *compared(partial(rows.query, sql), partial(page, index, selection)), target))
    return results
