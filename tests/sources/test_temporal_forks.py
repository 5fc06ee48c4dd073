"""Tests forks and replays of Temporal's histories, which need no server."""

import io
import shutil
import zipfile
from types import SimpleNamespace

import msgspec
import pytest

from agentdebug.access.accounts import shell_user
from agentdebug.core.errors import BadInput
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.exports import archives, exported_tests
from checkpoints.forks.models import Fork
from checkpoints.history.storage.rows import StoredRows
from checkpoints.sources.temporal.rows import chronicle_of
from tests.support.stores import store_at
from tests.support.temporal import INCIDENTS, REFUNDS, SAMPLES
from tests.support.workshop import Workshop, all_but

FILE = "refund_workflow.py"
SHAPES = sorted(path.stem for path in (SAMPLES / "shapes/histories").iterdir())


def project(tmp_path, histories, file, graph=None):
    shop = Workshop(tmp_path, SimpleNamespace(effects=0))
    shop.store, shop.options = SAMPLES / histories, {"graph": graph} if graph else {}
    shutil.copy2(SAMPLES / file, shop.folder)
    return shop


@pytest.fixture
def shapes(db, tmp_path):
    return project(tmp_path, "shapes/histories", "shapes/worker.py")


@pytest.fixture
def refunds(db, tmp_path):
    return project(tmp_path, "refunds", "refund_workflow.py")


@pytest.fixture
def incidents(db, tmp_path):
    return project(tmp_path, "incidents", "make_incidents.py", "./make_incidents.py:Case")


def answered(fork):
    return [(step["node"], call["answer"]) for step in fork["steps"] for call in step["calls"]]


def verdicts(shop, threads):
    return {found["thread_id"]: found["verdict"] for found in shop.replay_all(*threads)}


@pytest.mark.parametrize("case", all_but([case for case in SHAPES if case != "zipped"], "chat"))
def test_an_unchanged_fork_does_what_the_server_did_and_the_sdk_can_replay_it(shapes, case):
    """Each step of the source is a start. A fork of the fork's end has the SDK replay the events that we made up."""
    with store_at(shapes.store).read() as reader:
        numbers = [step.header.step for step in reader.timeline(case)]
    for number in numbers if case != "chat" else [0, 2]:
        fork = shapes.fork(number, case, follow=True)
        assert fork["state"] == ("failed" if case == "undone" else "finished"), (number, fork["message"])
        assert fork["same_as_source"], (number, fork["divergence"])
        assert {how for _, how in answered(fork)} <= {"recording"}
        again = shapes._ran(forks.create("sandbox", fork["id"], forks.Experiment(follow=True), by=shell_user())[0].pk)
        assert (again["state"], again["same_as_source"]) == (fork["state"], True), (number, again["message"])


@pytest.mark.full
def test_every_history_replays_as_the_same(shapes, tmp_path):
    for name, (histories, file, graph, threads) in {
        "incidents": ("incidents", "make_incidents.py", "./make_incidents.py:Case", INCIDENTS),
        "refunds": ("refunds", "refund_workflow.py", None, REFUNDS),
        "shapes": ("shapes/histories", "shapes/worker.py", None, set(SHAPES) - {"zipped"}),
        "zipped": ("shapes/histories", "shapes/worker.py", "./worker.py:zipped", ["zipped"]),
    }.items():
        (tmp_path / name).mkdir()
        results = project(tmp_path / name, histories, file, graph).replay_all(*threads)
        assert [found for found in results if found["verdict"] != "same"] == []


def test_a_changed_result_reaches_the_next_activity_which_then_asks(refunds):
    fork = refunds.fork(None, "order-failed", set={"results[0].call_model.args.amount": 4})
    (ask,) = fork["asks"]
    assert (fork["state"], ask["name"], ask["request"]["amount"]) == ("needs_answer", "refund", 4)
    assert (ask["hint"], "another input" in ask["why"]) == ({"receipt": "r-failed"}, True)
    assert fork["values"]["variables"]["call"]["args"]["amount"] == 4
    fork = refunds.answer(fork, {"receipt": "mine"})
    assert answered(fork) == [("call_model", "operator"), ("refund", "operator"), ("notify", "recording")]
    assert (fork["state"], fork["message"], fork["same_as_source"]) == ("failed", "BadAddress: no such mailbox", False)


