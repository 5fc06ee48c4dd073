"""Virtualenvs apart from ours."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
VERSION_1 = "dd46af9"


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments):
    found = shutil.which("uv", path=ROOT / ".tools/bin") or shutil.which("uv")
    return run(found, *arguments) if found else pytest.skip("uv is not installed. `make test` fetches it.")


def command_at(commit, folder):
    """The command as it was at a commit, run from the project's own history."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("It takes a checkout with the project's history.")
    (code := folder / "earlier-code").mkdir()
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    script = f"import sys; sys.path.insert(0, {str(code)!r})\nfrom agentdebug.cli import main; main()"
    (command := code / "command").write_text(f"#!{sys.executable}\n{script}")
    command.chmod(0o755)
    return command


def installed(folder, *requirements):
    """The new environment's folder of programs."""
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", *requirements)
    return folder / "venv/bin"
