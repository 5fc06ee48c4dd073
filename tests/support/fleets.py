"""Stores of ordinary threads, without the outsized ones."""

import subprocess
import sys

from tests.support.stores import FIXTURES

NO_OUTSIZED = ["--long-checkpoints", "0", "--chatty-checkpoints", "0", "--fat-mb", "0"]


def make_fleet(url, threads):
    command = [sys.executable, FIXTURES / "make_fleet.py", str(url), "--threads", str(threads), *NO_OUTSIZED]
    subprocess.run(command, check=True, capture_output=True)
    return str(url)