def test_the_gate_stops_a_change_that_an_open_workflow_would_not_survive(refunds):
    refunds.change("        await self.step(notify, order)\n", "        await self.step(notify, order.upper())\n", FILE)
    assert verdicts(refunds, ["order-stuck", "order-failed"]) == {"order-stuck": "same", "order-failed": "diverged"}
    assert refunds.verdict("order-failed") == "diverged: Step 4: `notify` is given another input."
    refunds.change("        call = await", "        await workflow.sleep(1)\n        call = await", FILE)
    found = refunds.replay("order-stuck")
    assert (found["verdict"], "not deterministic" in found["detail"]) == ("cannot_resume", True), found
    fork = refunds.fork(None, "order-stuck")
    assert (fork["state"], "does not fit today's code: after step" in fork["message"]) == ("refused", True)


def test_the_variables_show_at_each_step_with_the_project_and_secrets_stay_masked(site, shapes):
    site.serve(shapes.store, project=str(shapes.folder))
    shown = [site.api("state", id="chat", at=at, path="variables")["value"] for at in (1, 2)]
    assert [found["replies"] for found in shown] == [[], ["did customer: hello"]]
    assert shown[0]["self"] == {"inbox": [], "closed": False, "total": 0}
    page = site.thread("secret", at=1, tab="state", path="variables.offer")
    assert ("42" in page, "hunter2" in page) == (True, False)
    assert "hunter2" not in str(site.api("state", id="secret", at=1))


@pytest.mark.full
def test_fakes_answer_and_raise(shapes):
    cases = [{"when": {"input": ["book", 0]}, "then": "held"}, {"when": {"input": ["break", 0]}, "then": "fine"}]
    fork = shapes.fork(0, "undone", fakes={"work": {"$cases": cases}})
    assert (fork["state"], answered(fork)) == ("needs_answer", [("work", "fake")] * 2)
    fork = shapes.fork(0, "model", fakes={"quote": {"$raise": "TimeoutError: slow"}})
    assert (fork["state"], fork["message"], fork["steps"][0]["error"]) == (
        "failed",
        "TimeoutError: slow",
        "TimeoutError",
    )


@pytest.mark.full
def test_signals_are_asked_for_changed_added_and_removed(shapes):
    fork = shapes.fork(0, "chat")
    assert (fork["state"], fork["asks"][0]["hint"]) == ("interrupted", {"say": ["customer", "hello"]})
    fork = shapes.answer(fork, {"sya": "x"})
    assert "has no signal 'sya'. Its signals are: close, say." in fork["asks"][0]["why"]
    fork = shapes.answer(shapes.answer(fork, {"say": ["customer", "hello"]}), {"close": None})
    assert (fork["state"], fork["values"]["output"]) == ("finished", ["did customer: hello"])
    assert [step["node"] for step in fork["steps"]] == ["say", "work", "close"]

    fork = shapes.fork(None, "chat", set={"signals[1].say[1]": "bye"}, fakes={"work": "ok"})
    assert fork["values"]["output"] == ["did customer: hello", "ok"]
    assert shapes.fork(2, "chat", set={"signals[1]": {"close": None}})["values"]["output"] == ["did customer: hello"]
    fork = shapes.fork(None, "chat", set={"signals": [{"say": ["customer", "hello"]}, {"close": None}]})
    assert fork["values"]["output"] == ["did customer: hello"]


@pytest.mark.full
def test_a_time_limit_passes_only_when_a_person_says_so(shapes):
    fork = shapes.fork(0, "deadline", fakes={"work": "ok"})
    assert (fork["state"], 'answer "timer"' in fork["asks"][0]["request"]) == ("interrupted", True)
    fork = shapes.answer(fork, "timer")
    assert [step["node"] for step in fork["steps"]] == ["timer", "work"]


@pytest.mark.full
def test_local_activities_updates_and_the_input_are_edited(shapes):
    fork = shapes.fork(None, "local", set={"results[0].work": "other"})
    assert (fork["state"], fork["asks"][0]["request"]) == ("needs_answer", ["other", 0])
    fork = shapes.fork(None, "updates", set={"signals[1].add": 70}, fakes={"work": "ok"})
    assert fork["values"]["output"] == 75
    fork = shapes.fork(None, "model", set={"input": "patched"}, fakes={"work": "ok"})
    assert (fork["state"], len(fork["steps"])) == ("finished", 2)


