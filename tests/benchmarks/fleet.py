"""How the index and the commands grow with the fleet, and with the workers."""

import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg

from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob
from tests.benchmarks import load
from tests.benchmarks.measuring import Result, once, reported, within
from tests.support import servers
from tests.support.dashboard import Installation

INDEX_SECONDS = 1800
_SQLITE = (
    "SELECT type, value FROM writes",
    "SELECT type, checkpoint, max(checkpoint_id) FROM checkpoints WHERE checkpoint_ns = '' GROUP BY thread_id",
)
_HEADS = (
    "(SELECT DISTINCT ON (thread_id) thread_id, checkpoint FROM checkpoints WHERE checkpoint_ns = ''"
    " ORDER BY thread_id, checkpoint_id DESC) h"
)
_POSTGRES = (
    "SELECT type, blob FROM checkpoint_writes",
    f"SELECT 'json', convert_to(checkpoint::text, 'UTF8') FROM {_HEADS}",
    f"SELECT b.type, b.blob FROM {_HEADS}, jsonb_each_text(checkpoint->'channel_versions') v, checkpoint_blobs b"
    " WHERE (b.thread_id, b.checkpoint_ns, b.channel, b.version) = (h.thread_id, '', v.key, v.value)"
    " AND b.blob IS NOT NULL",
)
_COMMANDS = {"threads": ([], 0), "doctor": ([], 1), "prune": (["--older-than", "1h"], 0)}
# A child's peak is never below its parent's size at the fork, so the parent must be small.
_PEAK = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL);"
    " print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, status)"
)


def read_and_decode(url):
    """The least that any index must do: one core reads and decodes every head and every write."""
    decoder, on_a_server = Decoder(), "://" in url
    with closing(psycopg.connect(url) if on_a_server else sqlite3.connect(url)) as connection:
        for sql in _POSTGRES if on_a_server else _SQLITE:
            for kind, data, *_ in connection.execute(sql, binary=True) if on_a_server else connection.execute(sql):
                decoder.value(Blob(kind, data or b""))


def indexed_by_serve(url):
    """The seconds from when `serve` answers until its index is whole, and the size of that index."""
    with tempfile.TemporaryDirectory() as folder:
        installation = Installation(folder)
        installation.run("migrate")
        database = Path(installation.env["AGENTDEBUG_HOME"], "agentdebug.sqlite3")
        with installation.serving("serve", url), closing(sqlite3.connect(database)) as ours:
            seconds = once(lambda: until_whole(lambda sql: ours.execute(sql).fetchall()))
            return seconds, ours.execute("SELECT * FROM pragma_page_count, pragma_page_size").fetchone()


def until_whole(query):
    """Asks the index's own table, as requests to the API would take a part of the two cores."""
    whole = """counts LIKE '%"unexamined":%' AND counts NOT LIKE '%reading%' AND counts LIKE '%"done"%'"""
    sql = f"""SELECT 1 FROM threads_sourceindex WHERE {whole} AND replace(counts, ' ', '') LIKE '%"unexamined":0,%'"""
    deadline = time.monotonic() + INDEX_SECONDS
    while not query(sql):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def indexed_by_workers(url, workers, server, redis):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (config := Path(folder, "agentdebug.toml")).write_text(f'[sources.default]\nurl = "{url}"\n')
        env = {"AGENTDEBUG_DATABASE_URL": (database := server.create()), "AGENTDEBUG_BROKER_URL": redis}
        (installation := Installation(folder, AGENTDEBUG_CONFIG=str(config), **env)).run("migrate")
        ours = stack.enter_context(psycopg.connect(database, autocommit=True))
        with ours.transaction():  # no worker begins until all are up
            ours.execute("LOCK threads_range")
            for _ in range(workers):
                stack.enter_context(installation.worker("--queues", "index"))
        return once(lambda: until_whole(lambda sql: ours.execute(sql).fetchall()))


def peak_megabytes(installation, command, url):
    """Of the largest of the command's processes."""
    options, status = _COMMANDS[command]
    words = [sys.executable, "-c", _PEAK, installation.command, command, url, *options, "--json"]
    peak, exited = subprocess.run(words, env=installation.env, capture_output=True, check=True).stdout.split()
    assert int(exited) == status
    return int(peak) / 1024


def more_workers(work, one, two):
    return Result(work, f"{one / two:.2f}× faster", f"{one:.1f} s → {two:.1f} s", "1.7×", one / two >= 1.7)


def replays(url, server, redis):
    with tempfile.TemporaryDirectory() as folder:
        with load.installed(server, url, Path(folder), redis).serving("serve") as dashboard:
            one, two = load.replay_seconds(dashboard)
        servers.execute(server.url(), "DROP DATABASE team (FORCE)")
    return more_workers("A replay, two workers against one", one, two)


def measure(small, large, threads, turns):
    """`small` holds that many threads, and `large` ten times as many."""
    floors, builds = [], []
    for _ in range(turns):
        floors.append(statistics.median(once(lambda: read_and_decode(small)) for _ in range(3)))
        builds.append(indexed_by_serve(small)[0])
    floor, build = statistics.median(floors), statistics.median(builds)
    yield within(f"The index of {threads:,} threads on {os.cpu_count()} cores", floor, build, 10)
    seconds, (pages, page_bytes) = indexed_by_serve(large)
    yield within("Time for each thread, at 10× the threads", build / threads, seconds / threads / 10, 1.3)
    yield reported("The index's size for each thread", f"{pages * page_bytes / threads / 10:,.0f} bytes")
    with tempfile.TemporaryDirectory() as folder:
        (installation := Installation(folder)).run("migrate")
        for command in _COMMANDS:
            few, many = (peak_megabytes(installation, command, url) for url in (small, large))
            figures = f"{many / few:.2f}×", f"{few:.0f} MB → {many:.0f} MB", "within 1.3×", many / few <= 1.3
            yield Result(f"Peak memory of `{command}`, at 10× the threads", *figures)
    with servers.postgres() as server, servers.redis() as redis:
        pairs = [[indexed_by_workers(small, workers, server, redis) for workers in (1, 2)] for _ in range(turns)]
        yield more_workers("The index, two workers against one", *map(statistics.median, zip(*pairs, strict=True)))
        yield replays(small, server, redis)
