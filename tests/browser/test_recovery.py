"""The on-call engineer's jobs in a real browser: fix a finding, quarantine, answer a review, a batch, retention."""

import pytest
from playwright.sync_api import expect

from tests.browser.test_stories import click
from tests.support.dashboard import Installation
from tests.support.incidents import Incident
from tests.support.orders import Orders
from tests.support.servers import wait_for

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
    click(page, "Release")
    wait_for(lambda: not dashboard.api().get(f"sources/{incident.slug}/quarantine", id="support-1041")["quarantined"])
    click(page, "Resume…")
    click(page, "Propose the resume")
    approve(page, "Approve and resume", "finished")
    click(page, "Report")
    for told in ("has no result", "The carrier did not answer.", "quarantine.released", "please try later"):
        expect(page.locator("main")).to_contain_text(told)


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
