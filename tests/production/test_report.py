import pytest

from tests.support.dashboard import Installation
from tests.support.orders import Orders
from tests.support.servers import wait_for
from tests.support.team import person


@pytest.mark.full
def test_the_report_tells_the_whole_incident(tmp_path):
    orders = Orders(tmp_path)
    orders.config_file(invariants=["./orders.py:never_negative"])
    thread = orders.start("checkout", cents=-5, guarded=True, customer={"password": "hunter2"})
    with Installation(tmp_path).serving("serve") as dashboard:
        operator, approver = person(dashboard, "operator"), person(dashboard, "approver")
        approver.approve("repairs", operator.create("repairs", thread_id=thread, set={"cents": 5}, reason="a sign"))
        approver.approve("resumes", operator.create("resumes", thread_id=thread))
        wait_for(lambda: operator.get("sources/default/report", id=thread)["invariants"][0]["holds"])
        report = operator.get("sources/default/report", id=thread)
        page = dashboard.session().get(f"{dashboard.url}/sources/default/report", params={"id": thread}).text

    assert "nothing to charge" in str(report["fault"])
    before, final = report["state_before"], report["final_state"]
    assert (before["status"], before["values"]["cents"], final["status"], final["values"]["cents"]) == (
        "failed",
        -5,
        "done",
        5,
    )
    assert [(op["tool"], op["state"], len(op["attempts"])) for op in report["ledger"]] == [("pay", "confirmed", 1)]
    assert [step["nodes"] for step in report["resumed_steps"]] == [["charge"], ["ship"]]
    assert report["revision"] == report["repairs"][0]["revision"] == report["resumes"][0]["revision"]
    done = [(entry["actor"], entry["action"]) for entry in report["actions"]]
    assert {(operator.name, "repair.requested"), (approver.name, "resume.approved")} < set(done)
    assert all(
        text in page for text in ("nothing to charge", "a sign", approver.name, "never_negative", report["revision"])
    )
    assert "hunter2" not in page + str(report)