@pytest.mark.full
def test_a_fork_pauses_and_steps(refunds):
    fork = refunds.fork(0, "order-failed", follow=True, until="refund")
    assert (fork["state"], [step["node"] for step in fork["steps"]]) == ("paused", ["call_model", "approve"])
    forks.answer(Fork.find(fork["id"]), {}, "*", by=shell_user())
    fork = refunds._ran(fork["id"])
    assert (fork["state"], [step["node"] for step in fork["steps"]]) == ("paused", ["call_model", "approve", "refund"])
    assert "no activity 'refnud'" in refunds.fork(0, "order-failed", until="refnud")["message"]
    refunds.change(
        "await self.step(call_model, order)", "await self.step(call_model, order); await workflow.sleep(1)", FILE
    )
    assert "has changed since this fork stopped" in refunds.answer(fork)["message"]


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("output.phase", "output follows from its history"),
        ("results[3]", "not add or remove one"),
        ("amount", "A workflow has no amount"),
        pytest.param("variables.order", "variables follow from its history", marks=pytest.mark.full),
    ],
)
def test_an_edit_that_no_history_could_hold_is_refused(refunds, path, said):
    with pytest.raises(BadInput, match=said):
        refunds.fork(None, "order-completed", set={path: 1})


@pytest.mark.full
def test_an_exported_test_fails_until_the_fix_and_holds_no_secret(shapes, tmp_path):
    fork = shapes.fork(0, "secret")
    found = Fork.find(fork["id"])
    archive = zipfile.ZipFile(io.BytesIO(archives.archive(found, **archives.suggested(found), by=shell_user())))
    case = exported_tests.read_case(archive.read(archive.namelist()[0]).decode(), "case")
    record = msgspec.convert(case["copied"]["record"], StoredRows)
    assert "hunter2" not in repr([dict(moment.values) for moment in chronicle_of("t", record).moments.values()])
    failures = shapes.export(fork)
    assert failures() == []
    shapes.change("pay {offer.cents}", "pay {offer.cents * 100}", "worker.py")
    assert "has no answer for the tool work" in failures()[0]


@pytest.mark.full
def test_a_fixed_bug_and_a_codec_and_a_missing_workflow_are_told(incidents, tmp_path):
    fork = incidents.fork(None, "bug")
    assert (fork["state"], fork["message"], 'raise KeyError("amount")' in fork["details"]) == (
        "failed",
        "KeyError: 'amount'",
        True,
    )
    incidents.change('raise KeyError("amount")', "return 1", "make_incidents.py")
    assert incidents.verdict("bug") == "diverged: Step 1: `Case` no longer fails."
    assert incidents.fork(None, "bug")["values"]["output"] == 1
    incidents.store = SAMPLES / "refunds"
    assert "does not run the workflow 'RefundAgent'" in incidents.verdict("order-stuck")
    (tmp_path / "zipped").mkdir()
    zipped = project(tmp_path / "zipped", "shapes/histories", "shapes/worker.py", "./worker.py:zipped")
    assert "go through a codec" in zipped.fork(0, "zipped")["message"]


@pytest.mark.full
def test_the_gate_has_the_restrictions_of_the_workers_own_sandbox(shapes):
    shapes.change('await do("before")', 'import datetime; datetime.datetime.now(); await do("before")', "worker.py")
    assert "Cannot access datetime.datetime.now" in shapes.verdict("patched")


@pytest.mark.full
def test_each_workflow_is_found_with_its_own_worker_among_several(refunds):
    """One worker's script waits for ever, and two are named worker.py."""
    histories = refunds.folder.parent / "histories"
    shutil.copytree(SAMPLES / "refunds", histories)
    shutil.copy(SAMPLES / "shapes/histories/model.json", histories)
    refunds.store = histories
    refunds.file("a/worker.py", (SAMPLES / "shapes/worker.py").read_text())
    refunds.file(
        "b/worker.py",
        """
        import asyncio
        from temporalio.client import Client
        from temporalio.worker import Worker

        async def main():
            async with Worker(await Client.connect("localhost:7233"), task_queue="refunds", workflows=[]):
                await asyncio.Event().wait()
        """,
    )
    found = refunds.replay_all("order-stuck", "model", "order-failed")
    assert [each["verdict"] for each in found] == ["same"] * 3, found
    assert [each["graph"] for each in found][:2] == ["./refund_workflow.py:RefundAgent", "./a/worker.py:__main__"]
    refunds.change("async def main(address):", "async def main(address):\n    1 / 0", "a/worker.py")
    assert "ZeroDivisionError" in refunds.verdict("model")
