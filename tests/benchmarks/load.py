"""A team's set-up on the large fleet: operators open pages while an agent writes and forks run."""

import html
import itertools
import json
import math
import multiprocessing
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple
from urllib.parse import urlsplit

import requests

from tests.benchmarks.measuring import Result, once, reported, within
from tests.fixtures import make_fleet
from tests.support import servers
from tests.support.dashboard import Installation
from tests.support.orders import saver_at
from tests.support.stores import FIXTURES

OPERATORS, PAGE_EVERY_SECONDS = 20, 2
LOAD_SECONDS, RUNG_SECONDS = 60, 15
TARGET = 5
PROCESSES = 3  # as in deploy/compose.yaml
RUNG = 2  # pages a second
TURNS_A_SECOND = 2  # of the agent; each is five checkpoints
REPLAYED = 150
INDEX_SECONDS = 3 * 3600

_SIGN_IN = """
import sys
from agentdebug.cli.startup import start
start()
from agentdebug.access import accounts
admin = accounts.shell_user()
for name in sys.argv[1:]:
    print(accounts.sign_in_link(accounts.add_user(name, "operator", None, by=admin), by=admin))
"""
_LOADED_AT_ONCE = re.compile(r'hx-get="([^"]+)"[^>]*hx-trigger="load(?! delay)')


def installed(server, url, folder, redis):
    """Our own database is kept beside the fleet, with the index that takes so long to build."""
    if not servers.execute(server.url(), "SELECT 1 FROM pg_database WHERE datname = 'team'"):
        servers.execute(server.url(), "CREATE DATABASE team")
    if not (project := folder / "agent").exists():
        project.mkdir()
        shutil.copy(FIXTURES / "make_fleet.py", project)
        shutil.copy(FIXTURES / "fleet_agent.py", project / "agent.py")
        graphs = {name: f"./agent.py:{name}" for name in ("chat", "loop")}
        (project / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
    for file in project.iterdir():  # a tool whose file is newer than a thread is tried, and these tools only raise
        os.utime(file, (0, 0))
    config = folder / "agentdebug.toml"
    config.write_text(f'[sources.default]\nurl = "{url}"\nproject = "agent"\nsandbox.allow_weak = true\n')
    env = {"AGENTDEBUG_DATABASE_URL": server.url("team"), "AGENTDEBUG_BROKER_URL": redis}
    installation = Installation(folder / "team", AGENTDEBUG_CONFIG=str(config), **env)
    installation.apart = True
    installation.run("migrate")
    return installation


def settle(dashboard, server):
    """Until the index is built, and every unfinished thread has been checked against the code."""
    dashboard.indexed(INDEX_SECONDS)
    due = "SELECT 1 FROM threads_indexedthread WHERE code_due LIMIT 1"
    while servers.execute(server.url("team"), due):
        time.sleep(2)
    dashboard.indexed(INDEX_SECONDS)
    servers.execute(server.url("team"), "VACUUM ANALYZE")  # as autovacuum would before long


class Visit(NamedTuple):
    page: str
    seconds: float
    with_fragments: float
    ok: bool


class Operator:
    """A browser whose styles and scripts are cached. It loads a page, then the fragments that the page asks for."""

    def __init__(self, link, threads, seed):
        with requests.Session() as session:
            session.get(link).raise_for_status()
            self._cookies = "; ".join(f"{name}={value}" for name, value in session.cookies.items())
        self.turn_to(link)
        self._threads, self._chance, self._first_delay = threads, random.Random(seed), None

    def turn_to(self, url):
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=30)

    def _choose(self):
        listing, thread = (
            "/sources/default/threads",
            f"/sources/default/thread?id={self._chance.choice(self._threads)}",
        )
        pages = [
            (3, "inbox", "/"),
            (2, "list", listing),
            (2, "failed", f"{listing}?status=failed"),
            (2, "search", f"{listing}?q=ORD-{self._chance.randrange(1, 100_000):07}"),
            (5, "thread", thread),
            (2, "conversation", f"{thread}&tab=conversation"),
            (2, "state", f"{thread}&tab=state"),
            (1, "repairs", "/repairs"),
            (1, "health", "/health"),
        ]
        return self._chance.choices(pages, [weight for weight, *_ in pages])[0][1:]

    def _get(self, path, **headers):
        try:
            self._connection.request("GET", path, headers={"Cookie": self._cookies, **headers})
            response = self._connection.getresponse()
            return response.status in (200, 204), response.read().decode()
        except (OSError, HTTPException):
            self._connection.close()
            return False, ""

    def visit(self, due=None):
        """Timed from when it was due, so that a server which falls behind cannot hide it."""
        page, path = self._choose()
        began = due or time.monotonic()
        time.sleep(max(0, began - time.monotonic()))
        ok, text = self._get(path)
        seconds = time.monotonic() - began
        for fragment in _LOADED_AT_ONCE.findall(text):
            ok &= self._get(html.unescape(fragment), **{"HX-Request": "true"})[0]
        return Visit(page, seconds, time.monotonic() - began, ok)

    def work(self, every, seconds, as_at_first):
        delay = self._first_delay if as_at_first else self._chance.uniform(0, every)
        self._first_delay = self._first_delay or delay
        start = time.monotonic() + delay
        until = time.monotonic() + seconds
        return [self.visit(start + n * every) for n in range(math.ceil((until - start) / every))]


