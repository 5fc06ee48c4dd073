"""Repairs and resumes of real CrewAI runs, counted by what reaches the shop's server."""

import json
import threading
from contextlib import contextmanager

import pytest

from tests.support.crewai import KEY, shop_in
from tests.support.servers import wait_for

pytestmark = pytest.mark.sources


class Desk:
    def __init__(self, shop, dashboard):
        self.shop, self.dashboard = shop, dashboard
        self.api, self.approver = dashboard.api(), dashboard.api("approver")

    def repair(self, thread, **asked):
        repair = self.approver.approve("repairs", self.api.create("repairs", thread_id=thread, reason="Why", **asked))
        assert repair["state"] == "applied", repair
        return repair

    def resume(self, thread, ending="finished"):
        resume = self.approver.approve("resumes", self.api.create("resumes", thread_id=thread))
        assert resume["state"] == ending, resume["message"] + resume["details"]
        return resume

    def state(self, thread):
        return self.api.get("sources/default/state", id=thread)["value"]

    def refunds(self, order):
        return [refund["cents"] for refund in self.shop.sent("refund") if refund["order"] == order]


@contextmanager
def desk_of(shop, **more):
    source = {"url": shop.checkpoints, "project": shop.project, "python": shop.python, "allow_writes": True, **more}
    lines = [f"{name} = {json.dumps(value, default=str)}" for name, value in source.items()]
    (shop.folder / "agentdebug.toml").write_text("\n".join(["[sources.default]", *lines]))
    with shop.installation.serving("serve") as dashboard:
        yield Desk(shop, dashboard)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    with shop_in(tmp_path_factory.mktemp("shop")) as shop:
        shop.crews = shop.record("flow:paid", "flow:large", "crew:whole", "crew:unsure", "script")
        shop.record("flow:unmailed", "flow:by-hand", "flow:misfit", "flow:migrated", down=["mail"])
        shop.crews |= shop.record(
            "crew:cut", "crew:twice", "crew:native", "crew:raced", "flow:inside", down=["summary"]
        )
        with desk_of(shop, invariants=["./rules.py:is_small"]) as desk:
            yield desk


def reasons(resume):
    return " ".join(reason["text"] for reason in resume["preflight"]["reasons"])


def test_a_repaired_flow_resumes_at_the_failed_method_with_its_real_secrets(desk):
    before, requests = desk.shop.stored(), len(desk.shop.server.requests)
    repair = desk.repair("unmailed", set={"receipt": "Corrected."})
    assert [change["path"] for change in repair["changes"]] == ["receipt"]
    (new,) = desk.shop.stored().keys() - before.keys()
    assert new.parent.name == f"agentdebug-repair-{repair['id']}" and desk.shop.stored().items() > before.items()
    assert len(desk.shop.server.requests) == requests
    head = desk.api.get("sources/default/history", id="unmailed")["steps"][0]
    assert (head["checkpoint_id"], head["next"]) == (repair["checkpoint_id"], ["notify"])
    resume = desk.resume("unmailed")
    assert resume["preflight"]["will_run"] == ["notify"] and "`notify` ran until it raised" in reasons(resume)
    assert [json.loads(request.body) for request in desk.shop.server.requests[requests:]] == [
        {"text": "Corrected.", "token": "t0ken-of-unmailed"}
    ]
    assert desk.state("unmailed")["mailed"] == "m-1"
    ours = b"".join(file.read_bytes() for file in (desk.shop.folder / "home").rglob("*") if file.is_file())
    assert b"Corrected." in ours and KEY.encode() not in ours and b"t0ken-of" not in ours


def test_a_resume_does_not_repeat_a_recorded_call(desk):
    desk.resume("inside")
    assert desk.refunds("inside") == [4200] and desk.state("inside")["receipt"].startswith("Done: r-")
    assert [m["$message"] for m in desk.state("inside")["agent_messages"]] == ["system", "human", "ai", "tool", "ai"]
    desk.resume(crew := desk.shop.crews["cut"])
    assert desk.refunds("cut") == [4200] and desk.state(crew)["task_outputs"][1]["pay"].startswith("Done: r-")
    assert len(desk.api.get("sources/default/operations", q=crew)) == 2
    for thread in ("inside", crew):
        assert desk.api.create("replays", threads=[thread])["verdicts"]["same"] == 1


