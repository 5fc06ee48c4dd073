"""Forks of the `support` agent, which uses LangChain's OpenAI client, with a warm runner and without."""

import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.measuring import faster, once, within
from tests.support import agents as support
from tests.support.dashboard import Installation
from tests.support.orders import saver_at
from tests.support.stores import FIXTURES

REPLAYED = 100
SAMPLES = FIXTURES / "temporal"


def clone(store, count):
    with saver_at(store) as saver:
        for table in ("checkpoints", "writes"):
            for number in range(2, count + 1):
                saver.conn.execute(f"CREATE TEMP TABLE copy AS SELECT * FROM {table} WHERE thread_id = 'support-1'")
                saver.conn.execute("UPDATE copy SET thread_id = ?", [f"support-{number}"])
                saver.conn.executescript(f"INSERT INTO {table} SELECT * FROM copy; DROP TABLE copy")


def committed_copy(project):
    shutil.copytree(support.PROJECT, project)
    for command in (["init"], ["add", "-A"], ["commit", "-m", "As it ran"]):
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
        subprocess.run(["git", *identity, *command], cwd=project, check=True, capture_output=True)
    return project


def cool_down(dashboard):
    for child in psutil.Process(dashboard.process.pid).children():
        child.kill()


def cold_and_warm(dashboard, **asked):
    """The median times to a fork's first step."""
    api = dashboard.api()

    def first_step():
        began = time.perf_counter()
        fork = api.post("forks", 201, source="default", **asked)
        while not api.get(f"forks/{fork['id']}")["steps"]:
            time.sleep(0.02)
        taken = time.perf_counter() - began
        api.settled("forks", fork)
        return taken

    cold, warm = [], []
    for _ in range(5):
        cool_down(dashboard)
        cold.append(first_step())
        first_step()  # waits for the libraries to be loaded
        warm += [first_step(), first_step()]
    return statistics.median(cold), statistics.median(warm)


def temporal():
    with tempfile.TemporaryDirectory() as folder:
        options = (SAMPLES / "refunds", "--project", SAMPLES, "--graph", "./refund_workflow.py:RefundAgent")
        with Installation(folder).serving("serve", *options) as dashboard:
            times = cold_and_warm(dashboard.indexed(), thread_id="order-failed", at="0")
            yield faster("A Temporal fork's first step, warm runner", *times, 3)


def measure():
    with tempfile.TemporaryDirectory() as name, support.agents(folder := Path(name)) as agents:
        agents.record(store := folder / "threads.sqlite", "support")
        clone(store, REPLAYED)
        project = committed_copy(folder / "project")
        options = [*agents.options("support"), "--project", project]
        with Installation(folder).serving("serve", store, *options) as dashboard:
            api = dashboard.indexed().api()
            start = api.get("sources/default/history", id="support-1")["steps"][-2]["checkpoint_id"]

            def replay():
                assert api.create("replays", limit=REPLAYED, base="HEAD")["verdicts"]["same"] == REPLAYED

            cold, warm = cold_and_warm(dashboard, thread_id="support-1", at=start)
            yield faster("A fork's first step, warm runner", cold, warm, 5)
            cool_down(dashboard)
            yield faster(f"One of {REPLAYED} replayed threads", cold, once(replay) / REPLAYED, 5)

            # A change that alters nothing still makes each run import the base, and learn from it.
            code, alone, with_base = (project / "support.py").read_text(), [], []
            for _ in range(3):
                for times, addition in ((alone, ""), (with_base, "\nUNUSED = 1\n")):
                    (project / "support.py").write_text(code + addition)
                    times.append(once(replay) / REPLAYED)
            yield within("A replayed thread, with a base", statistics.median(alone), statistics.median(with_base), 2)
