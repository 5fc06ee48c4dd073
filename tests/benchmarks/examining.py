"""The doctor and the first build of the index, beside those of an earlier commit."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.benchmarks.measuring import side_by_side, within
from tests.support.dashboard import COMMAND, Installation
from tests.support.installs import command_at

TARGET, DOCTOR_TURNS, INDEX_TURNS = 1.33, 5, 3


def doctor(installation, url):
    installation.run("doctor", url, "--json", status=1)


def index(unused, url):
    """From the start of `serve` until its index is whole."""
    with unused.pop().serving("serve", url) as dashboard:
        dashboard.indexed(1800)


def migrated(command, parent):
    (installation := Installation(tempfile.mkdtemp(dir=parent), command)).run("migrate")
    return installation


def measure(url, commit):
    with tempfile.TemporaryDirectory() as folder:
        commands = command_at(commit, Path(folder)), COMMAND
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], stdout=subprocess.DEVNULL)
        sides = [[migrated(command, folder) for _ in range(INDEX_TURNS)] for command in commands]
        times = side_by_side(*(partial(doctor, side[0], url) for side in sides), DOCTOR_TURNS)
        yield within(f"The doctor, against {commit}", *times, TARGET)
        times = side_by_side(*(partial(index, side, url) for side in sides), INDEX_TURNS)
        yield within(f"The index's first build, against {commit}", *times, TARGET)