def test_a_resume_that_fails_again_can_be_resumed_again(desk):
    crew, desk.shop.down = desk.shop.crews["twice"], {"summary"}
    failed = desk.resume(crew, "failed")
    desk.shop.down = set()
    assert "No service for" in failed["message"] and KEY not in json.dumps(failed)
    assert desk.resume(crew)["preflight"]["verdict"] == "cannot_tell"
    assert desk.refunds("twice") == [4200]


def test_after_a_rewind_only_a_call_with_other_arguments_is_sent(desk):
    crew = desk.shop.crews["whole"]
    steps = {step["step"]: step["checkpoint_id"] for step in desk.api.get("sources/default/history", id=crew)["steps"]}
    desk.repair(crew, at=steps[2])
    assert "`pay` has run on a branch that the thread has left" in reasons(desk.resume(crew))
    assert desk.refunds("whole") == [4200]
    desk.repair(crew, at=steps[2], set={"task_outputs[0].decide": "Refund 7 cents of order whole."})
    desk.resume(crew)
    assert desk.refunds("whole") == [4200, 7]
    assert desk.api.get("sources/default/state", id=crew, at=steps[max(steps)])["value"]["task_outputs"][1][
        "pay"
    ].endswith("42 cents of fee")
    files = (desk.shop.checkpoints / "main").glob("*_p-none.json")
    desk.shop.record(f"restore-crew:{next(file for file in files if crew.encode() in file.read_bytes())}")
    assert desk.refunds("whole") == [4200, 7, 4200]  # CrewAI's own restore does repeat it
    head = desk.api.get("sources/default/history", id=crew)["steps"][2]
    fork = desk.api.create("forks", thread_id=crew, at=head["checkpoint_id"])
    assert (fork["state"], fork["same_as_source"]) == ("finished", True)


def test_a_rewound_flow_takes_the_other_way_and_an_undo_takes_it_back(desk):
    steps = {s["step"]: s["checkpoint_id"] for s in desk.api.get("sources/default/history", id="large")["steps"]}
    repair = desk.repair("large", at=steps[1], set={"cents": 300})
    undo = desk.api.settled("repairs", desk.api.post(f"repairs/{repair['id']}/undo", 201))
    assert desk.approver.approve("repairs", undo)["state"] == "applied"
    assert (desk.state("large")["cents"], desk.state("large")["receipt"]) == (420_000, "refused")
    desk.repair("large", at=steps[1], set={"cents": 300})
    assert desk.resume("large")["preflight"]["will_run"] == ["check"]
    assert desk.refunds("large") == [300]


def test_a_method_that_is_stood_in_for_never_runs(desk):
    mails = len(desk.shop.sent("mail"))
    repair = desk.repair("by-hand", set={"mailed": "by phone"}, as_node="notify")
    assert (repair["stands_in_for"], repair["next"]) == (["notify"], [])
    assert "Nothing is due" in str(desk.api.post("resumes", 409, source="default", thread_id="by-hand"))
    assert len(desk.shop.sent("mail")) == mails


def test_crewai_itself_can_restore_a_repair(desk):
    crew = desk.shop.crews["native"]
    repair = desk.repair(crew, set={"task_outputs[0].decide": "Refund 9 cents of order native."})
    (file,) = (desk.shop.checkpoints / f"agentdebug-repair-{repair['id']}").iterdir()
    desk.shop.record(f"restore-crew:{file}")
    assert desk.refunds("native")[-1] == 9
    assert desk.state(crew)["task_outputs"][0] == {"decide": "Refund 9 cents of order native."}
    assert desk.state(crew)["task_outputs"][1]["pay"].startswith("Done")


def test_nothing_is_written_for_code_that_does_not_fit_or_a_thread_that_moved(desk):
    proposed = desk.api.create("repairs", thread_id="misfit", reason="Why", set={"receipt": "x"})
    before = desk.shop.stored()
    for old, new, words in [
        ("def check(", "def examine(", "which today's flow does not have"),
        ('@listen("small")', '@listen("tiny")', "flow does not come to"),
    ]:
        with desk.shop.changed(old, new):
            for kind, more in (("repairs", {"reason": "Why", "set": {"receipt": "y"}}), ("resumes", {})):
                response = desk.api.request("POST", kind, json={"source": "default", "thread_id": "misfit", **more})
                said = desk.api.settled(kind, response.json())["message"] if response.ok else response.text
                assert words in said
    assert desk.shop.stored() == before
    desk.repair("misfit", set={"receipt": "z"})
    before = desk.shop.stored()
    assert not desk.approver.request(
        "POST", f"repairs/{proposed['id']}/approve", json={"digest": proposed["digest"]}
    ).ok
    assert desk.shop.stored() == before


