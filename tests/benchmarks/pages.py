"""The running server, over HTTP."""

import random
import statistics
import time
import uuid
from functools import partial

import psutil
from langchain_core.messages import HumanMessage

from tests.benchmarks.measuring import faster, once, side_by_side, under, within
from tests.benchmarks.reads import graph_of, library_history
from tests.fixtures import make_fleet
from tests.support.orders import saver_at
from tests.support.servers import execute, wait_for
from tests.support.stores import store_at

WATCH_SECONDS = 60


def run_loop(saver, thread, checkpoints):
    graph = make_fleet.loop_graph(saver, checkpoints - 2)
    graph.invoke({"count": 0}, make_fleet.thread_config(thread), durability="sync")


def fetcher(dashboard):
    session = dashboard.session()

    def fetch(path, **query):
        session.get(dashboard.url + path, params=query, allow_redirects=False).raise_for_status()

    return fetch


def debugger(dashboard, url):
    page = partial(fetcher(dashboard), "/sources/default/thread")
    with saver_at(url) as saver:
        saver.delete_thread("hundred")
        saver.delete_thread("filler")
        run_loop(saver, "hundred", 100)
        # Opening this thread makes the server forget every message that it had decoded.
        filler = {"messages": [HumanMessage(str(n)) for n in range(5000)]}
        graph_of(saver, "chatty").update_state(make_fleet.thread_config("filler"), filler, as_node="user")
        library = library_history(saver, "chatty", 50)
        runs = [
            [once(library), once(lambda: page(id="filler")), *(once(lambda: page(id="chatty")) for _ in "12")]
            for _ in range(9)
        ]
    baseline, _, first, again = map(statistics.median, zip(*runs, strict=True))
    yield faster("The debugger page, chatty, first opened", baseline, first, 25)
    yield faster("The debugger page, chatty, opened again", baseline, again, 25)

    with store_at(url).read() as reader:
        ids = {thread: sorted(reader.rows.links(thread, "")) for thread in ("hundred", "long")}
    for place, depth in (("head", None), ("middle", 0.5), ("start", 0.01)):
        short, long = (
            partial(page, id=thread, at=None if depth is None else known[int(depth * len(known))])
            for thread, known in ids.items()
        )
        yield within(f"That page at 100× the steps, {place}", *side_by_side(short, long), 2)

    for thread in ("long", "chatty", "fat"):
        for tab in ("changes", "conversation", "state"):
            page(id=thread, tab=tab)
    memory = psutil.Process(dashboard.process.pid).memory_info().rss
    yield under("Server memory after long, chatty and fat", memory / 1e6, 250, "MB")


def scaling(small, large):
    fetchers = fetcher(small), fetcher(large)
    for work, path in (("The thread list", "/sources/default/threads"), ("The inbox", "/")):
        yield within(f"{work} at 10× the threads", *side_by_side(*(partial(f, path) for f in fetchers)), 1.5)


def freshness(dashboard, write_url, read_url, where=""):
    """New threads arrive for a minute. SQLite has no server whose load could be measured."""
    api, chance, waits = dashboard.api(), random.Random(0), []
    if read_url.startswith("postgres"):
        sql = "SELECT pid FROM pg_stat_activity WHERE application_name = 'agentdebug'"
        processes = [psutil.Process(pid) for (pid,) in execute(read_url, sql)]
    else:
        processes = []
    spent, started = _cpu_seconds(processes), time.monotonic()
    with saver_at(write_url) as saver:
        while time.monotonic() - started < WATCH_SECONDS:
            run_loop(saver, thread := f"new-{uuid.uuid4()}", 5)
            written = time.monotonic()
            wait_for(lambda thread=thread: api.get("sources/default/threads", q=thread)["threads"])
            waits.append(time.monotonic() - written)
            time.sleep(chance.uniform(0, 2))
    yield under(f"A new thread is listed{where}, at worst", max(waits), 5, "s")
    if processes:
        share = 100 * (_cpu_seconds(processes) - spent) / (time.monotonic() - started)
        yield under(f"Polling meanwhile{where}", share, 3, "% of a core")


def _cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)
