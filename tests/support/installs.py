"""Virtualenvs apart from ours."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments):
    found = shutil.which("uv", path=ROOT / ".tools/bin") or shutil.which("uv")
    return run(found, *arguments) if found else pytest.skip("uv is not installed. `make test` fetches it.")


def installed(folder, *requirements):
    """The new environment's folder of programs."""
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", *requirements)
    return folder / "venv/bin"