def test_a_checkpoint_of_another_version_is_refused(desk):
    for file in (desk.shop.checkpoints / "main").iterdir():
        if b'"id": "paid"' in (data := file.read_bytes()):
            file.write_bytes(data.replace(b'"crewai_version": "1.15.', b'"crewai_version": "2.0.'))
    before = desk.shop.stored()
    for kind, more in (("forks", {}), ("repairs", {"reason": "Why"})):
        refused = desk.api.create(kind, thread_id="paid", set={"cents": 1}, **more)
        assert refused["state"] == "refused" and "can run only threads of CrewAI 1.15" in refused["message"]
    assert desk.shop.stored() == before


@pytest.mark.parametrize(("settings", "refunds"), [({"SHOP_KEYED": "1"}, [4200]), ({"SHOP_TABLE": "1"}, [4200, 4200])])
def test_only_the_sdk_stops_the_repeat_of_a_call_after_the_last_checkpoint(tmp_path, settings, refunds):
    with shop_in(tmp_path, **settings) as shop:
        crew = shop.record("crew:killed", down=["process"])["killed"]
        is_keyed = "SHOP_KEYED" in settings
        with desk_of(shop, **({"ledger": shop.data / "ledger.sqlite"} if is_keyed else {})) as desk:
            operations = desk.api.get("sources/default/operations", q=crew)
            assert [(op["business_key"], op["node"]) for op in operations] == [("killed", "pay")] * is_keyed
            desk.repair(crew, set={"task_outputs[0].decide": "Please refund 4200 cents of order killed."})
            assert "may have begun after the last checkpoint" in reasons(desk.resume(crew))
            assert desk.refunds("killed") == refunds
            if is_keyed:
                steps = desk.api.get("sources/default/history", id=crew)["steps"]
                at = next(step["checkpoint_id"] for step in steps if step["step"] == 2)
                desk.repair(crew, at=at, set={"task_outputs[0].decide": "Refund 1 cents of order killed."})
                assert "already sent for 'killed', with other arguments" in desk.resume(crew, "held")["message"]
                assert desk.refunds("killed") == refunds
                assert not desk.api.get("sources/default/operations", state="unsettled")


def at(desk, thread, number):
    steps = desk.api.get("sources/default/history", id=thread)["steps"]
    return next(step["checkpoint_id"] for step in steps if step["step"] == number)


def test_a_script_that_kicks_off_as_it_loads_runs_only_as_the_resume(desk):
    crew, refunds = desk.shop.crews["script"], desk.refunds("script")
    assert sorted(refunds) == [1, 2]
    fork = desk.api.create("forks", thread_id=crew, at="0")
    assert (fork["graph"], fork["same_as_source"]) == ("./script.py:crew", True)
    desk.repair(crew, at=at(desk, crew, 0))
    assert len(desk.resume(crew)["preflight"]["will_run"]) == 2
    assert desk.refunds("script") == refunds and len(desk.state(crew)["task_outputs"]) == 3


def test_invariants_and_migrations_see_the_flows_state(desk):
    desk.repair("migrated", migration="./rules.py:in_capitals")
    repair = desk.repair("migrated", set={"cents": 9000})
    assert repair["rehearsal"]["invariants"] == [{"name": "is_small", "before": None, "after": "it is large"}]
    assert desk.state("migrated")["receipt"].startswith("DONE: R-")


def test_a_cancelled_resume_sends_no_further_call_and_can_be_resumed(desk):
    crew, arrived, go_on = desk.shop.crews["raced"], threading.Event(), threading.Event()
    desk.repair(crew, at=at(desk, crew, 2), set={"task_outputs[0].decide": "Refund 3 cents of order raced."})
    desk.shop.meanwhile = lambda request: (arrived.set(), go_on.wait(30))
    resume = desk.api.create("resumes", thread_id=crew)
    desk.approver.post(f"resumes/{resume['id']}/approve", digest=resume["digest"])
    assert arrived.wait(90)
    desk.api.post(f"resumes/{resume['id']}/cancel")
    go_on.wait(3)  # the worker passes that on at its next look
    go_on.set()
    wait_for(lambda: desk.api.get(f"resumes/{resume['id']}")["state"] == "cancelled", 30, "the cancellation")
    assert desk.refunds("raced") == [4200]
    desk.resume(crew)
    assert desk.refunds("raced") == [4200, 3]


