"""The on-call engineer's jobs in a real browser: fix a finding, quarantine, answer a review, a batch, retention."""

import pytest
from playwright.sync_api import expect

from tests.browser.test_stories import approve_as_the_other_person, click, paid
from tests.support.dashboard import Installation
from tests.support.incidents import Incident
from tests.support.orders import Orders
from tests.support.servers import wait_for
from tests.support.team import reached

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    orders, incident = Orders(folder), Incident("dangling-tool-call", folder)
    orders.config_file(invariants=["./orders.py:never_negative"])
    file = folder / "agentdebug.toml"
    file.write_text(f"{file.read_text()}\n{incident.table()}")
    with Installation(folder).serving("serve", "--self-approve") as dashboard:
        yield dashboard, orders, incident


def approve(page, button, outcome):
    expect(page.locator("#state")).to_have_text("waiting for approval")
    click(page, button)
    expect(page.locator("#state")).to_have_text(outcome)


def more(page, entry):
    page.get_by_text("More", exact=True).click()
    click(page, entry)


def test_a_finding_is_fixed_under_quarantine_resumed_and_reported(page, site):
    dashboard, _, incident = site
    page.goto(dashboard.new_link())
    page.goto(thread := f"{dashboard.url}/sources/{incident.slug}/thread?id=support-1041")
    page.get_by_text("Quarantine", exact=True).click()
    page.get_by_label("Why").fill("Every turn fails.")
    click(page, "Quarantine the thread")
    expect(page.locator("#notices")).to_contain_text("Nothing stops the application")
    expect(page.get_by_text("Quarantine", exact=True)).to_be_hidden(timeout=5000)

    click(page, "Fix it")
    expect(page.locator(".change")).to_contain_text("call_track_1")
    page.get_by_label("New value").fill('"The carrier did not answer."')
    click(page, "Rehearse and propose")
    expect(page.locator(".checks")).to_contain_text("Protection: detection only")
    expect(page.locator(".change")).to_contain_text("The carrier did not answer.")
    approve(page, "Approve and apply", "applied")

    click(page, "Resume…")
    expect(page.locator("#verdict")).to_have_text("blocked")
    page.goto(thread)
    page.get_by_label("Why may it run again?").fill("The result is in place.")
    click(page, "Release")
    wait_for(lambda: not dashboard.api().get(f"sources/{incident.slug}/quarantine", id="support-1041")["quarantined"])
    expect(page.get_by_text("Quarantine", exact=True)).to_be_visible()
    click(page, "Resume…")
    click(page, "Propose the resume")
    approve(page, "Approve and resume", "finished")
    click(page, "Report")
    for told in ("has no result", "The carrier did not answer.", "quarantine.released", "please try later"):
        expect(page.locator("main")).to_contain_text(told)
    expect(page.get_by_role("row").filter(has_text="quarantine.releasing")).to_contain_text("The result is in place.")


def test_a_tool_review_is_answered_with_edited_arguments(page, site):
    dashboard, orders, _ = site
    thread = orders.start("reviewed", messages=["Refund me"])
    page.goto(dashboard.new_link())
    page.goto(f"{dashboard.url}/sources/default/thread?id={thread}")
    click(page, "Resume…")
    page.get_by_label("Edit", exact=True).check()
    arguments = page.get_by_label("Arguments")
    assert "hunter2" not in page.content()
    arguments.fill(arguments.input_value().replace("9900", "99"))
    click(page, "Propose the resume")
    approve(page, "Approve and resume", "finished")
    assert orders.effects("reviewed") == ["refund 99 with hunter2"]

    page.goto(f"{dashboard.url}/sources/default/thread?id={thread}")
    more(page, "Reveal a masked value")
    page.get_by_role("button", name="Reveal messages[1].tool_calls[0].args.api_key").click()
    expect(page.locator("#revealed")).to_have_text('"hunter2"')


