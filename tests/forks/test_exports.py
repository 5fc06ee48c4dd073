"""With the page's defaults, an exported test passes on unchanged code and fails on a changed result."""

import os
import shutil

import pytest

from agentdebug.config import SourceConfig
from checkpoints.forks.exports import exported_tests
from tests.support.models import calls
from tests.support.stores import FIXTURES

AGENT = """
    @tool
    def refund(cents: int) -> str:
        "Refunds."
        return f"Refunded {cents} cents"
    def think(state):
        reply = chat().invoke(state["messages"])
        return {"messages": [reply], "result": {"amount": "42 EUR", "ticket": str(uuid.uuid4()), "token": "abc123456"}}
    graph = loop(think, refund)
"""
WRITTEN = {"tool_calls": [{"name": "refund", "args": {"cents": 5}}]}
FORKS = {
    "unedited": lambda workshop: workshop.fork(),
    "of the end": lambda workshop: workshop.fork(None),
    "paused": lambda workshop: workshop.fork(until="tools"),
    "written": lambda workshop: workshop.answer(
        workshop.answer(workshop.fork(set={"messages[0].content": "Less"}, fakes={"refund": "ok"}), WRITTEN), "Done."
    ),
}


@pytest.fixture
def refunds(workshop):
    return workshop.write(AGENT).record(replies=[calls("refund", cents=4200), "Done."])


@pytest.mark.parametrize("kind", FORKS)
def test_it_passes_on_unchanged_code_and_fails_on_a_changed_result(kind, refunds):
    failures = refunds.export(FORKS[kind](refunds))
    os.utime(refunds.folder / "agent.py")  # as in a fresh clone
    assert failures() == []
    refunds.change("42 EUR", "1 USD")
    assert "1 USD" in " ".join(failures())


@pytest.mark.parametrize("in_git", [True, False])
def test_it_fails_on_a_changed_tool(in_git, workshop):
    workshop.write(AGENT).commit()
    failures = workshop.export(workshop.record(replies=[calls("refund", cents=4200), "Done."]).fork())
    if not in_git:
        shutil.rmtree(workshop.folder / ".git")
    workshop.change("{cents} cents", "1 USD")
    assert "Refunded 1 USD" in " ".join(failures())


@pytest.mark.parametrize("in_git", [True, False])
def test_it_does_not_pass_on_changed_code_that_it_cannot_run(in_git, workshop):
    workshop.write('def pay(state):\n    return {"result": effect()}\ngraph = chain(pay)').commit()
    failures = workshop.export(workshop.record().fork())
    if not in_git:
        shutil.rmtree(workshop.folder / ".git")
    workshop.change("def effect", "def unused():\n    pass\ndef effect")
    assert failures() == []
    workshop.change("effect()}", 'effect() and "1 USD"}')
    assert "So the test cannot check it" in failures()[0]
    assert workshop.export(workshop.fork())() == failures(str(workshop.folder)) == []


def test_a_test_that_the_last_release_exported_still_runs(db, tmp_path):
    project = shutil.copytree(FIXTURES / "releases/0.1.0/exported", tmp_path / "project")

    def failures():
        case = exported_tests.read_case((project / "case.json").read_text(), "case")
        return exported_tests.failures(case, SourceConfig(url=os.devnull, project=str(project), literal=True))

    assert failures() == []
    (project / "agent.py").write_text((project / "agent.py").read_text().replace("Total", "Sum"))
    assert failures() == ['total is "Sum: 7", not "Total: 7".']
