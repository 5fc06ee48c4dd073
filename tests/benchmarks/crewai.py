"""Forks of a CrewAI flow, with a warm runner and without. It needs the environment that `make test-sources` makes."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.benchmarks.measuring import Result, faster
from tests.support.crewai import shop_in
from tests.support.servers import installed

WORK = "A CrewAI fork, warm runner"


def measure():
    try:
        installed("crewai", "python")
    except pytest.skip.Exception as missing:
        yield Result(WORK, "not measured", str(missing), "3×", False)
        return
    with tempfile.TemporaryDirectory() as folder, shop_in(Path(folder)) as shop:
        shop.record("flow:paid")
        with shop.installation.serving("serve", *shop.options) as dashboard:
            api = dashboard.indexed().api()

            def whole_fork():
                began = time.perf_counter()
                fork = api.post("forks", 201, source="default", thread_id="paid", at="0")
                while (fork := api.get(f"forks/{fork['id']}"))["state"] in ("queued", "running"):
                    time.sleep(0.05)
                assert fork["same_as_source"], fork
                return time.perf_counter() - began

            cold, warm = [], []
            for _ in range(5):
                for child in psutil.Process(dashboard.process.pid).children():
                    child.kill()
                cold.append(whole_fork())
                whole_fork()  # waits for the libraries to be loaded
                warm += [whole_fork(), whole_fork()]
            yield faster(WORK, statistics.median(cold), statistics.median(warm), 3)