def blocking_operation(desk, crew):
    assert "outcome is unknown" in str(desk.api.post("resumes", 409, source="default", thread_id=crew))
    (operation,) = desk.api.get("sources/default/operations", state="unsettled")
    return f"sources/default/operations/{operation['id']}"


def test_a_call_that_raised_blocks_the_next_resume_until_a_person_settles_it(desk):
    crew, desk.shop.down = desk.shop.crews["unsure"], {"refund", "summary"}
    desk.repair(crew, at=at(desk, crew, 2), set={"task_outputs[0].decide": "Refund 8 cents of order unsure."})
    desk.resume(crew, "failed")
    desk.shop.down, path = set(), blocking_operation(desk, crew)
    desk.api.post(f"{path}/settle", 202, outcome="confirmed", evidence="The bank has it.", result="r-8")
    wait_for(lambda: desk.api.get(path)["state"] == "confirmed", 90, "the settlement")
    desk.resume(crew)
    assert desk.refunds("unsure") == [4200, 8]
    assert desk.state(crew)["task_outputs"][1] == {"pay": "Done: r-8, 0 cents of fee"}


def test_a_guarded_call_that_was_cut_off_is_looked_up_and_not_sent_again(tmp_path):
    with shop_in(tmp_path, SHOP_KEYED="1") as shop:
        crew = shop.record("crew:lost", down=["bank"])["lost"]
        with desk_of(shop, ledger=shop.data / "ledger.sqlite", graph="./shop.py:crew") as desk:
            desk.api.post(f"{(path := blocking_operation(desk, crew))}/lookup", 202)
            wait_for(lambda: desk.api.get(path)["state"] == "confirmed", 90, "the lookup")
            desk.resume(crew)
            assert desk.refunds("lost") == [4200]
            assert desk.state(crew)["task_outputs"][1] == {"pay": "Done: r-1, 42 cents of fee"}


def test_a_tool_that_is_called_in_words_is_answered_from_the_record_too(tmp_path):
    with shop_in(tmp_path, SHOP_TEXT="1") as shop:
        crew = shop.record("crew:words", down=["summary"])["words"]
        with desk_of(shop) as desk:
            desk.resume(crew)
            assert desk.refunds("words") == [4200] and desk.state(crew)["task_outputs"][1] == {"pay": "Done: r-1"}
            assert desk.api.create("replays")["verdicts"]["same"] == 1
            fork = desk.api.create("forks", thread_id=crew, at="3", fakes={"refund": "r-9"})
            assert "Observation: r-9" in json.dumps(fork["asks"]) and desk.refunds("words") == [4200]


def test_a_second_kickoff_of_one_id_is_a_run_of_its_own(desk):
    desk.shop.record("flow:returning")
    desk.shop.record("flow:returning", down=["mail"])
    assert desk.api.create("replays", threads=["returning"])["verdicts"]["same"] == 1
    desk.repair("returning", set={"receipt": "Second."})
    desk.resume("returning")
    assert desk.refunds("returning") == [4200, 4200] and desk.shop.sent("mail")[-1]["text"] == "Second."


def test_a_router_and_a_task_can_be_stood_in_for(desk):
    crew = desk.shop.record("flow:routed", "crew:skipped")["skipped"]
    refused = desk.api.create("repairs", thread_id="routed", reason="Why", at=at(desk, "routed", 1), as_node="check")
    assert refused["state"] == "refused" and "must name its one outcome" in refused["message"]
    assert desk.repair("routed", at=at(desk, "routed", 1), as_node="check", goto=["large"])["next"] == ["refuse"]
    desk.resume("routed")
    assert desk.state("routed")["receipt"] == "refused"
    outputs = [{"decide": "Refund 6 cents of order skipped."}]
    assert desk.repair(crew, at=at(desk, crew, 0), set={"task_outputs": outputs})["next"] == ["pay"]
    desk.resume(crew)
    assert desk.refunds("skipped") == [4200, 6] and desk.state(crew)["task_outputs"][:1] == outputs
