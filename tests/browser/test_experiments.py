"""Drafts and the sandbox's pages, on the demo."""

import re
import zipfile

import pytest
from playwright.sync_api import expect

from tests.browser.test_stories import click
from tests.support.dashboard import Installation

THREAD = "/sources/shop/thread?id="


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("demo")).serving("demo") as dashboard:
        yield dashboard.indexed()


@pytest.fixture
def visit(page, served):
    page.goto(served.new_link())
    return lambda path: page.goto(served.url + path)


@pytest.mark.full
def test_a_fork_is_faked_stepped_compared_and_exported(page, visit):
    visit("/forks/new?source=shop&id=support-1023")
    page.get_by_label("Tool", exact=True).fill("track_parcel")
    page.get_by_label("Only with arguments").fill('{"order_id": "A-53"')
    page.get_by_label("As text or JSON").fill("It is in Leeds.")
    page.get_by_label("Save the fakes").fill("carrier is up")
    click(page, "Open it paused")
    expect(page.get_by_role("alert")).to_contain_text("The arguments of track_parcel is not valid JSON")
    page.get_by_label("Only with arguments").fill('{"order_id": "A-53"}')
    click(page, "Open it paused")
    expect(page.locator("#next")).to_have_text("tools")

    click(page, "Run one step")
    page.get_by_label("Its result").fill("{}")
    click(page, "Run one step")
    expect(page.locator("#next")).to_have_text("assistant")
    expect(page.locator(".ran")).to_contain_text("track_parcel from your fake")
    click(page, "Continue")
    page.get_by_text("The exact request").click()
    expect(page.locator(".asks")).to_contain_text("You help gold customers")
    page.get_by_label("The model's reply").fill("It is in Leeds, sorry.")
    click(page, "Continue")
    expect(page.locator("#fork-state")).to_have_text("finished")

    click(page, "Compare with the source")
    expect(page.locator(".pairs tr").last).to_contain_text(re.compile(r"did not get here.*Leeds, sorry", re.DOTALL))
    click(page, "Back to the fork")
    click(page, "Export as a test")
    with page.expect_download() as download:
        click(page, "Download")
    assert [name.rpartition(".")[2] for name in zipfile.ZipFile(download.value.path()).namelist()] == ["json", "py"]

    visit("/forks/new?source=shop&id=support-1024")
    click(page, "Use “carrier is up”")
    expect(page.get_by_label("Only with arguments")).to_have_value('{"order_id": "A-53"}')


def test_a_failing_fork_opens_on_its_traceback(page, visit):
    visit("/forks/new?source=shop&id=support-1027")
    click(page, "Run in the sandbox")
    expect(page.locator(".ran details[open]")).to_contain_text(
        re.compile(r"in decide.*KeyError: 'currency'", re.DOTALL)
    )


def test_the_fleet_is_replayed(page, visit):
    visit("/sources/sandbox/threads")
    click(page, "Replay the fleet")
    click(page, "Replay them")
    expect(page.locator("#state")).to_have_text("finished")
    expect(page.get_by_role("link", name="Same")).to_have_text("Same 37")


def edit(page, link, label, text):
    page.get_by_role("link", name=link, exact=True).last.click()
    page.get_by_role("dialog").get_by_role("textbox", name=label, exact=True).fill(text)
    click(page, "Add to the draft")


@pytest.mark.full
def test_a_value_is_corrected_run_changed_and_proposed(page, visit):
    visit(f"{THREAD}support-1030&tab=state")
    page.locator("#detail summary:has(b:text-is('refund'))").click()
    edit(page, "Edit refund.cents", "refund.cents", "3.000,00")
    expect(page.get_by_role("alert")).to_contain_text("is a number")
    expect(page.get_by_role("dialog").get_by_label("refund.cents")).to_have_value("3.000,00")
    page.get_by_role("dialog").get_by_label("refund.cents").fill("300000")
    page.keyboard.press("Enter")
    click(page, "Change it there too")
    tray = page.locator(".tray .change:not(.offer)")
    expect(tray).to_have_count(2)
    page.reload()
    expect(tray).to_have_count(2)

    click(page, "Run in the sandbox")
    expect(page.locator(".asks")).to_contain_text("Refund 3,000.00 EUR?")
    expect(page.locator(".pairs .first")).to_have_text([re.compile("first difference"), re.compile("first to act")])
    page.go_back()
    click(page, "Its last run")
    click(page, "Change and run again")
    click(page, "Conversation")
    edit(page, "Edit the arguments of issue_refund", "issue_refund: cents", "4200")
    expect(tray.last).to_contain_text(re.compile(r"420000\s*\+\s*4200\s*$"))
    click(page, "Run in the sandbox")
    expect(page.locator(".asks")).to_contain_text("cents: 4200")

    for box in page.locator("#family").get_by_label("Pick fork").all():
        box.check()
    click(page, "Compare the two picked")
    expect(page.locator(".sides")).to_contain_text(re.compile(r"cents=300000.*cents=4200", re.DOTALL))

    visit(f"{THREAD}support-1030")
    click(page, "Propose as a repair")
    page.get_by_label("Reason").fill("The old shop's totals are in cents.")
    click(page, "Rehearse and propose")
    expect(page.locator("#state")).to_have_text("waiting for approval")
    expect(page.locator("main")).to_contain_text(re.compile(r"args\.cents.*420000.*4200", re.DOTALL))


@pytest.mark.full
def test_a_tool_is_faked_and_a_reply_is_written(page, visit):
    visit(f"{THREAD}support-1006&tab=conversation")
    page.get_by_role("link", name="Fake this").last.click()
    result = page.get_by_role("dialog").get_by_label("Its result")
    expect(result).to_have_value(re.compile("^Refunded"))
    result.fill("The card is closed.")
    click(page, "Add to the draft")
    expect(page.locator(".tray")).to_contain_text("The card is closed.")
    edit(page, "Answer differently", "Text", "Sorry, your card is closed.")
    expect(page.locator(".tray")).to_contain_text("Sorry, your card")
    click(page, "Run in the sandbox")
    expect(page.locator("#fork-state")).to_have_text("finished")
    expect(page.locator(".pairs")).to_contain_text(re.compile(r"from your fake.*Sorry, your card is closed", re.DOTALL))


@pytest.mark.full
def test_nested_values_are_readable_on_a_phone(page, visit):
    page.set_viewport_size({"width": 375, "height": 750})
    visit(f"{THREAD}support-1030&tab=state")
    branch = page.locator("#detail")
    for key in ("messages", "3", "tool_calls", "0", "args"):
        branch = branch.locator(f"details:has(> summary b:text-is('{key}'))")
        branch.locator("> summary").click()
    assert branch.locator(".leaf:has(b:text-is('order_id')) .preview").bounding_box()["height"] < 25
