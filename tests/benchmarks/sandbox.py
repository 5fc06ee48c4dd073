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

REPLAYED = 100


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


def measure():
    with tempfile.TemporaryDirectory() as name, support.agents(folder := Path(name)) as agents:
        agents.record(store := folder / "threads.sqlite", "support")
        clone(store, REPLAYED)
        project = committed_copy(folder / "project")
        options = [*agents.options("support"), "--project", project]
        with Installation(folder).serving("serve", store, *options) as dashboard:
            api = dashboard.indexed().api()
            start = api.get("sources/default/history", id="support-1")["steps"][-2]["checkpoint_id"]

            def first_step():
                began = time.perf_counter()
                fork = api.post("forks", 201, source="default", thread_id="support-1", at=start)
                while not api.get(f"forks/{fork['id']}")["steps"]:
                    time.sleep(0.02)
                taken = time.perf_counter() - began
                api.settled("forks", fork)
                return taken

            def cool_down():
                for child in psutil.Process(dashboard.process.pid).children():
                    child.kill()

            def replay():
                assert api.create("replays", limit=REPLAYED, base="HEAD")["verdicts"]["same"] == REPLAYED

            cold, warm = [], []
            for _ in range(5):
                cool_down()
                cold.append(first_step())
                first_step()  # waits for the libraries to be loaded
                warm += [first_step(), first_step()]
            yield faster("A fork's first step, warm runner", statistics.median(cold), statistics.median(warm), 5)
            cool_down()
            yield faster(f"One of {REPLAYED} replayed threads", statistics.median(cold), once(replay) / REPLAYED, 5)

            # A change that alters nothing still makes each run import the base, and learn from it.
            code, alone, with_base = (project / "support.py").read_text(), [], []
            for _ in range(3):
                for times, addition in ((alone, ""), (with_base, "\nUNUSED = 1\n")):
                    (project / "support.py").write_text(code + addition)
                    times.append(once(replay) / REPLAYED)
            yield within("A replayed thread, with a base", statistics.median(alone), statistics.median(with_base), 2)
