"""Makes a copy of the demo's agent that the user may edit. Its model and its payment provider stay outside."""

import os
import shutil
import subprocess
from pathlib import Path

from agentdebug.core.errors import BadInput

DEMO_PROJECT = Path(__file__).parent.parent / "demo"
_FILES = ("refunds.py", "langgraph.json")
_BEFORE_ANY_THREAD = "2020-01-01T00:00:00Z"  # so that the first commit is found as each thread's base


def ensure(folder: Path) -> None:
    """Copies the agent into a new or empty folder, as a git repository. An earlier copy is left as it is."""
    if (folder / _FILES[0]).is_file():
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} is not empty, and holds no copy of the demo's agent. Name a new folder.")
    if not shutil.which("git"):
        raise BadInput("The copy is kept in git, so that a replay can tell what you changed. Install git first.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            shutil.copyfile(DEMO_PROJECT / name, folder / name)
    except OSError as error:
        raise BadInput(f"The demo's agent cannot be copied to {folder}: {error.strerror}.") from None
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_AUTHOR_DATE": _BEFORE_ANY_THREAD,
        "GIT_COMMITTER_DATE": _BEFORE_ANY_THREAD,
    }
    author = ["-c", "user.name=agentdebug demo", "-c", "user.email=demo@example.com"]
    for arguments in (["init"], ["add", *_FILES], [*author, "commit", "-m", "Add the refund agent"]):
        subprocess.run(["git", *arguments], cwd=folder, env=env, check=True, capture_output=True)
