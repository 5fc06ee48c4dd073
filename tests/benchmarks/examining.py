"""The doctor and the first build of the index, beside those of an earlier commit."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import once, within
from tests.support.dashboard import COMMAND, Installation
from tests.support.installs import command_at

TARGET, TURNS = 1.33, 3


def timings(command, url):
    """Of the doctor, and of `serve` from its start until its index is whole."""
    with tempfile.TemporaryDirectory() as folder:
        installation = Installation(folder, command)
        installation.run("migrate")
        doctor = once(lambda: installation.run("doctor", url, "--json", status=1))

        def index():
            with installation.serving("serve", url) as dashboard:
                dashboard.indexed(1800)

        return doctor, once(index)


def measure(url, commit):
    with tempfile.TemporaryDirectory() as folder:
        earlier = command_at(commit, Path(folder))
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], stdout=subprocess.DEVNULL)
        turns = [(*timings(earlier, url), *timings(COMMAND, url)) for _ in range(TURNS)]
    old_doctor, old_index, doctor, index = map(statistics.median, zip(*turns, strict=True))
    yield within(f"The doctor, against {commit}", old_doctor, doctor, TARGET)
    yield within(f"The index's first build, against {commit}", old_index, index, TARGET)
