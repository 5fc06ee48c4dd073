"""The example of docs/redis.md, with the manual's own command."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.sources
def test_the_example_is_forked_repaired_and_resumed_and_pays_once(redis_stack, installation):
    example = shutil.copytree(ROOT / "examples/redis", installation.folder / "examples/redis")
    env = {**os.environ, "REDIS_URL": redis_stack}
    started = subprocess.run([sys.executable, example / "agent.py"], env=env, capture_output=True, text=True)
    assert started.stderr.startswith("refund-1 failed")
    manual = (ROOT / "docs/redis.md").read_text().replace("\\\n", "")
    command = re.search(r"agentdebug (serve .*examples/redis.*)", manual)[1]
    arguments = shlex.split(command.replace("redis://localhost:6379", redis_stack))
    with installation.serving(*arguments, "--allow-weak-sandbox") as dashboard:
        api, edit = dashboard.api("admin"), {"thread_id": "refund-1", "set": {"email": "ana@example.com"}}
        assert api.create("forks", **edit)["state"] == "finished"
        assert api.approve("repairs", api.create("repairs", **edit, reason="A typo"))["state"] == "applied"
        assert api.approve("resumes", api.create("resumes", thread_id="refund-1"))["state"] == "finished"
        outcome = api.get("sources/default/state", id="refund-1", path="outcome")["value"]
    assert outcome == "Sent the refund of A-64 to ana@example.com."
    assert (example / "payments.txt").read_text() == "A-64 4200\n"
