"""Tests resets and signals on a real Temporal server, with the manual's example. Each payment is a line in a file."""

import json
from contextlib import nullcontext
from functools import partialmethod
from types import SimpleNamespace

import pytest
from django.utils import timezone

from agentdebug import config
from agentdebug.access import accounts
from agentdebug.core.errors import Unavailable
from agentdebug.runs.execution import execute
from agentdebug.runs.models import Run
from checkpoints.production.common.temporal_writes import TemporalWriter
from checkpoints.production.models import Repair
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import proposals
from tests.support import temporal
from tests.support.dashboard import Installation
from tests.support.servers import wait_for
from tests.support.stores import store_at

pytestmark = pytest.mark.sources


def payments(folder, order):
    return [line for line in (folder / "payments.log").read_text().splitlines() if line.startswith(order)]


@pytest.fixture(scope="module", params=["grpc", "http"])
def world(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("temporal")
    with temporal.example(folder / "project") as server:
        url = f"temporal://{server.grpc}" if request.param == "grpc" else f"temporal+http://{server.http}"
        with Installation(folder).serving("serve", url, "--project", "project", "--allow-writes") as dashboard:
            api = dashboard.indexed().api()
            yield SimpleNamespace(
                server=server,
                dashboard=dashboard,
                api=api,
                approver=dashboard.api("approver"),
                folder=folder / "project",
                paid=lambda order: payments(folder / "project", order),
                thread=lambda id_: api.get("sources/default/thread", id=id_),
            )


def refused(world, status=409, **body):
    return world.api.post("repairs", status, source="default", reason="A test", **body)["detail"]


def test_a_fork_pays_nothing_and_reaches_no_server_even_where_the_workflow_tries(world):
    before = world.paid("A"), world.server.run("workflow", "count").stdout
    edit = {"results[0].decide.cents": 4200}
    fork = world.api.create("forks", thread_id="A-2", set=edit, fakes={"pay": "fake", "notify": None})
    assert (fork["state"], fork["containment"], len(fork["steps"])) == ("finished", "kernel", 3)
    code = (world.folder / "workflows.py").read_text()
    port = world.server.grpc.rpartition(":")[2]
    reaching = f"""\
        with workflow.unsafe.sandbox_unrestricted(), workflow.unsafe.imports_passed_through():
            import socket
            socket.create_connection(("127.0.0.1", {port}))
        receipt ="""
    (world.folder / "workflows.py").write_text(code.replace("        receipt =", reaching))
    try:
        fork = world.api.create("forks", thread_id="A-2", set=edit)
    finally:
        (world.folder / "workflows.py").write_text(code)
    assert (fork["state"], "PermissionError" in fork["message"]) == ("failed", True), fork["message"]
    assert (world.paid("A"), world.server.run("workflow", "count").stdout) == before


def test_a_reset_after_the_payment_finishes_the_workflow_and_pays_nothing(world):
    (world.folder / "mailbox-fixed").touch()
    repair = world.api.create("repairs", thread_id="A-3", at="2", reason="The mailbox exists now")
    assert [(each["tool"], each["state"]) for each in repair["rehearsal"]["runs_again"]] == [("notify", "failed")]
    assert (repair["warnings"], repair["rehearsal"]["run"]["stopped_at"]) == ([], "notify")
    assert world.thread("A-3")["status"] == "failed"
    applied = world.approver.approve("repairs", repair)
    assert (applied["state"], applied["message"]) == ("applied", "")
    wait_for(lambda: world.thread("A-3")["status"] == "done")
    assert world.paid("A-3") == ["A-3 4200"]
    steps = world.api.get("sources/default/history", id="A-3")["steps"]
    assert repair["checkpoint_id"] in json.dumps(steps)
    assert f"approver-{world.dashboard.port}" in world.server.run("workflow", "show", "-w", "A-3", "-o", "json").stdout
    assert "cannot be taken back" in world.api.post(f"repairs/{repair['id']}/undo", 409)["detail"]
    assert "needs no resume" in world.api.post("resumes", 409, source="default", thread_id="A-3")["detail"]


def test_a_reset_before_a_payment_says_that_it_would_pay_again(world):
    repair = world.api.create("repairs", thread_id="A-1", at="1", reason="A test")
    assert [each["tool"] for each in repair["rehearsal"]["runs_again"]] == ["pay", "notify"]
    assert "`pay` has happened already, and would run again." in repair["warnings"][0]
    assert world.paid("A-1") == ["A-1 4200"]


def test_an_unknown_payment_blocks_a_reset_until_it_is_settled(world):
    assert "`pay` would run again, and it may have gone through" in refused(world, thread_id="A-4", at="1")
    (operation,) = world.api.get("sources/default/operations", state="unsettled", q="A-4")
    path = f"sources/default/operations/{operation['id']}/settle"
    world.api.settled("settlements", world.api.post(path, 202, outcome="confirmed", evidence="The bank has it"))
    assert "unknown-operation" not in [finding["check"] for finding in world.thread("A-4")["findings"]]
    repair = world.api.create("repairs", thread_id="A-4", at="1", reason="A test")
    assert "`pay` has happened already" in repair["warnings"][0]
    world.api.settled("settlements", world.api.post(path, 202, outcome="unknown", evidence="It was another order"))
    assert (
        "may have gone through"
        in world.approver.post(f"repairs/{repair['id']}/approve", 409, digest=repair["digest"])["detail"]
    )
    assert world.paid("A-4") == ["A-4 4200"]
    # The same reset without our preflight.
    world.server.run("workflow", "reset", "-w", "A-4", "--event-id", "10", "--reason", "unguarded")
    wait_for(lambda: world.paid("A-4") == ["A-4 4200"] * 2)


def test_a_signal_is_sent_once_approved_and_other_edits_are_refused(world):
    assert "cannot be edited" in refused(world, 400, thread_id="A-2", set={"results[0].decide.cents": 1})
    assert "give a `signal`" in refused(world, 400, thread_id="A-2")
    for thread_id, signal, said in (("A-2", "aprove", "Its signals are: approve"), ("A-1", "approve", "has ended")):
        repair = world.api.create("repairs", thread_id=thread_id, signal={signal: "x"}, reason="A test")
        assert (repair["state"], said in repair["message"]) == ("refused", True)
    repair, second = (
        world.api.create("repairs", thread_id="A-2", signal={"approve": "ops"}, reason="Checked") for _ in "12"
    )
    assert (repair["rehearsal"]["run"]["stopped_at"], world.paid("A-2")) == ("pay", [])
    applied = world.approver.approve("repairs", repair)
    assert (applied["state"], applied["message"]) == ("applied", "")
    wait_for(lambda: world.thread("A-2")["status"] == "done")
    assert "has moved" in world.approver.post(f"repairs/{second['id']}/approve", 409, digest=second["digest"])["detail"]
    assert world.paid("A-2") == ["A-2 420000"]
    state = world.api.get("sources/default/state", id="A-2", path="variables.self.approved_by")
    assert state["value"] == "ops"
    replay = world.api.create("replays", threads=["A-1", "A-2", "A-3", "A-4"])
    assert replay["verdicts"]["same"] == 4


@pytest.fixture
def apply(db, tmp_path, monkeypatch):
    """Proposes, approves and applies a repair in this process, with `add` in the place of the request to Temporal."""
    monkeypatch.setattr("agentdebug.runs.leases.Lease.kept", lambda *_: nullcontext())  # it cannot see our rows

    def work():
        for _ in range(3):
            for run in Run.objects.filter(state="queued", kind__in=["stage", "apply"]):
                Run.objects.filter(pk=run.pk).update(due_at=timezone.now())
                execute(run.pk)

    def applied(thread_id, add, **asked):
        monkeypatch.setattr(TemporalWriter, "add", partialmethod(add, TemporalWriter.add))
        repair = proposals.propose("default", thread_id, {}, "A test", by=accounts.shell_user(), **asked)
        work()
        repair = Repair.find(repair.pk)
        repairs.approve(repair, repair.digest, by=accounts.add_user("second", "approver", None, by=repair.created_by))
        work()
        return Repair.find(repair.pk)

    with temporal.example(tmp_path / "project") as applied.server:
        url = f"temporal://{applied.server.grpc}"
        config.use_sources({"default": store_at(url, project=str(tmp_path / "project"), allow_writes=True).config})
        yield applied


@pytest.mark.parametrize("asked", [{"signal": {"approve": ""}}, {"at": "1"}])
def test_a_signal_that_comes_between_the_check_and_the_write_is_reported(apply, asked):
    def late(writer, add, *arguments):
        apply.server.run("workflow", "signal", "-w", "A-2", "--name", "approve", "--input", '""', "--identity", "late")
        add(writer, *arguments)

    repair = apply("A-2", late, **asked)
    assert (repair.state, "moved on just as this was applied" in repair.message) == ("applied", True)
    shown = apply.server.run("workflow", "show", "-w", "A-2", "-o", "json").stdout
    assert ('"late"' in shown) == ("signal" in asked)  # a reset gives no signal again


@pytest.mark.parametrize("arrives", [True, False])
def test_a_reset_whose_answer_is_lost_is_not_sent_again(apply, tmp_path, arrives):
    sent = []

    def unanswered(writer, add, *arguments):
        sent.append(arrives and add(writer, *arguments))
        raise Unavailable("No answer.")

    repair = apply("A-1", unanswered, at="1")
    assert (len(sent), repair.state) == (1, "applied" if arrives else "refused")
    assert arrives or "It is not asked again" in repair.message
    wait_for(lambda: len(payments(tmp_path / "project", "A-1")) == 1 + arrives)