def test_a_group_is_repaired_and_resumed_at_once_and_then_pruned(page, site):
    dashboard, orders, _ = site
    threads = [orders.start("checkout", cents=0, guarded=True) for _ in range(3)]
    page.goto(dashboard.new_link())
    group = page.get_by_role("row").filter(has_text="nothing to charge").filter(has=page.get_by_text("3", exact=True))
    group.get_by_role("link", name="Open").click()
    click(page, "Repair or resume all 3")
    page.get_by_label("Set the same values").check()
    page.get_by_label("Path", exact=True).fill("cents")
    page.get_by_label("New value").fill("7")
    page.get_by_label("a minute").fill("600")
    page.get_by_label("Reason").fill("The price list was empty.")
    click(page, "Freeze the set")
    expect(page.locator(".members .change")).to_have_count(3)
    approve(page, "Approve and start", "finished")

    click(page, "Resume them")
    page.get_by_label("Include threads").check()
    page.get_by_label("Reason").fill("They are repaired.")
    click(page, "Freeze the set")
    approve(page, "Approve and start", "finished")
    assert list(map(orders.effects, threads)) == [["charge 7"]] * 3

    page.goto(f"{dashboard.url}/sources/default/thread?id={threads[0]}")
    more(page, "Hold or erase")
    page.get_by_label("Reason").fill("A dispute")
    click(page, "Put it on hold")
    click(page, "Repairs")
    click(page, "Retention")
    page.get_by_label("older than").fill("0m")
    page.get_by_label("Reason").fill("Tidying")
    click(page, "Make the plan")
    expect(page.locator("main")).to_contain_text("1 as it is on hold")
    approve(page, "Approve and delete", "finished")
    assert [bool(orders.history(thread)) for thread in threads] == [True, False, False]

    repair, resume = (dashboard.api().get(kind, thread_id=threads[1])[0] for kind in ("repairs", "resumes"))
    for path in (f"repairs/{repair['id']}", f"resumes/{resume['id']}", f"batches/{repair['batch']}", "repairs"):
        page.goto(f"{dashboard.url}/{path}")
        assert dead_links(page) == []
        expect(page.get_by_role("button", name="undo")).to_have_count(0)


def dead_links(page):
    urls = page.locator("main a[href]").evaluate_all("links => links.map(link => link.href)")
    return [url for url in set(urls) if not page.request.get(url).ok]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("demo")).serving("demo") as dashboard:
        yield dashboard.indexed()


@pytest.fixture
def signed_in(page, demo):
    page.goto(demo.new_link("operator (demo)"))


@pytest.mark.usefixtures("signed_in")
def test_a_batch_is_corrected_without_retyping_and_runs_the_policy_subgraph_on(page, demo):
    page.get_by_role("row").filter(has_text="KeyError('currency')").get_by_role("link", name="Open").click()
    click(page, "Repair or resume all")
    page.get_by_label("Set the same values").check()
    page.get_by_label("Path", exact=True).fill("custmer.currency")
    page.get_by_label("New value").fill('"EUR"')
    page.get_by_label("a minute").fill("600")
    page.get_by_label("Reason").fill("The import lost the currency.")
    click(page, "Freeze the set")
    expect(page.locator("#state")).to_have_text("refused")

    click(page, "Edit and propose again")
    expect(page.get_by_label("a minute")).to_have_value("600")
    page.get_by_label("Path", exact=True).fill("customer.currency")
    page.get_by_label("What runs next").fill("policy")
    click(page, "Freeze the set")
    expect(page.locator("main")).to_contain_text("In 2 threads, the subgraph of policy does not run to its end.")
    click(page, "Withdraw")
    expect(page.locator("#state")).to_have_text("withdrawn")
    expect(page.locator("main")).not_to_contain_text("ejected")

    click(page, "Edit and propose again")
    page.get_by_label("What runs next").fill("")
    click(page, "Freeze the set")
    expect(page.locator("main")).to_contain_text("2 of the repairs are made inside the subgraph policy.")
    approve_as_the_other_person(page, "Approve and start", "finished")
    repaired = page.url
    click(page, "Resume them")
    page.get_by_label("a minute").fill("600")
    page.get_by_label("Reason").fill("They are repaired.")
    click(page, "Freeze the set")
    approve_as_the_other_person(page, "Approve and start", "finished")
    assert (paid(demo, "A-57"), paid(demo, "A-58")) == ([5700], [5800])
    refund = demo.api().get("sources/shop/state", id="support-1027", path="refund")["value"]
    assert (refund["currency"], refund["risk"]) == ("EUR", 0.3)

    page.goto(repaired)
    expect(page.locator("#repaired")).to_have_text("2 repaired. The batch itself ran nothing.")
    page.locator(".members").get_by_role("link", name="Repair").first.click()
    expect(page.get_by_role("link", name="Report")).to_be_visible()
    expect(page.get_by_role("link", name="Resume…")).to_have_count(0)
    click(page, "Report")
    expect(page.locator("#done .row")).to_have_count(2)
    expect(page.locator("#not-done .tag")).to_have_text(["dropped"])
    approvers = page.get_by_role("row").filter(has_text=".approved").locator("td:nth-child(2)")
    expect(approvers).to_have_text(["approver (demo)"] * 2)


