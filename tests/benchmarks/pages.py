"""The running server, over HTTP."""

import os
import random
import statistics
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import psutil
from langchain_core.messages import HumanMessage

from tests.benchmarks.measuring import faster, once, reported, side_by_side, under, within
from tests.benchmarks.reads import graph_of, library_history
from tests.fixtures import make_fleet
from tests.support.orders import saver_at
from tests.support.servers import execute, wait_for
from tests.support.stores import store_at

WATCH_SECONDS = 60
PAGE = "/sources/default/thread"
READERS, CROWDED_SECONDS = 3, 3


def run_loop(saver, thread, checkpoints):
    graph = make_fleet.loop_graph(saver, checkpoints - 2)
    graph.invoke({"count": 0}, make_fleet.thread_config(thread), durability="sync")


def fetcher(dashboard):
    session = dashboard.session()

    def fetch(path, /, **query):
        session.get(dashboard.url + path, params=query, allow_redirects=False).raise_for_status()

    return fetch


def debugger(dashboard, url):
    page = partial(fetcher(dashboard), PAGE)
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


def findings(dashboard, url):
    """The findings of a large thread follow its page, in a request of their own."""
    fetch = partial(fetcher(dashboard), PAGE, part="findings", id="growing")
    with saver_at(url) as saver:
        saver.delete_thread("growing")
        run_loop(saver, "growing", 3)
        early = saver.get_tuple(make_fleet.thread_config("growing")).parent_config
        run_loop(saver, "growing", 5000)
        runs = []
        for n in range(9):
            saver.put_writes(early, [("note", n)], str(uuid.uuid4()))  # so that the whole thread is read again
            whole = once(fetch)
            time.sleep(2)  # for the index, which examines it too
            run_loop(saver, "growing", 3)
            runs.append([whole, once(fetch), once(fetch)])
            time.sleep(2)
        saver.delete_thread("growing")
    whole, moved, again = map(statistics.median, zip(*runs, strict=True))
    for when, seconds in (("after a new turn", moved), ("asked for again", again)):
        detail = f"{whole * 1000:,.0f} ms → {seconds * 1000:,.0f} ms"
        yield reported(f"Findings of 5,000 steps, {when}", f"{whole / seconds:.1f}× faster", detail)


def crowded(dashboard, url):
    """An ordinary thread's page, while others read 20 MB without a pause. Quiet and crowded spells take turns."""
    api = dashboard.api()
    listed = api.get("sources/default/threads", status="failed")["threads"]
    light = partial(fetcher(dashboard), PAGE, id=listed[0]["thread_id"])

    def tabs(fetch):
        for view in ({"tab": "changes"}, {"part": "findings"}, {"tab": "conversation"}, {"tab": "state"}):
            fetch(PAGE, id="fat", **view)
        fetch(PAGE, id="fat", tab="state", path="documents")

    def state(_, thread="fat"):
        with api.request("GET", "sources/default/state", params={"id": thread}, stream=True) as reply:
            reply.raise_for_status()
            assert sum(map(len, reply.iter_content(2**20))) > 20e6

    with saver_at(url) as saver:  # `fat` has 2,000 texts, and this has them as one
        saver.delete_thread("one text")
        documents = saver.get(make_fleet.thread_config("fat"))["channel_values"]["documents"]
        text = " ".join(document["text"] for document in documents)
        make_fleet.loop_graph(saver).update_state(
            make_fleet.thread_config("one text"), {"count": 0, "documents": text}, as_node="tick"
        )
    fetchers = [fetcher(dashboard) for _ in range(READERS)]
    for where, read in (("tabs", tabs), ("API", state), ("API, one text", partial(state, thread="one text"))):
        read(fetchers[0])
        alone = once(partial(read, fetchers[0]))
        quiet, busy, reads = [], [], []
        for _ in range(3):
            quiet += _for_a_while(light, 1)
            with ThreadPoolExecutor(READERS) as pool:
                stop = threading.Event()
                readers = [pool.submit(_until, stop, partial(read, fetch)) for fetch in fetchers]
                try:
                    busy += _for_a_while(light, CROWDED_SECONDS)
                finally:
                    stop.set()
            reads += [seconds for reader in readers for seconds in reader.result()]
        yield within(f"A page while three read 20 MB: {where}", *map(statistics.median, (quiet, busy)), 5)
        yield reported("The slowest of those pages", f"{max(busy) * 1000:,.0f} ms", f"of {len(busy)}")
        yield reported("One of those reads", f"{statistics.median(reads):.1f} s", f"{alone:.1f} s alone")
    with saver_at(url) as saver:
        saver.delete_thread("one text")


def history(installation, url):
    """The command prints 20 MB for each of four steps."""
    spent = [sum(os.times()[2:4])]
    for options in ((), ("--values",)):
        installation.run("history", url, "fat", "--json", *options)
        spent.append(sum(os.times()[2:4]))
    without, with_values = (after - before for before, after in pairwise(spent))
    yield reported("history --values of 20 MB, CPU time", f"{with_values:.1f} s", f"{without:.1f} s without values")


def _for_a_while(work, seconds):
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.05)  # so that the others are at work again when it arrives
        times.append(once(work))
    return times


def _until(stop, work):
    times = []
    while not stop.is_set():
        times.append(once(work))
    return times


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
