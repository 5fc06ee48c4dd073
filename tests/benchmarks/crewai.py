"""Forks of a CrewAI flow, with a warm runner and without. It needs the environment that `make test-sources` makes."""

import tempfile
from pathlib import Path

import pytest

from tests.benchmarks.measuring import Result, faster
from tests.benchmarks.sandbox import cold_and_warm
from tests.support.crewai import shop_in
from tests.support.servers import installed

WORK = "A CrewAI fork's first step, warm runner"


def measure():
    try:
        installed("crewai", "python")
    except pytest.skip.Exception as missing:
        yield Result(WORK, "not measured", str(missing), "3×", False)
        return
    with tempfile.TemporaryDirectory() as folder, shop_in(Path(folder)) as shop:
        shop.record("flow:paid")
        with shop.installation.serving("serve", *shop.options) as dashboard:
            yield faster(WORK, *cold_and_warm(dashboard.indexed(), thread_id="paid", at="0"), 3)
