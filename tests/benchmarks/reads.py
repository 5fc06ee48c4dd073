"""The reader beside the library. Each side has its connection open, and neither keeps anything between runs."""

from deepdiff import DeepDiff

from checkpoints.history.queries.blame import blame
from checkpoints.history.reader import Reader
from checkpoints.history.storage import decoder
from tests.benchmarks.measuring import compared, faster
from tests.fixtures import make_fleet
from tests.support.orders import saver_at
from tests.support.stores import store_at

# PostgreSQL, then SQLite.
PAGE_TARGETS = {"long": (100, 5), "chatty": (300, 300), "fat": (300, 30)}
DIFF_TARGETS = {"long": (5, 5), "chatty": (200, 200), "fat": (200, 8)}
BLAME_TARGETS = {("long", ("progress", "phase")): (500, 20), ("chatty", ("messages", 500)): (1000, 1000)}


def graph_of(saver, thread):
    return make_fleet.chat_graph(saver, make_fleet.Markers()) if thread == "chatty" else make_fleet.loop_graph(saver)


def library_history(saver, thread, limit):
    graph = graph_of(saver, thread)
    return lambda: list(graph.get_state_history(make_fleet.thread_config(thread), limit=limit))


def measure(url, column):
    with saver_at(url) as saver, store_at(url).catalogue(deadline=600) as (rows, opened):

        def reader():
            decoder._from_recent_extension.cache_clear()
            getattr(rows, "_last_filled", {}).clear()
            return Reader(rows, opened.decoder)

        for thread, targets in PAGE_TARGETS.items():
            times = compared(library_history(saver, thread, 50), lambda thread=thread: reader().page(thread))
            yield faster(f"50 steps, {thread}", *times, targets[column])

        for thread, targets in DIFF_TARGETS.items():
            new, old = (header.ref for header in rows.window(thread, "", None, 2))
            assert reader().states.between(old, new).changes
            library = _library_diff(graph_of(saver, thread), old, new)
            times = compared(library, lambda old=old, new=new: reader().states.between(old, new))
            yield faster(f"Diff, {thread}", *times, targets[column])

        for (thread, path), targets in BLAME_TARGETS.items():
            head = opened.head(thread).header.ref
            assert blame(reader(), head, path)
            library = library_history(saver, thread, None)
            times = compared(library, lambda head=head, path=path: blame(reader(), head, path))
            work = f"History of a {'key' if thread == 'long' else 'message'}, {thread}"
            yield faster(work, *times, targets[column])


def _library_diff(graph, *refs):
    places = [{"configurable": {"thread_id": ref.thread_id, "checkpoint_id": ref.id}} for ref in refs]
    return lambda: DeepDiff(*(graph.get_state(place).values for place in places))
