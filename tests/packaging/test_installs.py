"""What ships, installed away from the checkout."""

import shutil

import pytest

from tests.support.dashboard import Installation
from tests.support.installs import ROOT, installed, run, uv

LOCKED = ["--constraint", ROOT / "requirements.lock"]


@pytest.fixture
def git_url(tmp_path):
    """Of the files as they are now, committed or not."""
    ignored = shutil.ignore_patterns(".venv", ".tools", ".git", "tests", ".*_cache", "__pycache__")
    copy = shutil.copytree(ROOT, tmp_path / "repository", ignore=ignored)
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.test", "commit", "-m", "."],
    ):
        run("git", *arguments, cwd=copy)
    return f"git+{copy.as_uri()}"


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_the_demo_runs(origin, request, tmp_path):
    if origin == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path / "dist", ROOT)
    requirement = next((tmp_path / "dist").glob("*.whl")) if origin == "wheel" else request.getfixturevalue("git_url")
    with Installation(tmp_path / "elsewhere", installed(tmp_path, requirement, *LOCKED) / "agentdebug").serving(
        "demo"
    ) as demo:
        session = demo.indexed().session()
        assert "support-1031" in session.get(f"{demo.url}/sources/shop/threads").text
        for asset in ("css/base.css", "vendor/dagre/LICENSE", "django_htmx/htmx-2.min.js"):
            session.get(f"{demo.url}/static/{asset}").raise_for_status()
        assert demo.api().create("forks", source="shop", thread_id="support-1030")["state"] == "interrupted"


def test_the_sdk_needs_nothing_else(git_url, tmp_path):
    python = installed(tmp_path, f"{git_url}#subdirectory=agentdebug/sdk") / "python"
    assert [line.split()[0] for line in uv("pip", "freeze", "--python", python).splitlines()] == ["agentdebug-sdk"]
    script = (
        "from agentdebug.sdk import Ledger\n"
        "pay = Ledger('ledger.db').operation(key='order')(lambda order: print('paid'))\n"
        "pay('A'); pay('A')"
    )
    assert run(python, "-c", script, cwd=tmp_path) == "paid\n"