@pytest.mark.usefixtures("signed_in")
def test_an_approver_sees_a_later_quarantine_and_a_batch_goes_on_without_that_thread(page, demo):
    api, threads = demo.api(), ["support-1023", "support-1024"]
    place = {"source": "shop", "thread_id": threads[0]}
    asked = {"source": "shop", "action": "resume", "reason": "It is back.", "thread_ids": threads, "per_minute": 600}
    batch = reached(api, "batches", api.post("batches", 201, **asked), "proposed")
    repair, resume = api.create("repairs", **place, set={"phase": "x"}, reason="x"), api.create("resumes", **place)
    click(page, "Switch to approver")
    expect(page.get_by_role("button", name="Switch to operator")).to_be_visible()
    page.goto(f"{demo.url}/resumes/{resume['id']}")
    expect(page.get_by_role("button", name="Approve and resume")).to_be_enabled()
    api.post("quarantines", 201, **place, reason="A <b>fraud</b> case")
    expect(page.locator("#quarantined")).to_contain_text("A <b>fraud</b> case")
    expect(page.get_by_role("button", name="Approve and resume")).to_be_disabled()
    expect(page.locator(".checks").get_by_label("blocking")).to_have_count(1)
    page.goto(f"{demo.url}/repairs/{repair['id']}")
    expect(page.locator("#quarantined")).to_contain_text("fraud")

    page.goto(f"{demo.url}/batches/{batch['id']}")
    expect(page.locator("#quarantined")).to_contain_text(threads[0])
    approve(page, "Approve and start", "finished")
    expect(page.locator(".members .row .tag")).to_have_text(["left out", "finished"])

    api.post("resumes", 409, **place)
    demo.api("approver").post(f"resumes/{resume['id']}/approve", 409, digest=resume["digest"])
    page.goto(f"{demo.url}/sources/shop/report?id={threads[0]}")
    expect(page.locator("#done")).to_contain_text("No repair was applied, and no resume ran.")
    for attempt in ("propose a resume", f"approve resume {resume['id']}"):
        expect(page.locator("#not-done")).to_contain_text(f"tried to {attempt}. The thread is quarantined.")


@pytest.mark.usefixtures("signed_in")
def test_an_undo_needs_a_reason_and_is_no_conflict(page, demo):
    asked = {"source": "shop", "thread_id": "support-1025", "set": {"phase": "x"}, "reason": "x"}
    repair = demo.api("approver").approve("repairs", demo.api().create("repairs", **asked))
    page.goto(f"{demo.url}/repairs/{repair['id']}")
    page.get_by_label("Why undo it?").fill(" ")
    click(page, "Propose to undo it")
    expect(page.locator("main")).to_contain_text("Give a reason.")
    page.get_by_label("Why undo it?").fill("It was the wrong thread.")
    click(page, "Propose to undo it")
    expect(page.locator(".said")).to_have_text("It was the wrong thread.")
    approve_as_the_other_person(page, "Approve and apply", "applied")
    page.goto(f"{demo.url}/repairs")  # before anybody has opened the repair again
    row = page.get_by_role("row").filter(has=page.get_by_role("link", name=f"Repair {repair['id']}", exact=True))
    expect(row.locator(".tag")).to_have_text("undone", timeout=5000)
    assert demo.api().get(f"repairs/{repair['id']}")["state"] == "superseded"
    page.goto(f"{demo.url}/repairs/{repair['id']}")
    expect(page.locator("#state")).to_have_text("undone")
    assert demo.api().get("health")["sources"][0]["conflicts"]["superseded"] == 0
    now = demo.api().get("sources/shop/report", id="support-1025")["final_state"]["findings"]
    assert "concurrent-runs" not in [finding["check"] for finding in now]


@pytest.mark.usefixtures("signed_in")
def test_the_report_keeps_a_fault_that_was_settled(page, demo):
    api, operations = demo.api(), "sources/shop/operations"
    (operation,) = api.get(operations, q="support-1031")
    api.post(f"{operations}/{operation['id']}/settle", 202, outcome="confirmed", result="Paid.", evidence="x")
    wait_for(lambda: api.get(operations, q="support-1031")[0]["state"] == "confirmed")
    resume = demo.api("approver").approve("resumes", api.create("resumes", source="shop", thread_id="support-1031"))
    assert resume["state"] == "finished"
    page.goto(f"{demo.url}/sources/shop/report?id=support-1031")
    expect(page.locator("#fault p").first).to_contain_text("issue_refund was sent and no answer was recorded.")