def operators(dashboard, url):
    threads = [row[0] for row in servers.execute(url, "SELECT thread_id FROM checkpoints TABLESAMPLE SYSTEM (1)")]
    names = [f"operator-{uuid.uuid4().hex[:8]}" for _ in range(OPERATORS)]
    done = subprocess.run(
        [sys.executable, "-c", _SIGN_IN, *names], env=dashboard.installation.env, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    ordinary = sorted({thread for thread in threads if len(thread) == 36})
    return [Operator(link, ordinary, seed) for seed, link in enumerate(done.stdout.split())]


def together(team, pages_a_second, seconds, as_at_first=False):
    with ThreadPoolExecutor(len(team)) as pool:
        shifts = pool.map(lambda operator: operator.work(len(team) / pages_a_second, seconds, as_at_first), team)
        return list(itertools.chain.from_iterable(shifts))


def _write(url, turns, stop):
    prose = make_fleet.Prose(random.Random())
    with saver_at(url) as saver:
        graph, start = make_fleet.chat_graph(saver, prose), time.monotonic()
        while not stop.wait(max(0, start + turns.value / TURNS_A_SECOND - time.monotonic())):
            opening = {"messages": [make_fleet.user_message(prose, "lookup", "ORD-0000000")]}
            graph.invoke(opening, make_fleet.thread_config(str(uuid.uuid4())), durability="sync")
            turns.value += 1


@contextmanager
def agent_writing(url):
    context = multiprocessing.get_context("spawn")
    turns, stop = context.Value("i", 0), context.Event()
    process = context.Process(target=_write, args=[url, turns, stop])
    process.start()
    try:
        servers.wait_for(lambda: turns.value, what="the agent")
        yield turns
        assert process.is_alive()
    finally:
        stop.set()
        process.join()


@contextmanager
def forks_running(api):
    """One at all times: each replays a whole conversation, and the next starts as it ends."""
    found = api.get("sources/default/threads", metadata="scenario=extended", limit=50)["threads"]
    states, stop = [], threading.Event()

    def fork_on():
        for thread in itertools.cycle(thread["thread_id"] for thread in found):
            start = api.get("sources/default/history", id=thread)["steps"][-2]["checkpoint_id"]
            fork = api.post("forks", 201, source="default", thread_id=thread, at=start, follow=True)
            while (state := api.get(f"forks/{fork['id']}")["state"]) in ("queued", "running"):
                time.sleep(0.5)  # as its page does
            states.append(state)
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        forking = pool.submit(fork_on)
        try:
            servers.wait_for(lambda: states or forking.done(), what="the first fork")
            yield states
        finally:
            stop.set()
            forking.result()


def p95(visits, until="seconds"):
    return statistics.quantiles([getattr(visit, until) for visit in visits], n=20)[-1]


def errors(visits):
    return sum(not visit.ok for visit in visits)


def most_held(team, unloaded, rate, met):
    """The highest rung of a ladder that has no error and meets the target: up from a rate that did, else down."""

    def holds(rate):
        visits = together(team, rate, RUNG_SECONDS)
        return not errors(visits) and p95(visits) <= TARGET * unloaded

    if not met:
        return next(filter(holds, range(rate - RUNG, 0, -RUNG)), 0)
    return next(itertools.filterfalse(holds, itertools.count(rate + RUNG, RUNG))) - RUNG


def flat_out(team):
    until = time.monotonic() + RUNG_SECONDS

    def hurry(operator):
        return list(itertools.takewhile(lambda _: time.monotonic() < until, iter(operator.visit, None)))

    with ThreadPoolExecutor(len(team)) as pool:
        return list(itertools.chain.from_iterable(pool.map(hurry, team)))


def warm_up(team, dashboard):
    for operator in team:
        operator.turn_to(dashboard.url)
        for _ in range(3):
            operator.visit()


def pages(dashboard, single, url):
    team, rate = operators(dashboard, url), OPERATORS // PAGE_EVERY_SECONDS
    warm_up(team, dashboard)
    alone = [team[0].visit() for _ in range(300)]
    assert not errors(alone), {visit.page for visit in alone if not visit.ok}
    unloaded = statistics.median(visit.seconds for visit in alone)
    with agent_writing(url) as turns, forks_running(dashboard.api()) as forks:
        before = turns.value, len(forks)
        visits = together(team, rate, LOAD_SECONDS)
        beside = f"{turns.value - before[0]} turns, {len(forks) - before[1]} forks"
        failures = errors(visits) + sum(state != "finished" for state in forks)
        yield Result(f"Errors in {len(visits)} pages, {OPERATORS} operators", str(failures), beside, "0", not failures)
        yield (loaded := within("Their p95, against the unloaded median", unloaded, p95(visits), TARGET))
        whole = statistics.median(visit.with_fragments for visit in alone), p95(visits, "with_fragments")
        yield reported(*within("  The same, with each page's fragments", *whole, TARGET)[:3])
        for page in sorted({visit.page for visit in visits}):
            idle, busy = (
                statistics.median(visit.seconds for visit in run if visit.page == page) for run in (alone, visits)
            )
            yield reported(f"  Median, {page}", f"{busy * 1000:.0f} ms", f"unloaded {idle * 1000:.0f} ms")
        held = most_held(team, unloaded, rate, loaded.met)
        yield reported(f"Most pages a second with a p95 within {TARGET}×", str(held))
        visits = flat_out(team)
        detail = f"p95 {p95(visits) * 1000:.0f} ms, {errors(visits)} errors"
        yield reported("Pages a second when nobody pauses", f"{len(visits) / RUNG_SECONDS:.0f}", detail)
        warm_up(team, single)
        visits = together(team, rate, LOAD_SECONDS, as_at_first=True)
        again = within("The first minute's p95, with one web process", unloaded, p95(visits), TARGET)
        yield reported(again.work, again.figure, f"{again.detail}, {errors(visits)} errors")


def replay_seconds(dashboard):
    """Each worker has one runner, so that the second adds a core as another machine would."""
    api, taken = dashboard.api(), []

    def replay(limit):
        record = api.post("replays", 201, source="default", status="interrupted", limit=limit)
        while (record := api.get(f"replays/{record['id']}"))["state"] == "running":
            time.sleep(0.25)
        assert record["verdicts"]["same"] == limit, record

    with ExitStack() as stack:
        for _ in ("one worker", "two workers"):
            stack.enter_context(dashboard.installation.worker("--queues", "sandbox", "--concurrency", 1))
            replay(50)  # the libraries are loaded
            taken.append(once(lambda: replay(REPLAYED)))
    return taken


def measure(server, url, folder):
    with servers.redis() as redis:
        installation = installed(server, url, folder, redis)
        with (
            installation.serving("serve", "--processes", PROCESSES) as dashboard,
            installation.serving("serve") as single,
            installation.worker("--queues", "index"),
            installation.worker("--queues", "sandbox"),
        ):
            settle(dashboard, server)
            yield from pages(dashboard, single, url)
